"""The scores of a run, and 95% intervals for a score and for the difference between two on the same documents."""

import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from tokenseam.evaluation.divergence import Divergence
from tokenseam.evaluation.execution.records import DocumentKey, RequestRecord
from tokenseam.evaluation.execution.request_runner import RequestRunner
from tokenseam.evaluation.ratios import Interval as Interval
from tokenseam.evaluation.ratios import Ratio, Z, wilson
from tokenseam.text.table import TokenTable

Aggregate = Callable[[list[Any]], float]
Sample = dict[str, Any]

FORMAT_VERSION = 1
DATASET = "dataset"
"""The `output_type` of a data set's config."""
RESAMPLES = 1000
# These metrics get fewer resamples, as in lm-eval, since they read every text again for each.
_SLOW_RESAMPLES = dict.fromkeys(("bleu", "chrf", "chrfpp", "ter"), 100)


@dataclass(frozen=True)
class TaskMetric:
    """One metric of one task or group."""

    name: str
    metric: str
    filter: str
    tasks: Mapping[str, Aggregate | None]
    """The tasks that it covers, each with the function that turns document values into a score. None is the mean."""
    weight_by_size: bool = True
    """Whether a group weighs its tasks by their documents."""
    is_subtask: bool = False
    """Whether it is part of a group's score, and so is shown under that group."""

    @property
    def key(self) -> str:
        """Its name among a task's scores in lm-eval's results."""
        return f"{self.metric},{self.filter}"

    @property
    def title(self) -> str:
        return self.metric if self.filter == "none" else f"{self.metric} ({self.filter})"


@dataclass(frozen=True)
class SuiteResult:
    results: dict[str, Any]
    """The scores and task configs, in the shape of lm-eval's results."""
    samples: dict[str, list[Sample]]
    measures: list[TaskMetric]
    divergences: list[Divergence] = field(default_factory=list, kw_only=True)
    """From the baseline, on each data set."""


class Suite(Protocol):
    """A set of tasks or questions. It builds the requests, and turns their answers into scores."""

    @property
    def names(self) -> list[str]: ...

    @property
    def metrics(self) -> set[str]:
        """The names of those that it may report."""

    @property
    def sha256(self) -> str | None:
        """Only a data set has this, which stands for its rows."""

    def grade(self, runner: RequestRunner) -> SuiteResult: ...


@dataclass(frozen=True)
class ModelRun(SuiteResult):
    """One model's results on all suites."""

    label: str
    records: Mapping[DocumentKey, list[RequestRecord]]
    table: TokenTable | None
    """None for a run that was read from a folder."""

    @property
    def size_bytes(self) -> int | None:
        return self.results.get("size_bytes")

    @property
    def tokens_per_second(self) -> float | None:
        return self.results.get("tokens_per_second")

    def documents(self, measure: TaskMetric) -> int:
        scores = self.results["results"]
        return sum(scores[task].get("sample_len") or len(self.values(measure, task)) for task in measure.tasks)

    def shots(self, measure: TaskMetric) -> int | None:
        """None where a group's tasks differ, and for a data set."""
        shots = {self.results.get("n-shot", {}).get(task) for task in measure.tasks}
        return shots.pop() if len(shots) == 1 else None

    def score(self, measure: TaskMetric) -> float:
        return float(self.results["results"][measure.name].get(measure.key, "nan"))

    def stderr(self, measure: TaskMetric) -> float | None:
        value = self.results["results"][measure.name].get(f"{measure.metric}_stderr,{measure.filter}")
        return float(value) if isinstance(value, float) else None

    def interval(self, measure: TaskMetric) -> Interval | None:
        """Wilson's interval for a share of right answers, and otherwise one from the standard error."""
        values = [value for task in measure.tasks for value in self.values(measure, task).values()]
        if isinstance(ratio := measure.tasks.get(measure.name), Ratio):
            return ratio.interval(values)
        if measure.weight_by_size and not any(measure.tasks.values()) and is_binary(values):
            return wilson_interval(values)
        score, stderr = self.score(measure), self.stderr(measure)
        return None if stderr is None else (score - Z * stderr, score + Z * stderr)

    def higher_is_better(self, measure: TaskMetric) -> bool | None:
        """A group takes its tasks' direction, since lm-eval may give none to a group of groups such as mmlu."""
        directions = {self.results["higher_is_better"].get(task, {}).get(measure.metric) for task in measure.tasks}
        return directions.pop() if len(directions) == 1 else None

    def values(self, measure: TaskMetric, task: str) -> dict[int, Any]:
        """Each document's value of the measure, by its id."""
        return {
            sample["doc_id"]: sample[measure.metric]
            for sample in self.samples.get(task, ())
            if sample["filter"] == measure.filter and measure.metric in sample["metrics"]
        }


