"""Scores many continuations at once. They form a trie, each edge of which is one track and so runs once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from tokenseam.engine.prefix_tree import shared_length
from tokenseam.engine.requests import Request, Track
from tokenseam.engine.scheduler import Scheduler
from tokenseam.runtimes.interface import Logits


@dataclass(slots=True)
class Scored:
    """The log-probability of `ids[start:]`. The last id is predicted and never run."""

    ids: list[int]
    start: int
    logprob: float = 0.0
    is_greedy: bool = True


class Scoring(Request):
    def __init__(self, pairs: Sequence[tuple[list[int], list[int]]]) -> None:
        """Each context has at least one id."""
        self.items = [Scored(context + continuation, len(context)) for context, continuation in pairs]
        self.finished = sum(item.start == len(item.ids) for item in self.items)

    def start(self, scheduler: Scheduler) -> None:
        scheduler.stats.prompt_tokens += sum(len(item.ids) for item in self.items)
        wanted = sorted((item for item in self.items if item.start < len(item.ids)), key=lambda item: item.ids)
        scheduler.queue(self._edges(wanted, 0))
        self.done = not wanted

    def advance(self, track: Track, logits: Logits, scheduler: Scheduler) -> None:
        items: list[Scored]
        items, depth = track.state
        end = len(track.ids)
        answers = dict(zip(track.targets, track.answers, strict=True))
        for item in items:
            for target in _targets(item, depth, end):
                item.logprob += answers[target].value
                item.is_greedy &= answers[target].is_greedy
        longer = [item for item in items if len(item.ids) - 1 > end]
        self.finished += len(items) - len(longer)
        self.done = self.finished == len(self.items)
        scheduler.hand_over(track, self._edges(longer, end))

    def _edges(self, items: list[Scored], depth: int) -> list[Track]:
        """A track for each run of ids that some of the sorted items share beyond the `depth` that they all do."""
        tracks = []
        for _, grouped in groupby(items, key=lambda item: item.ids[depth]):
            group = list(grouped)
            # An item whose inputs end inside the run does not end the run.
            longest = max(group, key=lambda item: len(item.ids)).ids[depth:-1]
            length = len(longest)
            for item in group:
                inputs = item.ids[depth : min(depth + length, len(item.ids) - 1)]
                if inputs != longest[: len(inputs)]:
                    length = shared_length(inputs, longest)
            targets = sorted({target for item in group for target in _targets(item, depth, depth + length)})
            ids = group[0].ids[:depth] + longest[:length]
            tracks.append(Track(self, ids, (group, depth), wants_logits=False, targets=targets))
        return tracks


def _targets(item: Scored, start: int, end: int) -> list[tuple[int, int]]:
    positions = range(max(start, item.start - 1), min(end, len(item.ids) - 1))
    return [(position, item.ids[position + 1]) for position in positions]
