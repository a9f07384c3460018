"""Continuous batching: picks the tokens of the next step, and preempts sequences when the cache is full."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from itertools import count, islice

from tokenseam.engine.interface import Stats
from tokenseam.engine.prefix_tree import PrefixTree, shared_length
from tokenseam.engine.requests import Request, SequenceState
from tokenseam.engine.shares import CallerQueue, StepSizer, displaceable, divide_step, first_to_give_way
from tokenseam.engine.state_policy import MIN_GAP, branch_points, rewind_points
from tokenseam.runtimes.interface import Chunk, Logits, Runtime

# A sequence waits for another that is computing its prefix, if that saves at least this many tokens.
WORTH_WAITING_FOR = 4
# How many waiting sequences are searched for prefixes that they share with a running one.
LOOKAHEAD = 64
# A caller's first sequence may use room that a longer prompt needs only after this many times its own tokens.
BORROWING_MARGIN = 4


class Scheduler:
    def __init__(self, runtime: Runtime, stats: Stats, token_budget: int, max_sequences: int) -> None:
        self.runtime = runtime
        self.stats = stats
        self.token_budget = token_budget
        self.max_sequences = max_sequences
        self.tree = PrefixTree(runtime)
        self.sizer = StepSizer(token_budget)
        self.queues: dict[Hashable, CallerQueue] = {}
        """By caller, in the order of their turns."""
        self._turns = count()
        # Dictionaries as ordered sets, oldest first.
        self.running: dict[SequenceState, None] = {}
        self.parked: dict[SequenceState, None] = {}
        self._awaited: dict[SequenceState, int] = {}
        """The running sequences that others wait for, each with the length at which it is worth sharing."""
        # The rest describes the step that is being scheduled.
        self._counts: dict[SequenceState, int] = {}
        self._prefilling: dict[SequenceState, None] = {}
        self._preempted: set[CallerQueue] = set()
        self._following: set[CallerQueue] = set()
        self._spare_tokens = 0
        """No more than the room in the cache that no running sequence needs."""

    def add(self, request: Request, seqs: Iterable[SequenceState]) -> None:
        if request.caller not in self.queues:
            self.queues[request.caller] = CallerQueue(next(self._turns))
        self.queues[request.caller].waiting.extend(seqs)

    def schedule(self) -> list[tuple[SequenceState, Chunk]]:
        """The next step. A lone caller gets all of it, and several share a shorter one."""
        self._begin_step()
        groups, budget = (
            self._start_sharing() if len(self.queues) > 1 else ([[*self.queues.values()]], self.token_budget)
        )
        budget = divide_step(groups, budget, self._serve)
        for queue in self.queues.values():
            if self._counts:
                break
            # Everything was preempted, so there is room to start again.
            budget = self._admit(queue, self.token_budget)
        self._fit_drafts(min(budget, self.runtime.max_draft_tokens))
        if self.runtime.needs_snapshots:
            self._plan_snapshots()
        return [(seq, self._chunk(seq, tokens, seq.draft)) for seq, tokens in self._counts.items()]

    def branch(self, parent: SequenceState, child: SequenceState) -> None:
        """Start a sequence whose ids continue the parent's."""
        if parent.cache is None or len(self.running) >= self.max_sequences:
            self._queue(child).waiting.appendleft(child)
        else:
            child.cache, child.computed = self.runtime.fork(parent.cache, parent.computed), parent.computed
            self.running[child] = self._queue(child).running[child] = None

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
        self._queue(parent).waiting.extendleft(reversed(children))

    def rewind(self, seq: SequenceState, length: int) -> None:
        """Keep at most `length` ids in the sequence's cache. Those after the position where it resumes run again."""
        if length < seq.computed:
            self._resume(seq, length)

    def park(self, seq: SequenceState) -> None:
        """Stop running a sequence, but keep its cache for a later branch until the room is needed."""
        del self.running[seq], self._queue(seq).running[seq]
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
        seq.cache, seq.computed, seq.shared_to = None, 0, 0
        seq.draft.clear()
        if seq in self.running:
            del self.running[seq], self._queue(seq).running[seq]
        self.parked.pop(seq, None)

    def drop(self, request: Request) -> None:
        request.done = True
        if queue := self.queues.get(request.caller):
            queue.has_cancelled = True
            for seq in [*queue.running, *self.parked]:
                if seq.request is request:
                    self.retire(seq)

    def _queue(self, seq: SequenceState) -> CallerQueue:
        return self.queues[seq.request.caller]

    def _begin_step(self) -> None:
        served = {seq.request.caller for seq in self._counts} if len(self.queues) > 1 else set()
        for caller, queue in list(self.queues.items()):
            if queue.running:
                continue
            if not queue.waiting:
                del self.queues[caller]
            elif caller in served:
                # All that it ran has ended, so the rest of its work goes to the back of the line.
                queue.turn = next(self._turns)
                self.queues[caller] = self.queues.pop(caller)
        for seq, length in self._awaited.items():
            if seq in self.running and seq.computed >= length:
                self.cache_prefix(seq)
                seq.shared_to = seq.computed
        self._awaited, self._counts, self._spare_tokens = {}, {}, 0
        self._preempted, self._following = set(), set()
        self._prefilling = {seq: None for seq in self.running if seq.pending >= WORTH_WAITING_FOR}

    def _start_sharing(self) -> tuple[list[list[CallerQueue]], int]:
        """Start one sequence for each caller that has none. Return the groups for `divide_step`, and a budget."""
        shortest_refused = self.runtime.capacity + 1
        for queue in self.queues.values():
            if queue.running or queue in self._preempted or len(queue.waiting[0].ids) >= shortest_refused:
                continue
            # A sequence passes a refused one only until it has had to give way, or it would run and give way in turns.
            if queue.waiting[0].was_preempted and shortest_refused <= self.runtime.capacity:
                continue
            self._admit(queue, 1)
            if not queue.running and queue not in self._following:
                if len(self.running) >= self.max_sequences:
                    break
                shortest_refused = len(queue.waiting[0].ids)
        self._counts = {}
        pending = {queue: sum(seq.pending for seq in queue.running) for queue in self.queues.values() if queue.running}
        # A caller that could not start waits for the end of the step too.
        least_pending = min(pending.values()) if len(pending) == len(self.queues) else 0
        groups: list[list[CallerQueue]] = []
        prompts: list[CallerQueue] = []
        for queue in sorted(pending, key=pending.__getitem__):
            # A prompt that others wait for keeps its whole share, since one of them may be small.
            is_one_prompt = pending[queue] > 1 == len(queue.running) and not queue.waiting
            if is_one_prompt and next(iter(queue.running)) not in self._awaited:
                prompts.append(queue)
            else:
                groups.append([queue])
        groups += [prompts] if prompts else []
        groups.sort(key=lambda group: (bool(group[0].waiting), sum(map(pending.__getitem__, group)) / len(group)))
        return groups, self.sizer.size(len(pending), least_pending)

    def _serve(self, queue: CallerQueue, budget: int) -> int:
        """Spend a caller's share, and return what is left. Running sequences go first, so that streams keep going."""
        for seq in list(queue.running):
            if not budget:
                break
            if seq in self.running and self._reserve_or_preempt(seq, budget):
                self._counts[seq] = min(seq.pending, budget)
                budget -= self._counts[seq]
        return self._admit(queue, budget) if queue.waiting and queue not in self._preempted else budget

    def _fit_drafts(self, budget: int) -> None:
        """A draft gets only what is left of the step, and never preempts a sequence."""
        for seq, tokens in self._counts.items():
            if seq.draft:
                del seq.draft[budget if tokens == seq.pending else 0 :]
                if seq.draft and not self._reserve_draft(seq):
                    seq.draft.clear()
                budget -= len(seq.draft)

    def _plan_snapshots(self) -> None:
        for seq, tokens in self._counts.items():
            self.stats.replayed_tokens += min(max(seq.replays_to - seq.computed, 0), tokens)
            if tokens >= WORTH_WAITING_FOR:
                first, last = seq.computed + WORTH_WAITING_FOR, seq.computed + tokens
                seq.snapshot_at |= branch_points(seq, first, last, islice(self._queue(seq).waiting, LOOKAHEAD))

    def _resume(self, seq: SequenceState, length: int) -> None:
        position = self.runtime.resumable(seq.cache, length)
        if position < seq.computed:
            self.runtime.truncate(seq.cache, position)
            seq.computed, seq.replays_to = position, length

    def _admit(self, queue: CallerQueue, budget: int) -> int:
        deferred: list[SequenceState] = []
        is_first = True
        while queue.waiting and budget and len(deferred) < self.max_sequences:
            # When state slots are scarce, one sequence starts a step, so that a wide trie is scored depth first.
            # There are 2 × max_sequences state slots, so 1.5 × means that they are 75% full.
            if not is_first and len(self.running) + len(self.parked) >= 1.5 * self.runtime.max_sequences:
                break
            if len(self.running) >= self.max_sequences and not displaceable(self.queues.values(), queue):
                break
            seq = queue.waiting.popleft()
            matched = self._matched(seq)
            reusable = self.tree.resumable(seq.ids[:matched], seq.salt) if self.runtime.needs_snapshots else matched
            if self._follows_leader(seq, reusable, matched):
                self._following.add(queue)
                deferred.append(seq)
                continue
            seq.cache, seq.computed, seq.replays_to = self.tree.fork(seq.ids[:reusable], seq.salt), reusable, matched
            if matched - reusable >= MIN_GAP:
                seq.snapshot_at.add(matched)
            if not self._make_room(seq, budget, may_unpark=is_first):
                self.retire(seq, cache_prefix=False)
                deferred.append(seq)
                break
            if seq.num_cached_tokens is None:
                seq.num_cached_tokens = reusable
            self._leave_parent(seq)
            self.running[seq] = queue.running[seq] = self._prefilling[seq] = None
            self._counts[seq] = min(seq.pending, budget)
            budget -= self._counts[seq]
            is_first = False
        queue.waiting.extendleft(reversed(deferred))
        return budget

    def _follows_leader(self, seq: SequenceState, reusable: int, matched: int) -> bool:
        """Whether the sequence should wait for a running one that computes its prefix."""
        for leader in self._prefilling:
            if (shared := _shared_work(leader, seq, reusable, matched)) <= leader.shared_to:
                continue
            if leader.request.caller != seq.request.caller and leader.computed < shared:
                # Only a caller's first sequence is sure to get tokens in every step.
                if leader is not next(iter(self._queue(leader).running)):
                    continue
                leader.snapshot_at.add(min(shared, seq.max_reusable_prefix))
            self._awaited[leader] = min(shared, self._awaited.get(leader, shared))
            return True
        return False

    def _make_room(self, seq: SequenceState, budget: int, may_unpark: bool) -> bool:
        """Reserve the first chunk of a sequence. One whose ids would not all fit evicts and displaces nothing."""
        self._spare_tokens -= self.runtime.tokens_needed([(seq.cache, len(seq.ids))])
        if self._spare_tokens < 0:
            self._spare_tokens = self._spare_beside(seq)

        def reserve() -> bool:
            return self._reserve_chunk(seq, budget, may_unpark) and self._reserve_ids(seq, budget)

        fewest = int(len(self.running) >= self.max_sequences)
        if self._spare_tokens >= 0 and not fewest and reserve():
            return True
        others = displaceable(self.queues.values(), self._queue(seq))
        if self._spare_tokens < 0:
            margin = None if self._queue(seq).running else BORROWING_MARGIN * seq.pending
            fewest = bisect_left(
                range(len(others) + 1), True, fewest, key=lambda n: self._spare_beside(seq, others[:n], margin) >= 0
            )
        if fewest > len(others):
            return False
        for displaced, other in enumerate(others):
            # State slots and sliding blocks are not counted beforehand, so a lack of them displaces further ones.
            if displaced >= fewest and reserve():
                return True
            self._preempt(other)
        return reserve()

    def _spare_beside(
        self, seq: SequenceState, leaving: Sequence[SequenceState] = (), margin: int | None = None
    ) -> int:
        """The room left once `seq` and the running sequences hold all their ids, or the latter `margin` more."""
        needs = [
            (other.cache, len(other.ids) if margin is None else min(len(other.ids), other.computed + margin))
            for other in self.running.keys() - leaving
        ]
        return self.runtime.capacity - self.runtime.tokens_needed([*needs, (seq.cache, len(seq.ids))])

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

    def _reserve_ids(self, seq: SequenceState, budget: int) -> bool:
        return self._reserve(seq, min(len(seq.ids), seq.computed + budget))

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
        """Preempt sequences until this one's chunk fits, or until it is preempted itself."""
        if self.runtime.needs_snapshots:
            # After a rewind, other sequences may have overwritten the sliding window that this one returned to.
            self._resume(seq, seq.computed)
        while not (self._reserve_ids(seq, budget) and self._reserve_chunk(seq, budget)):
            self._preempt(first_to_give_way(self.queues.values()))
            if seq not in self.running:
                return False
        return True

    def _preempt(self, seq: SequenceState) -> None:
        """Set a running sequence aside. It resumes later from the prefix cache."""
        self.retire(seq)
        seq.was_preempted = True
        self._queue(seq).waiting.appendleft(seq)
        self._preempted.add(self._queue(seq))
        self._counts.pop(seq, None)
        self._prefilling.pop(seq, None)
        self.stats.preemptions += 1

    def _chunk(self, seq: SequenceState, tokens: int, draft: list[int]) -> Chunk:
        start, end = seq.computed, seq.computed + tokens
        chunk = Chunk(seq.cache, seq.ids[start:end] + draft, top=seq.top, draft_tokens=len(draft))
        if self.runtime.needs_snapshots:
            chunk.snapshot_at, chunk.rewind_snapshots_at = seq.snapshot_at, rewind_points(seq)
        if seq.wants_logits and tokens == seq.pending:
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


def _shared_work(leader: SequenceState, seq: SequenceState, reusable: int, matched: int) -> int:
    """The length of the prefix that the leader computes for the sequence, or 0 if that would save too little."""
    end = reusable + WORTH_WAITING_FOR
    if end >= len(seq.ids) or leader.ids[reusable:end] != seq.ids[reusable:end] or leader.salt != seq.salt:
        return 0
    shares_answers = seq.wants_prompt_logprobs and leader.wants_prompt_logprobs and leader.top >= seq.top
    if seq.targets and end > matched and not shares_answers:
        return 0
    shared = shared_length(leader.ids, seq.ids)
    return shared if shared >= end else 0
