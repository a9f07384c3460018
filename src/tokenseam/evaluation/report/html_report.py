"""An evaluation's results as one HTML file, with no script and nothing to fetch. The templates in page/ lay it out."""

import math
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined

from tokenseam.evaluation.comparison import VERDICTS, Comparison
from tokenseam.evaluation.report import plots, ranking, summary, text_report
from tokenseam.evaluation.report.flip_cards import FlipCard, flip_cards
from tokenseam.evaluation.report.replies import task_replies
from tokenseam.evaluation.report.score_rows import counted, measure_rows
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.scores import ModelRun

MAX_FLIPS = 200
_FACTS = (
    *("model", "base", "revision", "backend", "dtype"),
    *("pair_encoding", "vocabulary_sha256", "chat_template_sha256"),
)


def as_html(evaluation: Evaluation) -> str:
    loader = PackageLoader(__package__, "page")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.globals |= {"text": text_report, "counted": counted, "isfinite": math.isfinite}
    jinja.filters |= {"token": _visible_token, "probability": _probability, "call": lambda value, show: show(value)}
    runs, measures = evaluation.runs, measure_rows(evaluation)
    page = jinja.get_template("report.html.jinja").render(
        evaluation=evaluation,
        runs=runs,
        comparisons=evaluation.comparisons,
        date=datetime.fromtimestamp(runs[-1].results["date"], UTC).date(),
        measures=measures,
        summaries=list(summary.summaries(evaluation, measures)),
        cautions=list(summary.cautions(evaluation)),
        plots=plots,
        divergence_tables=ranking.divergence_tables(evaluation),
        replies=list(map(task_replies, runs)),
        cards=[_cards(runs[0], run, each) for run, each in zip(runs[1:], evaluation.comparisons, strict=True)],
        facts=[[(key, value) for key in _FACTS if (value := run.results["config"].get(key))] for run in runs],
        VERDICTS=VERDICTS,
    )
    return page.lstrip() + "\n"


def _cards(baseline: ModelRun, run: ModelRun, comparison: Comparison) -> list[FlipCard]:
    return flip_cards(baseline, run, sorted(comparison.flips, key=lambda flip: not flip.lost)[:MAX_FLIPS])


def _visible_token(text: str) -> str:
    """A token that stands alone, with its spaces and line breaks made visible."""
    marks = {" ": "·", "\n": "↵", "\t": "⇥"}
    return "".join(marks.get(each) or (each if each.isprintable() else ascii(each)[1:-1]) for each in text)


def _probability(logprob: float) -> str:
    return f"{math.exp(logprob):.1%}" if logprob > math.log(0.001) else f"{math.exp(logprob) * 100:.2g}%"
