"""Sums up how far a model's next-token distributions are from the baseline's, in memory that no token adds to."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tokenseam.evaluation.execution.documents import Document, TokenScores
from tokenseam.evaluation.ratios import MEAN, SHARE, Interval
from tokenseam.text.table import TokenTable

MAX_PASSAGES = 20
_TOKENS_BEFORE, _TOKENS_AFTER = 24, 12
_CONTEXT_TOKENS = 60
# Percentiles come from a histogram over the leading bits of a float32. Ten bits of mantissa put them within 0.05%.
_DROPPED_BITS = 13


@dataclass(frozen=True)
class PassageToken:
    text: str
    kl_divergence: float
    baseline_logprob: float
    logprob: float
    baseline_best: str
    """The token that the baseline finds likeliest in this one's place."""
    best: str


@dataclass(frozen=True)
class Passage:
    """The tokens around the one where a document's distributions differ most."""

    doc_id: int
    line: int
    kl_divergence: float
    before: str
    tokens: list[PassageToken]


@dataclass(frozen=True)
class Divergence:
    task: str
    documents: int
    unpaired_documents: int
    """Those left out, because the two models' learned ids are not the same."""
    tokens: int
    kl_divergence: float
    kl_divergence_interval: Interval | None
    kl_divergence_median: float
    kl_divergence_p99: float
    top1_agreement: float
    top1_agreement_interval: Interval | None
    passages: list[Passage]


class DivergenceTally:
    def __init__(self, task: str, table: TokenTable) -> None:
        self._task, self._table = task, table
        self._sums: list[tuple[float, int]] = []
        self._agreements: list[tuple[int, int]] = []
        self._unpaired = 0
        self._histogram = np.zeros(1 << (31 - _DROPPED_BITS), np.int64)
        self._worst: list[tuple[float, int, Passage]] = []

    def add(self, document: Document, scores: TokenScores) -> None:
        if not scores.divergences:
            self._unpaired += 1
            return
        values = np.array(scores.divergences, np.float32)
        np.add.at(self._histogram, values.view(np.int32) >> _DROPPED_BITS, 1)
        self._sums.append((math.fsum(scores.divergences), len(values)))
        self._agreements.append((int(np.equal(scores.best, scores.baseline_best).sum()), len(values)))
        peak = int(values.argmax())
        if (worst := scores.divergences[peak]) > (self._worst[0][0] if len(self._worst) == MAX_PASSAGES else 0):
            push = heapq.heapreplace if len(self._worst) == MAX_PASSAGES else heapq.heappush
            push(self._worst, (worst, -document.number, self._passage(document, scores, peak)))

    def result(self) -> Divergence:
        return Divergence(
            self._task,
            len(self._sums),
            self._unpaired,
            sum(count for _, count in self._sums),
            MEAN(self._sums),
            MEAN.interval(self._sums),
            self._percentile(50),
            self._percentile(99),
            SHARE(self._agreements),
            SHARE.interval(self._agreements),
            [passage for _, _, passage in sorted(self._worst, reverse=True)],
        )

    def _percentile(self, percent: int) -> float:
        """Between the two nearest ranks, as numpy and llama.cpp take it."""
        counts = self._histogram.cumsum()
        if not counts[-1]:
            return math.nan
        rank = (int(counts[-1]) - 1) * percent / 100
        low, high = (_middle(int(counts.searchsorted(each, "right"))) for each in (math.floor(rank), math.ceil(rank)))
        return low if low == high else low + (high - low) * (rank % 1)

    def _passage(self, document: Document, scores: TokenScores, peak: int) -> Passage:
        spans = [(example.ids, span) for example in document.examples for span in example.spans]
        ends = accumulate(len(span) for _, span in spans)
        ids, span, end = next((*each, end) for each, end in zip(spans, ends, strict=True) if end > peak)
        rows = range(max(end - len(span), peak - _TOKENS_BEFORE), min(end, peak + _TOKENS_AFTER + 1))
        start, text_of = span.stop - (end - rows.start), self._table.text_of
        tokens = [
            PassageToken(
                text_of(token),
                scores.divergences[row],
                scores.baseline_logprobs[row],
                scores.logprobs[row],
                text_of(scores.baseline_best[row]),
                text_of(scores.best[row]),
            )
            for row, token in zip(rows, ids[start : start + len(rows)], strict=True)
        ]
        before = self._text(ids[max(start - _CONTEXT_TOKENS, 0) : start])
        return Passage(document.number, document.line, scores.divergences[peak], before, tokens)

    def _text(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._table.bytes_of, ids)).decode(errors="replace")


def _middle(bin_number: int) -> float:
    """The middle of a bin. The first stands for 0, and the one of infinity for itself."""
    bits = bin_number << _DROPPED_BITS
    if 0 < bits < 0x7F800000:
        bits += 1 << (_DROPPED_BITS - 1)
    return float(np.int32(bits).view(np.float32))
