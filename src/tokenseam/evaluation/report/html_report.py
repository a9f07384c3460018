"""An evaluation's results as one HTML file, with no script and nothing to fetch. report.html.jinja lays it out."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from tokenseam.evaluation.comparison import Change, Comparison, Flip
from tokenseam.evaluation.report import text_report
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.scores import Interval, ModelRun, TaskMetric

MAX_FLIPS = 200
_PROMPT_CHARACTERS = 600
_FACTS = (
    *("model", "base", "revision", "backend", "dtype"),
    *("pair_encoding", "vocabulary_sha256", "chat_template_sha256"),
)

_Estimate = tuple[float, Interval | None]


class _Axis(NamedTuple):
    low: float
    high: float

    def x(self, value: float) -> str:
        return f"{(value - self.low) / (self.high - self.low) * 100:.2f}%"


class _Chart(NamedTuple):
    """One measure's rows in the table of scores, a row for each run."""

    measure: TaskMetric
    rows: list[tuple[ModelRun, _Estimate, Change | None]]
    score_axis: _Axis
    change_axis: _Axis


def as_html(evaluation: Evaluation) -> str:
    loader = PackageLoader(__package__, "")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page = jinja.get_template("report.html.jinja").render(
        evaluation=evaluation,
        runs=evaluation.runs,
        comparisons=evaluation.comparisons,
        charts=[_chart(evaluation, index) for index in range(len(evaluation.runs[0].measures))],
        facts=lambda run: [(key, value) for key in _FACTS if (value := run.results["config"].get(key))],
        flipped_documents=_flipped_documents,
        text=text_report,
        isfinite=math.isfinite,
        MAX_FLIPS=MAX_FLIPS,
        COLOURS=6,
    )
    return page.lstrip() + "\n"


def _chart(evaluation: Evaluation, index: int) -> _Chart:
    measure = evaluation.runs[0].measures[index]
    scores = [(run.score(measure), run.interval(measure)) for run in evaluation.runs]
    changes = [comparison.changes[index] for comparison in evaluation.comparisons]
    ends = _ends(scores)
    reach = _round_up(max(map(abs, _ends((change.difference, change.interval) for change in changes))))
    rows = list(zip(evaluation.runs, scores, [None, *changes], strict=True))
    return _Chart(measure, rows, _Axis(min(ends), _round_up(max(*ends, 1))), _Axis(-reach, reach))


def _ends(points: Iterable[_Estimate]) -> list[float]:
    """The values that an axis must reach."""
    return [0, *(end for value, interval in points for end in (value, *(interval or ())) if math.isfinite(end))]


def _round_up(value: float) -> float:
    """Round up to one significant digit, for the end of an axis."""
    unit = 10.0 ** math.floor(math.log10(value or 1))
    return math.ceil((value or 1) / unit) * unit


def _flipped_documents(
    baseline: ModelRun, run: ModelRun, comparison: Comparison
) -> Iterator[tuple[Flip, str | None, list[Any], str]]:
    """Each flip, losses first, with its prompt, a row of both runs' answers for each choice, and the right answer."""
    before, after = (
        {(task, sample["doc_id"]): sample for task, samples in each.samples.items() for sample in samples}
        for each in (baseline, run)
    )
    for flip in sorted(comparison.flips, key=lambda flip: not flip.lost)[:MAX_FLIPS]:
        samples = before[flip.task, flip.doc_id], after[flip.task, flip.doc_id]
        requests, target = samples[1]["arguments"], samples[1]["target"]
        # Where the choices are in the context, as in WinoGrande, each row shows the end of its own context.
        is_shared = len({context for context, *_ in requests if context}) <= 1
        answers = [[responses[0] for responses in sample["resps"]] for sample in samples]
        rows = []
        for index, (context, *rest) in enumerate(requests):
            choice = ("" if is_shared else _tail(context, 120)) + "".join(x for x in rest if isinstance(x, str))
            rows.append((choice, [_answer(side, index) for side in answers]))
        if is_shared and isinstance(target, int) and 0 <= target < len(rows) and isinstance(requests[target][1], str):
            target = requests[target][1]
        yield flip, _tail(requests[0][0]) if is_shared else None, rows, _tail(str(target))


def _answer(answers: Sequence[Any], index: int) -> tuple[str, bool, bool]:
    """A generated text or a choice's log-probability, whether it is the latter, and whether it is the highest."""
    if not isinstance(answers[index], tuple):
        return str(answers[index]), False, False
    logprob = answers[index][0]
    return f"{logprob:.3f}", True, logprob == max(answer[0] for answer in answers if isinstance(answer, tuple))


def _tail(text: str, most: int = _PROMPT_CHARACTERS) -> str:
    return text if len(text) <= most else f"…{text[-most:]}"
