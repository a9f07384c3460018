"""Continuous batching: picks the tokens of the next step, and preempts sequences when the cache is full."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import deque
from itertools import islice

from tokenseam.engine.interface import Stats
from tokenseam.engine.prefix_tree import PrefixTree, shared_length
from tokenseam.engine.requests import Request, SequenceState
from tokenseam.engine.state_policy import MIN_GAP, branch_points, rewind_points
from tokenseam.runtimes.interface import Chunk, Logits, Runtime

# A sequence waits a step for another that is computing its prefix, if that saves at least this many tokens.
WORTH_WAITING_FOR = 4
# How many waiting sequences are searched for prefixes that they share with a running one.
LOOKAHEAD = 64


class Scheduler:
    def __init__(self, runtime: Runtime, stats: Stats, token_budget: int, max_sequences: int) -> None:
        self.runtime = runtime
        self.stats = stats
        self.token_budget = token_budget
        self.max_sequences = max_sequences
        self.tree = PrefixTree(runtime)
        self._waiting: deque[SequenceState] = deque()
        self._waiting_has_cancelled = False
        # Dictionaries as ordered sets, oldest first.
        self.running: dict[SequenceState, None] = {}
        self.parked: dict[SequenceState, None] = {}

    @property
    def waiting(self) -> deque[SequenceState]:
        # Cancelled requests are removed here, so that cancelling many takes one pass over the queue.
        if self._waiting_has_cancelled:
            self._waiting = deque(seq for seq in self._waiting if not seq.request.done)
            self._waiting_has_cancelled = False
        return self._waiting

    def schedule(self) -> list[tuple[SequenceState, Chunk]]:
        """The next step. Running sequences go first, so that a long prompt holds up a stream for one step at most."""
        counts: dict[SequenceState, int] = {}
        budget = self.token_budget
        preemptions = self.stats.preemptions
        for seq in list(self.running):
            if budget and seq in self.running and self._reserve_or_preempt(seq, budget):
                counts[seq] = min(seq.pending, budget)
                budget -= counts[seq]
        if self.stats.preemptions == preemptions or not counts:
            budget = self._admit(counts, budget)
        draft_tokens = min(budget, self.runtime.max_draft_tokens)
        for seq, count in counts.items():
            # A draft gets only what is left of the budget, and never preempts a sequence.
            del seq.draft[draft_tokens if count == seq.pending else 0 :]
            if seq.draft and not self._reserve_draft(seq):
                seq.draft.clear()
            draft_tokens -= len(seq.draft)
            if self.runtime.needs_snapshots:
                self.stats.replayed_tokens += min(max(seq.replays_to - seq.computed, 0), count)
                if count >= WORTH_WAITING_FOR:
                    first, last = seq.computed + WORTH_WAITING_FOR, seq.computed + count
                    seq.snapshot_at |= branch_points(seq, first, last, islice(self.waiting, LOOKAHEAD))
        return [(seq, self._chunk(seq, count, seq.draft)) for seq, count in counts.items()]

    def branch(self, parent: SequenceState, child: SequenceState) -> None:
        """Start a sequence whose ids continue the parent's."""
        if parent.cache is None or len(self.running) >= self.max_sequences:
            self.waiting.appendleft(child)
        else:
            child.cache, child.computed = self.runtime.fork(parent.cache, parent.computed), parent.computed
            self.running[child] = None

    def hand_over(self, parent: SequenceState, children: list[SequenceState]) -> None:
        """Retire a sequence and queue its continuations first, so that they start while its ids are still cached."""
        if children and self.runtime.needs_snapshots:
            # The prefix cache may lose a state at any time, so the parent is parked until its children start.
            self.cache_prefix(parent)
            self.park(parent)
            parent.waiting_children = len(children)
            for child in children:
                child.parent = parent
        else:
            self.retire(parent)
        self.waiting.extendleft(reversed(children))

    def rewind(self, seq: SequenceState, length: int) -> None:
        """Keep at most `length` ids in the sequence's cache. Those after the position where it resumes run again."""
        if length < seq.computed:
            self._resume(seq, length)

    def park(self, seq: SequenceState) -> None:
        """Stop running a sequence, but keep its cache for a later branch until the room is needed."""
        del self.running[seq]
        self.parked[seq] = None

    def cache_prefix(self, seq: SequenceState) -> None:
        if seq.cache is not None:
            self.tree.insert(
                seq.ids[: seq.computed], seq.salt, seq.cache, seq.target_logprobs if seq.wants_prompt_logprobs else ()
            )

    def retire(self, seq: SequenceState, cache_prefix: bool = True) -> None:
        if cache_prefix:
            self.cache_prefix(seq)
        if seq.cache is not None:
            self.runtime.release(seq.cache)
        seq.cache, seq.computed = None, 0
        seq.draft.clear()
        self.running.pop(seq, None)
        self.parked.pop(seq, None)

    def drop(self, request: Request) -> None:
        request.done = self._waiting_has_cancelled = True
        for seq in [*self.running, *self.parked]:
            if seq.request is request:
                self.retire(seq)

    def _resume(self, seq: SequenceState, length: int) -> None:
        position = self.runtime.resumable(seq.cache, length)
        if position < seq.computed:
            self.runtime.truncate(seq.cache, position)
            seq.computed, seq.replays_to = position, length

    def _admit(self, counts: dict[SequenceState, int], budget: int) -> int:
        prefilling = [seq for seq in counts if seq.pending >= WORTH_WAITING_FOR]
        deferred: list[SequenceState] = []
        is_first = True
        while self.waiting and budget and len(self.running) < self.max_sequences and len(deferred) < self.max_sequences:
            # When state slots are scarce, one sequence starts a step, so that a wide trie is scored depth first.
            # There are 2 × max_sequences state slots, so 1.5 × means that they are 75% full.
            if not is_first and len(self.running) + len(self.parked) >= 1.5 * self.runtime.max_sequences:
                break
            seq = self.waiting.popleft()
            matched = self._matched(seq)
            reusable = self.tree.resumable(seq.ids[:matched], seq.salt) if self.runtime.needs_snapshots else matched
            if any(_saves_work(leader, seq, reusable, matched) for leader in prefilling):
                deferred.append(seq)
                continue
            seq.cache, seq.computed, seq.replays_to = self.tree.fork(seq.ids[:reusable], seq.salt), reusable, matched
            if matched - reusable >= MIN_GAP:
                seq.snapshot_at.add(matched)
            # Room for the whole prompt is reserved now, since one that did not fit would only be preempted later.
            if not (self._reserve(seq, len(seq.ids)) and self._reserve_chunk(seq, budget, is_first)):
                self.retire(seq, cache_prefix=False)
                deferred.append(seq)
                break
            if seq.num_cached_tokens is None:
                seq.num_cached_tokens = reusable
            self._leave_parent(seq)
            self.running[seq] = None
            prefilling.append(seq)
            counts[seq] = min(seq.pending, budget)
            budget -= counts[seq]
            is_first = False
        self.waiting.extendleft(reversed(deferred))
        return budget

    def _matched(self, seq: SequenceState) -> int:
        """How many of its ids need not run: the prefix tree has them, and any log-probabilities wanted of them."""
        if seq.wants_prompt_logprobs and len(seq.target_logprobs) < len(seq.targets):
            known = self.tree.known_logprobs(seq.ids, seq.salt, seq.top)
            seq.target_logprobs += known[len(seq.target_logprobs) : len(seq.targets)]
        return min(self.tree.match(seq.ids, seq.salt), seq.max_reusable_prefix)

    def _leave_parent(self, seq: SequenceState) -> None:
        parent, seq.parent = seq.parent, None
        if parent:
            parent.waiting_children -= 1
            if not parent.waiting_children:
                self.retire(parent, cache_prefix=False)

    def _reserve(self, seq: SequenceState, length: int) -> bool:
        while not self.runtime.reserve(seq.cache, length):
            if not self.tree.evict():
                if not self.parked:
                    return False
                self.retire(next(reversed(self.parked)))
        return True

    def _reserve_chunk(self, seq: SequenceState, budget: int, may_unpark: bool = True) -> bool:
        """Reserve state slots. The runtime evicts the prefix tree's states itself, so this frees only parked ones."""
        while self.runtime.needs_snapshots and not self.runtime.reserve_chunk(
            self._chunk(seq, min(seq.pending, budget), [])
        ):
            if not (self.parked and may_unpark):
                return False
            self.retire(next(reversed(self.parked)))
        return True

    def _reserve_draft(self, seq: SequenceState) -> bool:
        return self._reserve(seq, len(seq.ids) + len(seq.draft)) and (
            not self.runtime.needs_snapshots or self.runtime.reserve_chunk(self._chunk(seq, seq.pending, seq.draft))
        )

    def _reserve_or_preempt(self, seq: SequenceState, budget: int) -> bool:
        """Preempt the youngest sequences until this one fits. They resume later from the prefix cache."""
        if self.runtime.needs_snapshots:
            # After a rewind, other sequences may have overwritten the sliding window that this one returned to.
            self._resume(seq, seq.computed)
        while not (self._reserve(seq, len(seq.ids)) and self._reserve_chunk(seq, budget)):
            youngest = next(reversed(self.running))
            self.retire(youngest)
            self.waiting.appendleft(youngest)
            self.stats.preemptions += 1
            if youngest is seq:
                return False
        return True

    def _chunk(self, seq: SequenceState, count: int, draft: list[int]) -> Chunk:
        start, end = seq.computed, seq.computed + count
        chunk = Chunk(seq.cache, seq.ids[start:end] + draft, top=seq.top, draft_tokens=len(draft))
        if self.runtime.needs_snapshots:
            chunk.snapshot_at, chunk.rewind_snapshots_at = seq.snapshot_at, rewind_points(seq)
        if seq.wants_logits and count == seq.pending:
            chunk.logit_rows = 1 + len(draft)
        if len(seq.target_logprobs) < len(seq.targets):
            last = bisect_left(seq.targets, (end, 0))
            chunk.targets = [
                (position - start, token) for position, token in seq.targets[len(seq.target_logprobs) : last]
            ]
        return chunk


class ScheduledRequest(Request, ABC):
    """A request's side of the scheduling. The local engine calls these methods."""

    @abstractmethod
    def first_sequences(self) -> list[SequenceState]: ...

    @abstractmethod
    def advance(self, seq: SequenceState, logits: Logits, scheduler: Scheduler) -> None:
        """Extend, branch, park or retire a sequence. `logits` has a row for its last id and for each drafted one."""


def _saves_work(leader: SequenceState, seq: SequenceState, reusable: int, matched: int) -> bool:
    end = reusable + WORTH_WAITING_FOR
    if end >= len(seq.ids) or leader.salt != seq.salt or leader.ids[reusable:end] != seq.ids[reusable:end]:
        return False
    shares_answers = seq.wants_prompt_logprobs and leader.wants_prompt_logprobs and leader.top >= seq.top
    if seq.targets and end > matched and not shares_answers:
        return False
    return shared_length(leader.ids, seq.ids) >= end
