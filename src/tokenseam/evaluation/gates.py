"""The gates that make an evaluation fail in CI: a drop from the baseline, and a floor or a ceiling on a metric."""

import difflib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tokenseam.errors import TokenseamError
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.scores import ModelRun

DIVERGENCE_METRICS = ("kl_divergence", "kl_divergence_median", "kl_divergence_p99", "top1_agreement")
FLOOR, CEILING = "--fail-under", "--fail-over"


class Bound(NamedTuple):
    flag: str
    task: str | None
    metric: str
    value: float


def read_bound(flag: str, text: str) -> Bound:
    name, _, number = text.rpartition("=")
    task, _, metric = name.strip().rpartition(":")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not metric or not math.isfinite(value):
        raise TokenseamError(f"{flag} is {text[:80]!r}: write METRIC=NUMBER or TASK:METRIC=NUMBER, as in loss=1.5")
    return Bound(flag, task or None, metric, value)


def check_bound(bound: Bound, tasks: Collection[str], metrics: Collection[str]) -> None:
    """Refuse a misspelt name before any model runs."""
    for name, known in ((bound.task, tasks), (bound.metric, metrics)):
        if name is not None and name not in known:
            nearest = difflib.get_close_matches(name, known, 10, 0)
            raise TokenseamError(f"{bound.flag} names {name}, which this run lacks: use one of {', '.join(nearest)}")


def drops(evaluation: Evaluation, most: float) -> Iterator[str]:
    """The measures that are worse by more than `most`. For a score above 1, `most` is a share of the score."""
    baseline = evaluation.runs[0]
    if not baseline.measures:
        raise TokenseamError("--fail-on-drop has no score to judge: name a task that has a metric")
    for comparison in evaluation.comparisons:
        for measure, change in zip(baseline.measures, comparison.changes, strict=True):
            direction, moved = baseline.higher_is_better(measure), change.difference
            drop = abs(moved) if direction is None else -moved if direction else moved
            # A drop of exactly the allowance passes despite rounding, and a NaN fails.
            if not measure.is_subtask and not drop <= most * max(1, abs(change.baseline)) + 1e-12:
                yield (
                    f"{measure.name} {measure.title} went from {change.baseline:.4f} to {change.score:.4f} under "
                    f"{comparison.label}, which is more than --fail-on-drop {most:g} allows"
                )


def breaches(runs: Sequence[ModelRun], bound: Bound) -> Iterator[str]:
    for run in runs:
        if not (scores := list(_named_scores(run, bound))):
            raise TokenseamError(f"{bound.flag} has no {bound.metric} of {run.label} to judge: see the lines above")
        for name, score in scores:
            if not (score >= bound.value - 1e-12 if bound.flag == FLOOR else score <= bound.value + 1e-12):
                yield f"{name} is {score:.6g} under {run.label}, which {bound.flag} {bound.value:g} does not allow"


def _named_scores(run: ModelRun, bound: Bound) -> Iterator[tuple[str, float]]:
    """A group's members count only when one is named."""
    for measure in run.measures:
        if measure.metric == bound.metric and (measure.name == bound.task if bound.task else not measure.is_subtask):
            yield f"{measure.name} {measure.title}", run.score(measure)
    for each in run.divergences:
        if bound.metric in DIVERGENCE_METRICS and bound.task in (None, each.task):
            yield f"{each.task} {bound.metric}", getattr(each, bound.metric)
