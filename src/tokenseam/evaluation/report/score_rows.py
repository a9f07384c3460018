"""Each score of each run, ready for the page: its figures in words that a reader knows, and the axes of its bars."""

from typing import NamedTuple

from tokenseam.evaluation.comparison import Change
from tokenseam.evaluation.report.axes import Axis, linear_axis
from tokenseam.evaluation.report.text_report import number
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.scores import Interval, ModelRun, TaskMetric, is_binary

_MEANINGS = {
    "acc": "the share of right answers",
    "acc_norm": "the share of right answers, with each choice scored per character",
    "acc_bytes": "the share of right answers, with each choice scored per byte",
    "exact_match": "the share of replies that match the expected answer",
    "normalized_match": "the share of replies that match once both texts are normalized",
    "cut_rate": "the share of replies that were cut at the token limit",
    "stop_rate": "how often the model would stop where the answer ends",
    "loss": "the model's mean surprise at each token of the answers, in nats",
    "perplexity": "among how many equally likely options the model seems to choose",
    "word_perplexity": "among how many equally likely words the model seems to choose",
    "byte_perplexity": "among how many equally likely bytes the model seems to choose",
    "bits_per_byte": "the bits that the model needs to predict each byte",
}


class ScoreRow(NamedTuple):
    run: ModelRun
    score: float
    interval: Interval | None
    change: Change | None
    """None for the baseline."""


class MeasureRows(NamedTuple):
    """One measure, with a row for each run."""

    measure: TaskMetric
    rows: list[ScoreRow]
    is_share: bool
    """Whether it is shown in percent, and its differences in percentage points."""

    @property
    def name(self) -> str:
        return f"{self.measure.title} on {self.measure.name}"

    @property
    def meaning(self) -> str:
        direction = {True: "higher is better", False: "lower is better", None: None}
        parts = _MEANINGS.get(self.measure.metric), direction[self.rows[0].run.higher_is_better(self.measure)]
        return "; ".join(filter(None, parts))

    @property
    def basis(self) -> str:
        run = self.rows[0].run
        documents, shots = run.documents(self.measure), run.shots(self.measure)
        return counted(documents, "document") + ("" if shots is None else f", {shots}-shot")

    @property
    def axis(self) -> Axis:
        """For the differences if there are any, and otherwise for the score."""
        if changes := [row.change for row in self.rows if row.change]:
            ends = [end for change in changes for end in (change.difference, *(change.interval or ()))]
            return linear_axis([0, *ends, *(-end for end in ends)] if any(ends) else [-1, 1])
        return linear_axis([0, self.is_share, self.rows[0].score, *(self.rows[0].interval or ())])

    def figure(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else number(value)

    def difference(self, value: float) -> str:
        # A difference of one answer in thousands must not read as 0.
        return f"{value * 100:+.{2 if 0 < abs(value) < 0.01 else 1}f}" if self.is_share else number(value, "+")

    def span(self, interval: Interval | None, of_difference: bool = False) -> str:
        return " to ".join(map(self.difference if of_difference else self.figure, interval or ()))

    def tick(self, value: float) -> str:
        return f"{value * 100 if self.is_share else value:.4g}"


def measure_rows(evaluation: Evaluation) -> list[MeasureRows]:
    baseline = evaluation.runs[0]
    found = []
    for at, measure in enumerate(baseline.measures):
        changes = [None, *(comparison.changes[at] for comparison in evaluation.comparisons)]
        rows = [
            ScoreRow(run, run.score(measure), run.interval(measure), change)
            for run, change in zip(evaluation.runs, changes, strict=True)
        ]
        values = [value for task in measure.tasks for value in baseline.values(measure, task).values()]
        is_share = measure.metric == "stop_rate" or (not any(measure.tasks.values()) and is_binary(values))
        found.append(MeasureRows(measure, rows, is_share))
    return found


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
