"""What a set of tasks or questions makes of a model's answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tokenseam.evaluation.execution.request_runner import RequestRecord, RequestRunner, Source
from tokenseam.text.table import TokenTable

Aggregate = Callable[[list[Any]], float]
Sample = dict[str, Any]


@dataclass(frozen=True)
class Measure:
    """One metric of one task or group."""

    name: str
    metric: str
    filter: str
    tasks: Mapping[str, Aggregate | None]
    """Those that it is made of, each with what turns its documents' values into a score. None is their mean."""
    by_size: bool = True
    """Whether a group weighs its tasks by their documents."""
    is_part: bool = False
    """Whether a group sums it up."""

    @property
    def title(self) -> str:
        return self.metric if self.filter == "none" else f"{self.metric} ({self.filter})"


@dataclass(frozen=True)
class SuiteResult:
    results: dict[str, Any]
    """In lm-eval's shape."""
    samples: dict[str, list[Sample]]
    measures: list[Measure]


class Suite(Protocol):
    @property
    def names(self) -> list[str]: ...

    def grade(self, runner: RequestRunner, keep_samples: bool) -> SuiteResult: ...


@dataclass(frozen=True)
class ModelRun(SuiteResult):
    """All suites on one model."""

    label: str
    records: Mapping[Source, list[RequestRecord]]
    table: TokenTable

    def score(self, measure: Measure) -> float:
        return float(self.results["results"][measure.name].get(f"{measure.metric},{measure.filter}", "nan"))

    def stderr(self, measure: Measure) -> float | None:
        value = self.results["results"][measure.name].get(f"{measure.metric}_stderr,{measure.filter}")
        return float(value) if isinstance(value, float) else None

    def higher_is_better(self, measure: Measure) -> bool | None:
        """A group's is that of its tasks, since lm-eval may leave a group of groups, such as mmlu, without one."""
        directions = {self.results["higher_is_better"].get(task, {}).get(measure.metric) for task in measure.tasks}
        return directions.pop() if len(directions) == 1 else None

    def values(self, measure: Measure, task: str) -> dict[int, Any]:
        """By document."""
        return {
            sample["doc_id"]: sample[measure.metric]
            for sample in self.samples[task]
            if sample["filter"] == measure.filter and measure.metric in sample["metrics"]
        }
