"""Scores that are a sum over a count, such as the loss for each token, and their 95% intervals.

A document's tokens are not independent, so the document is the unit: the variance is that of a ratio under cluster
sampling.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]
Parts = Sequence[Sequence[float]]
"""A (sum, count) for each document."""

Z = 1.959964


@dataclass(frozen=True)
class Ratio:
    """Turns documents' parts into a score, which is never negative."""

    is_share: bool = False
    """Whether it counts cases, and so lies between 0 and 1."""
    is_exponential: bool = False
    """Whether the score is e to the ratio, as perplexity is to the loss."""

    def __call__(self, parts: Parts) -> float:
        return self._scaled(_mean(parts))

    def stderr(self, parts: Parts) -> float | None:
        if (influences := _influences(parts)) is None:
            return None
        return _spread(influences) * (self(parts) if self.is_exponential else 1)

    def interval(self, parts: Parts) -> Interval | None:
        if (influences := _influences(parts)) is None:
            return None
        mean, spread = _mean(parts), _spread(influences)
        if self.is_share:
            # Wilson's, for as many independent cases as would vary this much. With no variation, a document is a case.
            cases = mean * (1 - mean) / spread**2 if spread > 1e-12 else len(parts)
            return wilson(mean, min(cases, sum(count for _, count in parts)))
        half = _students_t(len(parts) - 1) * spread
        return self._scaled(max(mean - half, 0.0)), self._scaled(mean + half)

    def difference_interval(self, before: Parts, after: Parts) -> Interval | None:
        """Paired by document."""
        old, new = _influences(before), _influences(after)
        if old is None or new is None:
            return None
        difference, spread, count = _mean(after) - _mean(before), _spread(new - old), len(before)
        if self.is_share:
            # As in Agresti and Min's interval, half a document changes each way, so that the width is never zero.
            shrink = count / (count + 2)
            middle, half = difference * shrink, Z * math.hypot(spread, 1 / count) * shrink
            return max(middle - half, -1.0), min(middle + half, 1.0)
        half = _students_t(count - 1) * spread
        if not self.is_exponential:
            return difference - half, difference + half
        base = _mean(before)
        low, high = (self._scaled(base + end) - self._scaled(base) for end in (difference - half, difference + half))
        return low, high

    def _scaled(self, value: float) -> float:
        if not self.is_exponential:
            return value
        return math.inf if value > 700 else math.exp(value)


MEAN, SHARE, EXPONENTIAL = Ratio(), Ratio(is_share=True), Ratio(is_exponential=True)


def wilson(share: float, count: float) -> Interval:
    middle = (share * count + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(count * share * (1 - share) + Z**2 / 4) / (count + Z**2)
    return (max(middle - half, 0.0) if share > 0 else 0.0), (min(middle + half, 1.0) if share < 1 else 1.0)


def _mean(parts: Parts) -> float:
    total = sum(count for _, count in parts)
    return math.fsum(value for value, _ in parts) / total if total else math.nan


def _influences(parts: Parts) -> NDArray[np.float64] | None:
    """How far each document pulls the ratio. None unless it is finite and two documents count."""
    if sum(count > 0 for _, count in parts) < 2 or not math.isfinite(mean := _mean(parts)):
        return None
    values, counts = np.array(parts, np.float64).T
    influences: NDArray[np.float64] = (values - mean * counts) / counts.sum()
    return influences


def _spread(influences: NDArray[np.float64]) -> float:
    return math.sqrt(float(np.square(influences).sum()) * len(influences) / (len(influences) - 1))


def _students_t(freedom: int) -> float:
    """Its 97.5th percentile, by formula 26.7.5 of Abramowitz and Stegun, which is within 0.2% from 3 degrees on."""
    if freedom < 3:
        return (12.7062, 4.3027)[freedom - 1]
    terms = (
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
        (79 * Z**9 + 776 * Z**7 + 1482 * Z**5 - 1920 * Z**3 - 945 * Z) / 92160,
    )
    return Z + sum(term / float(freedom**power) for power, term in enumerate(terms, 1))
