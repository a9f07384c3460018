"""An evaluation's results as text. The tables are Markdown, so that they can be pasted into a review."""

from collections.abc import Callable, Iterator, Sequence

from tokenseam.evaluation.comparison import Change
from tokenseam.evaluation.report import formatting
from tokenseam.evaluation.report.formatting import number
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.scores import Measure, ModelRun

_CHANGE_ROWS: dict[str, Callable[[Change], str]] = {
    "difference": lambda change: number(change.difference, "+"),
    "95% interval": lambda change: formatting.span(change.interval, "+"),
    "answers flipped": formatting.flipped,
    "mean log-prob gap": formatting.gap,
    "outputs changed": lambda change: "" if change.changed_outputs is None else str(change.changed_outputs),
}


def as_text(evaluation: Evaluation) -> str:
    baseline = evaluation.runs[0]
    title = formatting.heading(evaluation) + ("" if evaluation.comparisons else f" ({baseline.label})")
    blocks = [[", ".join([title, *formatting.conditions(baseline)])]]
    if evaluation.comparisons:
        blocks.append(_table(list(_comparison_rows(evaluation)), names=1))
        ids = [[], *([formatting.ids_note(comparison)] for comparison in evaluation.comparisons)]
        for run, note in zip(evaluation.runs, ids, strict=True):
            blocks.append([f"{run.label}:", *(f"- {line}" for line in (*note, *formatting.request_notes(run)))])
    else:
        blocks += [_table(list(_score_rows(baseline)), names=2), list(formatting.request_notes(baseline))]
    if formatting.has_separate(evaluation):
        blocks.append([formatting.SEPARATE])
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def _score_rows(run: ModelRun) -> Iterator[list[str]]:
    yield ["task", "metric", "shots", "documents", "score", "stderr"]
    for measure in run.measures:
        yield [
            f"- {measure.name}" if measure.is_part else measure.name,
            _metric(run, measure),
            str(run.results["n-shot"].get(measure.name, "")),
            str(run.results["results"][measure.name].get("sample_len", "")),
            number(run.score(measure)),
            number(run.stderr(measure)),
        ]


def _comparison_rows(evaluation: Evaluation) -> Iterator[list[str]]:
    baseline = evaluation.runs[0]
    shown = {at: measure for at, measure in enumerate(baseline.measures) if not measure.is_part}
    yield ["", *(f"{measure.name} {_metric(baseline, measure)}" for measure in shown.values())]
    yield [f"{baseline.label} (baseline)", *(number(baseline.score(measure)) for measure in shown.values())]
    for comparison in evaluation.comparisons:
        changes = [comparison.changes[at] for at in shown]
        yield [comparison.label, *(number(change.score) for change in changes)]
        for name, describe in _CHANGE_ROWS.items():
            if any(cells := [describe(change) for change in changes]):
                yield [f"- {name}", *cells]


def _metric(run: ModelRun, measure: Measure) -> str:
    return measure.title + (" (lower is better)" if run.higher_is_better(measure) is False else "")


def _table(rows: Sequence[Sequence[str]], names: int) -> list[str]:
    """A Markdown table. The first `names` columns are aligned left, and the rest right."""
    rows = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "| " + " | ".join((cell.ljust if at < names else cell.rjust)(widths[at]) for at, cell in enumerate(row)) + " |"
        for row in rows
    ]
    rule = "|".join("-" * (width + 1) + ("-" if at < names else ":") for at, width in enumerate(widths))
    return [lines[0], f"|{rule}|", *lines[1:]]
