"""95% intervals for a score, and for the difference between two scores on the same documents."""

import math
import random
import statistics
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tokenseam.evaluation.scores import Aggregate

Z = 1.959964
RESAMPLES = 1000
# As in lm-eval, since these read every text again for each resample.
_SLOW_RESAMPLES = dict.fromkeys(("bleu", "chrf", "chrfpp", "ter"), 100)

Interval = tuple[float, float]


class Paired(NamedTuple):
    """One task's values for each document under two runs."""

    before: list[Any]
    after: list[Any]
    aggregate: Aggregate | None


def is_binary(values: Sequence[Any]) -> bool:
    return bool(values) and all(isinstance(value, Real | np.bool_) and value in (0, 1) for value in values)


def proportion_interval(values: Sequence[Any]) -> Interval:
    """Wilson's, which unlike the standard error does not shrink to nothing when every answer is right."""
    count, right = len(values), float(sum(values))
    middle = (right + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(right * (count - right) / count + Z**2 / 4) / (count + Z**2)
    return max(middle - half, 0.0), min(middle + half, 1.0)


def difference_interval(tasks: Sequence[Paired], by_size: bool, difference: float) -> Interval | None:
    """For one task, or for a group's weighted mean. None where there are too few documents to tell."""
    if len(tasks) == 1:
        return _task_interval(tasks[0])
    if by_size and all(task.aggregate is None for task in tasks):
        before = [value for task in tasks for value in task.before]
        return _task_interval(Paired(before, [value for task in tasks for value in task.after], None))
    weights = [len(task.before) if by_size else 1 for task in tasks]
    halves = []
    for task, weight in zip(tasks, weights, strict=True):
        if (interval := _task_interval(task)) is None:
            return None
        halves.append((interval[1] - interval[0]) / 2 * weight / sum(weights))
    return difference - math.hypot(*halves), difference + math.hypot(*halves)


def _task_interval(task: Paired) -> Interval | None:
    if task.aggregate is None and is_binary(task.before + task.after):
        return _flips_interval(task)
    if len(task.before) < 2:
        return None
    return _bootstrap(task, task.aggregate or statistics.fmean)


def _flips_interval(task: Paired) -> Interval:
    """Agresti and Min's: half a document is added to each of the four outcomes, so that no flips prove no certainty."""
    count = len(task.before) + 2
    gained = sum(bool(after > before) for before, after in zip(task.before, task.after, strict=True)) + 0.5
    lost = sum(bool(after < before) for before, after in zip(task.before, task.after, strict=True)) + 0.5
    middle = (gained - lost) / count
    half = Z * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return max(middle - half, -1.0), min(middle + half, 1.0)


def _bootstrap(task: Paired, aggregate: Aggregate) -> Interval | None:
    """Both runs are scored on the same resample of the documents."""
    draw, documents = random.Random(0), range(len(task.before))
    differences = []
    for _ in range(_SLOW_RESAMPLES.get(getattr(aggregate, "__name__", ""), RESAMPLES)):
        picks = draw.choices(documents, k=len(documents))
        try:
            before, after = (aggregate([values[pick] for pick in picks]) for values in (task.before, task.after))
        except Exception:  # A task's own function, which may need each document exactly once.
            return None
        differences.append(after - before)
    low, high = np.quantile(differences, [0.025, 0.975])
    return (float(low), float(high)) if math.isfinite(high - low) else None
