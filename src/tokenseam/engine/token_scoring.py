"""Scores chosen tokens one by one and in order, in memory that does not grow with their number."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from itertools import islice
from typing import TypeVar

from tokenseam.engine.interface import Engine
from tokenseam.engine.requests import SequenceState
from tokenseam.engine.scheduler import ScheduledRequest, Scheduler
from tokenseam.runtimes.interface import MAX_STEP_TOKENS, Logits, Logprob

_TAKEN = Logprob(0.0, False, ())


class TokenScoring(ScheduledRequest):
    def __init__(self, sequences: Iterable[tuple[Sequence[int], Sequence[range]]], top: int) -> None:
        """Each sequence has ids, and the spans of them to score. It ends where its last span does."""
        self._seqs = deque[SequenceState]()
        for ids, spans in sequences:
            targets = [(position - 1, ids[position]) for span in spans for position in span]
            self._seqs.append(SequenceState(self, list(ids[:-1]), wants_logits=False, targets=targets, top=top))
        self.prompt_tokens = sum(len(seq.ids) for seq in self._seqs)
        self._unfinished = len(self._seqs)
        self._taken = 0

    def first_sequences(self) -> list[SequenceState]:
        return list(self._seqs)

    def advance(self, seq: SequenceState, logits: Logits, scheduler: Scheduler) -> None:
        # Only the latest prompt stays in the prefix cache, which is enough for a system message that all share.
        while scheduler.tree.evict():
            pass
        scheduler.rewind(seq, seq.targets[0][0])
        scheduler.retire(seq)
        self._unfinished -= 1
        self.done = not self._unfinished

    def take(self) -> list[Logprob]:
        """The scores that are new. The sequence lets go of them, since each may hold a whole row of logits."""
        taken: list[Logprob] = []
        while self._seqs:
            logprobs = self._seqs[0].target_logprobs
            taken += logprobs[self._taken :]
            logprobs[self._taken :] = [_TAKEN] * (len(logprobs) - self._taken)
            self._taken = len(logprobs)
            if self._taken < len(self._seqs[0].targets):
                break
            self._seqs.popleft()
            self._taken = 0
        return taken


_Scoring = TypeVar("_Scoring", bound=TokenScoring)


def in_order(engine: Engine, requests: Iterable[_Scoring]) -> Generator[tuple[_Scoring, list[Logprob]], None, None]:
    """Step an engine that nothing else uses, and yield the oldest request with its new scores until it is done."""
    unsent, queue = iter(requests), deque[_Scoring]()
    try:
        while True:
            # Those behind the oldest fill the rest of a step.
            behind = sum(each.prompt_tokens for each in islice(queue, 1, None))
            while behind < MAX_STEP_TOKENS and not (queue and queue[0].done) and (request := next(unsent, None)):
                behind += (request.prompt_tokens or 1) if queue else 0
                queue.append(request)
                engine.add(request)
            if not queue:
                return
            if not queue[0].done:
                engine.step()
            if error := queue[0].error:
                raise error
            yield queue[0], queue[0].take()
            if queue[0].done:
                queue.popleft()
    finally:
        for request in queue:
            engine.cancel(request)
