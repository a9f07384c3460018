"""Axes with round ticks. Positions are percentages, so a chart fits any width while its text keeps its size."""

import math
from collections.abc import Iterable
from typing import NamedTuple

_MOST_STEPS = 4


class Axis(NamedTuple):
    ticks: list[float]
    """They are evenly spaced on the page."""
    is_logarithmic: bool = False

    def percent(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        if not self.is_logarithmic:
            return round((value - low) / (high - low) * 100, 2)
        steps = 1 + math.log10(value / self.ticks[1]) if value > 0 else 0
        # The end of an interval may lie beyond the ticks, and is drawn at the edge.
        return round(min(max(steps, 0), len(self.ticks) - 1) / (len(self.ticks) - 1) * 100, 2)


def linear_axis(values: Iterable[float]) -> Axis:
    """It holds all the values that are finite."""
    finite = list(filter(math.isfinite, values)) or [0]
    low, high = min(finite), max(finite)
    if math.isclose(low, high):
        low, high = min(low, 0), max(high, 0) or -low or 1
    least = (high - low) / _MOST_STEPS
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if unit * factor >= least)
    first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
    return Axis([count * step for count in range(first, last + 1)])


def logarithmic_axis(values: Iterable[float]) -> Axis:
    """Powers of ten, after a first tick for exactly 0, which a logarithm cannot place."""
    powers = [math.log10(value) for value in values if 0 < value < math.inf] or [0]
    first = math.floor(min(powers))
    last = max(math.ceil(max(powers)), first + 1)
    return Axis([0, *(10.0**power for power in range(first, last + 1))], is_logarithmic=True)