class Paired(NamedTuple):
    """One task's values for each document under two runs."""

    before: list[Any]
    after: list[Any]
    aggregate: Aggregate | None


def mean_stderr(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def is_binary(values: Sequence[Any]) -> bool:
    return bool(values) and all(isinstance(value, Real | np.bool_) and value in (0, 1) for value in values)


def wilson_interval(values: Sequence[Any]) -> Interval:
    """Wilson's interval, which unlike the standard error does not shrink to nothing when every answer is right."""
    return wilson(float(sum(values)) / len(values), len(values))


def difference_interval(tasks: Sequence[Paired], weight_by_size: bool, difference: float) -> Interval | None:
    """The interval of a difference in one task, or in a group's weighted mean. None with too few documents."""
    if len(tasks) == 1:
        return _task_interval(tasks[0])
    if weight_by_size and all(task.aggregate is None for task in tasks):
        before = [value for task in tasks for value in task.before]
        return _task_interval(Paired(before, [value for task in tasks for value in task.after], None))
    weights = [len(task.before) if weight_by_size else 1 for task in tasks]
    halves = []
    for task, weight in zip(tasks, weights, strict=True):
        if (interval := _task_interval(task)) is None:
            return None
        halves.append((interval[1] - interval[0]) / 2 * weight / sum(weights))
    return difference - math.hypot(*halves), difference + math.hypot(*halves)


def _task_interval(task: Paired) -> Interval | None:
    if isinstance(task.aggregate, Ratio):
        return task.aggregate.difference_interval(task.before, task.after)
    if task.aggregate is None and is_binary(task.before + task.after):
        return _agresti_min_interval(task)
    if len(task.before) < 2:
        return None
    return _bootstrap(task, task.aggregate or statistics.fmean)


def _agresti_min_interval(task: Paired) -> Interval:
    """Agresti and Min's paired interval. It adds half a document to each outcome, so its width is never zero."""
    count = len(task.before) + 2
    gained = sum(bool(after > before) for before, after in zip(task.before, task.after, strict=True)) + 0.5
    lost = sum(bool(after < before) for before, after in zip(task.before, task.after, strict=True)) + 0.5
    middle = (gained - lost) / count
    half = Z * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count
    return max(middle - half, -1.0), min(middle + half, 1.0)


def _bootstrap(task: Paired, aggregate: Aggregate) -> Interval | None:
    """A paired bootstrap: both runs are scored on the same resample of the documents."""
    draw, documents = random.Random(0), range(len(task.before))
    differences = []
    for _ in range(_SLOW_RESAMPLES.get(getattr(aggregate, "__name__", ""), RESAMPLES)):
        picks = draw.choices(documents, k=len(documents))
        try:
            before, after = (aggregate([values[pick] for pick in picks]) for values in (task.before, task.after))
        except Exception:  # A task's own function may fail on a resample that repeats documents.
            return None
        differences.append(after - before)
    low, high = np.quantile(differences, [0.025, 0.975])
    return (float(low), float(high)) if math.isfinite(high - low) else None
