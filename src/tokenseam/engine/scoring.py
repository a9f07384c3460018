"""Scores many continuations at once. They form a trie with one sequence for each edge, so shared ids run once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from tokenseam.engine.prefix_tree import shared_length
from tokenseam.engine.requests import SequenceState
from tokenseam.engine.scheduler import ScheduledRequest, Scheduler
from tokenseam.runtimes.interface import Logits, Logprob


@dataclass(slots=True)
class ScoredItem:
    """The log-probability of `ids[start:]`. The last id is predicted and never run."""

    ids: list[int]
    start: int
    logprob: float = 0.0
    is_greedy: bool = True

    def add(self, logprobs: Iterable[Logprob]) -> None:
        for logprob in logprobs:
            self.logprob += logprob.value
            self.is_greedy &= logprob.is_greedy


class Scoring(ScheduledRequest):
    def __init__(self, pairs: Sequence[tuple[list[int], list[int]]]) -> None:
        """Each context has at least one id."""
        self.items = [ScoredItem(context + continuation, len(context)) for context, continuation in pairs]
        self.prompt_tokens = sum(len(item.ids) for item in self.items)
        self.by_prefix = sorted((item for item in self.items if item.start < len(item.ids)), key=lambda item: item.ids)
        """The items that have a continuation. Those that share a prefix are neighbours."""
        self.finished = len(self.items) - len(self.by_prefix)

    def first_sequences(self) -> list[SequenceState]:
        return self._edges(self.by_prefix, 0)

    def advance(self, seq: SequenceState, logits: Logits, scheduler: Scheduler) -> None:
        items: list[ScoredItem]
        items, depth = seq.data
        end = len(seq.ids)
        logprobs = dict(zip(seq.targets, seq.target_logprobs, strict=True))
        for item in items:
            item.add(logprobs[target] for target in _targets(item, depth, end))
        longer = [item for item in items if len(item.ids) - 1 > end]
        self.finished += len(items) - len(longer)
        self.done = self.finished == len(self.items)
        scheduler.hand_over(seq, self._edges(longer, end))

    def _edges(self, items: list[ScoredItem], depth: int) -> list[SequenceState]:
        """The trie's edges below the first `depth` ids, which all the sorted `items` share."""
        seqs = []
        for _, grouped in groupby(items, key=lambda item: item.ids[depth]):
            group = list(grouped)
            # An edge ends where two items differ, and not where a short one ends.
            longest = max(group, key=lambda item: len(item.ids)).ids[depth:-1]
            length = len(longest)
            for item in group:
                inputs = item.ids[depth : min(depth + length, len(item.ids) - 1)]
                if inputs != longest[: len(inputs)]:
                    length = shared_length(inputs, longest)
            targets = sorted({target for item in group for target in _targets(item, depth, depth + length)})
            ids = group[0].ids[:depth] + longest[:length]
            seqs.append(SequenceState(self, ids, (group, depth), wants_logits=False, targets=targets))
        return seqs


def _targets(item: ScoredItem, start: int, end: int) -> list[tuple[int, int]]:
    positions = range(max(start, item.start - 1), min(end, len(item.ids) - 1))
    return [(position, item.ids[position + 1]) for position in positions]
