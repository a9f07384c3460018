"""Continuous batching: which tokens run in the next step, and who gives way when the cache is full."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from itertools import islice

from tokenseam.engine.prefix_tree import PrefixTree, shared_length
from tokenseam.engine.requests import Request, Stats, Track
from tokenseam.engine.state_policy import MIN_GAP, branch_points, rewind_points
from tokenseam.runtimes.interface import Chunk, Runtime
from tokenseam.runtimes.logprobs import normalizer_for

# A track waits a step for another that is computing its prefix, if that saves at least this many tokens.
WORTH_WAITING_FOR = 4
# How many waiting tracks are searched for prefixes that they share with a running one.
LOOKAHEAD = 64


class Scheduler:
    def __init__(self, runtime: Runtime, stats: Stats, token_budget: int, max_tracks: int) -> None:
        self.runtime = runtime
        self.log_normalizer = normalizer_for(runtime)
        self.stats = stats
        self.token_budget = token_budget
        self.max_tracks = max_tracks
        self._has_states = not runtime.resumes_anywhere
        self.tree = PrefixTree(runtime)
        self._waiting: deque[Track] = deque()
        self._holds_dropped = False
        # Dictionaries as ordered sets, oldest first.
        self.running: dict[Track, None] = {}
        self.parked: dict[Track, None] = {}

    @property
    def waiting(self) -> deque[Track]:
        # Swept here, so that dropping many requests takes one pass and not one for each.
        if self._holds_dropped:
            self._waiting = deque(track for track in self._waiting if not track.request.done)
            self._holds_dropped = False
        return self._waiting

    def schedule(self) -> list[tuple[Track, Chunk]]:
        """The next step. Running tracks go first, so that a long prompt holds up a stream for one step at most."""
        counts: dict[Track, int] = {}
        budget = self.token_budget
        preemptions = self.stats.preemptions
        for track in list(self.running):
            if budget and track in self.running and self._reserve_or_preempt(track, budget):
                counts[track] = min(track.pending, budget)
                budget -= counts[track]
        if self.stats.preemptions == preemptions or not counts:
            budget = self._admit(counts, budget)
        guesses = min(budget, self.runtime.max_guesses)
        for track, count in counts.items():
            # A draft is a luxury: it gets what is left of the budget, and preempts nobody.
            del track.draft[guesses if count == track.pending else 0 :]
            if track.draft and not self._reserve_draft(track):
                track.draft.clear()
            guesses -= len(track.draft)
            if self._has_states:
                self.stats.replayed_tokens += min(max(track.replays_to - track.computed, 0), count)
                if count >= WORTH_WAITING_FOR:
                    first, last = track.computed + WORTH_WAITING_FOR, track.computed + count
                    track.keep |= branch_points(track, first, last, islice(self.waiting, LOOKAHEAD))
        return [(track, self._chunk(track, count, track.draft)) for track, count in counts.items()]

    def queue(self, tracks: Iterable[Track], first: bool = False) -> None:
        if first:
            self.waiting.extendleft(reversed(list(tracks)))
        else:
            self.waiting.extend(tracks)

    def branch(self, parent: Track, child: Track) -> None:
        """Start a track whose ids continue the parent's."""
        if parent.cache is None or len(self.running) >= self.max_tracks:
            self.waiting.appendleft(child)
        else:
            child.cache, child.computed = self.runtime.fork(parent.cache, parent.computed), parent.computed
            self.running[child] = None

    def hand_over(self, parent: Track, children: list[Track]) -> None:
        """Retire a track, and queue those that continue it at the front, while its ids are sure to be cached."""
        if children and self._has_states:
            # The prefix cache may lose a state at any time, and a parked track's is the last to go.
            self.remember(parent)
            self.park(parent)
            parent.waiting_children = len(children)
            for child in children:
                child.parent = parent
        else:
            self.retire(parent)
        self.queue(children, first=True)

    def rewind(self, track: Track, length: int) -> None:
        """Keep at most `length` ids in the track's cache. Those after the position where it resumes run again."""
        if length < track.computed:
            self._resume(track, length)

    def park(self, track: Track) -> None:
        """Keep the cache for a later branch, for as long as nobody needs the room."""
        del self.running[track]
        self.parked[track] = None

    def remember(self, track: Track) -> None:
        if track.cache is not None:
            self.tree.insert(track.ids[: track.computed], track.cache, track.answers if track.targets_own_ids else ())

    def retire(self, track: Track, remember: bool = True) -> None:
        if remember:
            self.remember(track)
        if track.cache is not None:
            self.runtime.release(track.cache)
        track.cache, track.computed = None, 0
        track.draft.clear()
        self.running.pop(track, None)
        self.parked.pop(track, None)

    def drop(self, request: Request) -> None:
        request.done = self._holds_dropped = True
        for track in [*self.running, *self.parked]:
            if track.request is request:
                self.retire(track)

    def _resume(self, track: Track, length: int) -> None:
        position = self.runtime.resumable(track.cache, length)
        if position < track.computed:
            self.runtime.truncate(track.cache, position)
            track.computed, track.replays_to = position, length

    def _admit(self, counts: dict[Track, int], budget: int) -> int:
        prefilling = [track for track in counts if track.pending >= WORTH_WAITING_FOR]
        deferred: list[Track] = []
        is_first = True
        while self.waiting and budget and len(self.running) < self.max_tracks and len(deferred) < self.max_tracks:
            # Past this, tracks start one a step, so that a wide trie is finished depth first and loses no state.
            if not is_first and 2 * (len(self.running) + len(self.parked)) >= 3 * self.runtime.max_sequences:
                break
            track = self.waiting.popleft()
            matched = self._matched(track)
            reusable = self.tree.resumable(track.ids[:matched]) if self._has_states else matched
            if any(_saves_work(leader, track, reusable, matched) for leader in prefilling):
                deferred.append(track)
                continue
            track.cache, track.computed, track.replays_to = self.tree.fork(track.ids[:reusable]), reusable, matched
            if matched - reusable >= MIN_GAP:
                track.keep.add(matched)
            # Room for all its ids is taken now. A prompt that could not finish would only be preempted.
            if not (self._reserve(track, len(track.ids)) and self._reserve_chunk(track, budget, is_first)):
                self.retire(track, remember=False)
                deferred.append(track)
                break
            if track.reused is None:
                track.reused = reusable
            self._leave_parent(track)
            self.running[track] = None
            prefilling.append(track)
            counts[track] = min(track.pending, budget)
            budget -= counts[track]
            is_first = False
        self.queue(deferred, first=True)
        return budget

    def _matched(self, track: Track) -> int:
        """How many of its ids the prefix tree has, and need not run for their outputs."""
        if track.targets_own_ids and len(track.answers) < len(track.targets):
            known = self.tree.known_logprobs(track.ids, track.top)
            track.answers += known[len(track.answers) : len(track.targets)]
        return min(self.tree.match(track.ids), track.first_wanted)

    def _leave_parent(self, track: Track) -> None:
        parent, track.parent = track.parent, None
        if parent:
            parent.waiting_children -= 1
            if not parent.waiting_children:
                self.retire(parent, remember=False)

    def _reserve(self, track: Track, length: int) -> bool:
        while not self.runtime.reserve(track.cache, length):
            if not self.tree.evict():
                if not self.parked:
                    return False
                self.retire(next(reversed(self.parked)))
        return True

    def _reserve_chunk(self, track: Track, budget: int, may_unpark: bool = True) -> bool:
        """The runtime evicts the prefix tree's states by itself, so only parked tracks are left to give way."""
        while self._has_states and not self.runtime.reserve_chunk(self._chunk(track, min(track.pending, budget), [])):
            if not (self.parked and may_unpark):
                return False
            self.retire(next(reversed(self.parked)))
        return True

    def _reserve_draft(self, track: Track) -> bool:
        return self._reserve(track, len(track.ids) + len(track.draft)) and (
            not self._has_states or self.runtime.reserve_chunk(self._chunk(track, track.pending, track.draft))
        )

    def _reserve_or_preempt(self, track: Track, budget: int) -> bool:
        """The youngest gives way, and runs again later from whatever the prefix tree has kept of it."""
        if self._has_states:
            # Since a rewind, other tracks may have overwritten the sliding window that it went back to.
            self._resume(track, track.computed)
        while not (self._reserve(track, len(track.ids)) and self._reserve_chunk(track, budget)):
            youngest = next(reversed(self.running))
            self.retire(youngest)
            self.waiting.appendleft(youngest)
            self.stats.preemptions += 1
            if youngest is track:
                return False
        return True

    def _chunk(self, track: Track, count: int, draft: list[int]) -> Chunk:
        start, end = track.computed, track.computed + count
        chunk = Chunk(track.cache, track.ids[start:end] + draft, top=track.top, guesses=len(draft))
        if self._has_states:
            chunk.keep, chunk.keep_recent = track.keep, rewind_points(track)
        if track.wants_logits and count == track.pending:
            chunk.logit_rows = 1 + len(draft)
        if len(track.answers) < len(track.targets):
            last = bisect_left(track.targets, (end, 0))
            chunk.targets = [(position - start, token) for position, token in track.targets[len(track.answers) : last]]
        return chunk


def _saves_work(leader: Track, track: Track, reusable: int, matched: int) -> bool:
    end = reusable + WORTH_WAITING_FOR
    if end >= len(track.ids) or leader.ids[reusable:end] != track.ids[reusable:end]:
        return False
    shares_answers = track.targets_own_ids and leader.targets_own_ids and leader.top >= track.top
    if track.targets and end > matched and not shares_answers:
        return False
    return shared_length(leader.ids, track.ids) >= end
