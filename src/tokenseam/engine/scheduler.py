"""Continuous batching: which tokens run in the next step, and who gives way when the cache is full."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable

from tokenseam.engine.prefix_tree import PrefixTree, shared_length
from tokenseam.engine.requests import Request, Stats, Track
from tokenseam.runtimes.interface import Chunk, Runtime
from tokenseam.runtimes.logprobs import normalizer_for

# A track waits a step for another that is computing its prefix, if that saves at least this many tokens.
WORTH_WAITING_FOR = 4


class Scheduler:
    def __init__(self, runtime: Runtime, stats: Stats, token_budget: int, max_tracks: int) -> None:
        self.runtime = runtime
        self.log_normalizer = normalizer_for(runtime)
        self.stats = stats
        self.token_budget = token_budget
        self.max_tracks = max_tracks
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
            if budget and track in self.running and self._reserve_or_preempt(track):
                counts[track] = min(track.pending, budget)
                budget -= counts[track]
        if self.stats.preemptions == preemptions or not counts:
            budget = self._admit(counts, budget)
        for track, count in counts.items():
            # A draft is a luxury: it gets what is left of the budget, and preempts nobody.
            del track.draft[budget if count == track.pending else 0 :]
            if track.draft and not self._reserve(track, len(track.ids) + len(track.draft)):
                track.draft.clear()
            budget -= len(track.draft)
        return [(track, _chunk(track, count)) for track, count in counts.items()]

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

    def rewind(self, track: Track, length: int) -> None:
        """Keep at most `length` ids in the track's cache."""
        if length < track.computed:
            self.runtime.truncate(track.cache, length)
            track.computed = length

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

    def _admit(self, counts: dict[Track, int], budget: int) -> int:
        prefilling = [track for track in counts if track.pending >= WORTH_WAITING_FOR]
        deferred: list[Track] = []
        while self.waiting and budget and len(self.running) < self.max_tracks and len(deferred) < self.max_tracks:
            track = self.waiting.popleft()
            reusable = self._reusable(track)
            if any(_saves_work(leader, track, reusable) for leader in prefilling):
                deferred.append(track)
                continue
            track.cache, track.computed = self.tree.fork(track.ids[:reusable]), reusable
            # Room for all its ids is taken now. A prompt that could not finish would only be preempted.
            if not self._reserve(track, len(track.ids)):
                self.retire(track, remember=False)
                deferred.append(track)
                break
            if track.reused is None:
                track.reused = reusable
            self.running[track] = None
            prefilling.append(track)
            counts[track] = min(track.pending, budget)
            budget -= counts[track]
        self.queue(deferred, first=True)
        return budget

    def _reusable(self, track: Track) -> int:
        """A cached prefix counts only up to the first position whose output is still wanted."""
        if track.targets_own_ids and len(track.answers) < len(track.targets):
            known = self.tree.known_logprobs(track.ids, track.top)
            track.answers += known[len(track.answers) : len(track.targets)]
        unanswered = len(track.answers) < len(track.targets)
        return min(
            self.tree.match(track.ids), track.targets[len(track.answers)][0] if unanswered else len(track.ids) - 1
        )

    def _reserve(self, track: Track, length: int) -> bool:
        while not self.runtime.reserve(track.cache, length):
            if not self.tree.evict():
                if not self.parked:
                    return False
                self.retire(next(reversed(self.parked)))
        return True

    def _reserve_or_preempt(self, track: Track) -> bool:
        """The youngest gives way, and runs again later from whatever the prefix tree has kept of it."""
        while not self._reserve(track, len(track.ids)):
            youngest = next(reversed(self.running))
            self.retire(youngest)
            self.waiting.appendleft(youngest)
            self.stats.preemptions += 1
            if youngest is track:
                return False
        return True


def _saves_work(leader: Track, track: Track, reusable: int) -> bool:
    end = reusable + WORTH_WAITING_FOR
    if end >= len(track.ids) or leader.ids[reusable:end] != track.ids[reusable:end]:
        return False
    if track.targets and not (track.targets_own_ids and leader.targets_own_ids and leader.top >= track.top):
        return False
    return shared_length(leader.ids, track.ids) >= end


def _chunk(track: Track, count: int) -> Chunk:
    start, end = track.computed, track.computed + count
    chunk = Chunk(track.cache, track.ids[start:end] + track.draft, top=track.top)
    if track.wants_logits and count == track.pending:
        chunk.logit_rows = 1 + len(track.draft)
    if len(track.answers) < len(track.targets):
        last = bisect_left(track.targets, (end, 0))
        chunk.targets = [(position - start, token) for position, token in track.targets[len(track.answers) : last]]
    return chunk
