"""A data set's row as ids, cut to fit a window, and what a model makes of each learned token."""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from tokenseam.evaluation.execution.work import Ids, compact


class SpannedIds(NamedTuple):
    ids: Ids
    spans: list[range]
    """The runs of positions that are learned. None includes the first id, which nothing predicts."""


class Document(NamedTuple):
    number: int
    line: int
    examples: list[SpannedIds]
    is_cut: bool = False
    """Whether a token lost some of its context to the window."""
    has_answers: bool = True
    """False for plain text, whose end is not where a model should stop."""

    def stop_rows(self, stop_ids: Collection[int]) -> list[int]:
        """Which of the learned tokens end a span with a stop id."""
        spans = [(ids[span[-1]], len(span)) for ids, each in self.examples for span in each]
        ends = accumulate(length for _, length in spans)
        return [end - 1 for (last, _), end in zip(spans, ends, strict=True) if last in stop_ids]

    @property
    def learned_ids(self) -> Ids:
        return compact([ids[position] for ids, spans in self.examples for span in spans for position in span])

    @property
    def parts(self) -> list[tuple[Ids, Ids]]:
        """Each span's ids, after those that lie between it and the span before."""
        return [
            (ids[start : span.start], ids[span.start : span.stop])
            for ids, spans in self.examples
            for start, span in zip([0, *(each.stop for each in spans)], spans, strict=False)
        ]


class TokenScores(NamedTuple):
    """Each has an entry for every learned token. The last three are empty unless a baseline's tokens were the same."""

    logprobs: list[float]
    best: list[int]
    divergences: list[float]
    baseline_logprobs: list[float]
    baseline_best: list[int]


def fitted(ids: Sequence[int], spans: Sequence[range], window: int, bos: int | None) -> Iterator[SpannedIds]:
    """Pieces that fit the window, and score each learned token once. A last id is never run, so it needs no room.

    After the first piece, each token has at least half a window before it, and BOS stays in front.
    """
    head = list(ids[:1]) if ids and ids[0] == bos and window > 2 else []
    done = 0
    while left := [range(max(span.start, done), span.stop) for span in spans if span.stop > done]:
        reach = window + 1 if left[0].start <= window else left[0].start + max(window // 2, 1)
        inside = [range(span.start, min(span.stop, reach)) for span in left if span.start < reach]
        done = inside[-1].stop
        dropped = max(done - window - 1, 0)
        piece = [*head, *ids[dropped + len(head) : done]]
        yield SpannedIds(compact(piece), [range(span.start - dropped, span.stop - dropped) for span in inside])
