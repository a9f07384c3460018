"""An evaluation's results as text, with Markdown tables for pasting. The HTML report reuses its sentences."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from tokenseam.evaluation.comparison import Change, Comparison, RequestToken
from tokenseam.evaluation.divergence import Divergence
from tokenseam.evaluation.report.ranking import misleading_verdicts, rankings
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.scores import Interval, ModelRun, TaskMetric
from tokenseam.text.eval_prompts import Deviation

SEPARATE = (
    "Results marked SEPARATE encode each context and continuation apart, a known fault, on purpose. "
    "They are not the model's scores."
)
KL_NOTE = (
    "KL divergence is in nats, over the whole vocabulary. The baseline's logits are kept to within 0.00025, which "
    "moves a divergence D by at most 0.0005 × (D + √(2D)) + 0.00001, and the percentiles are within 0.05%."
)
_CAUSES = {
    Deviation.MERGED_SEAM: "one token spans the seam between context and continuation",
    Deviation.BOS: "BOS is where the model was trained to find it",
    Deviation.CONTROL_TEXT: "content that spells a control token stays text",
    Deviation.LEADING_SPACE: "an output keeps its leading space",
    Deviation.AUTO_TOKENIZER: "AutoTokenizer gives other ids than the model's vocabulary file",
}
_MOST_TASKS_NAMED = 5


def as_text(evaluation: Evaluation) -> str:
    baseline = evaluation.runs[0]
    title = heading(evaluation) + ("" if evaluation.comparisons else f" ({baseline.label})")
    blocks = [[", ".join([title, *conditions(baseline)])]]
    if evaluation.comparisons:
        blocks.append(_table(list(_comparison_rows(evaluation)), names=1))
        blocks += [_table(rows, names=1) for rows in _cost_tables(evaluation)]
        blocks += [[line] for line in _ranking_lines(evaluation)]
        notes = [
            [*verdict_notes(evaluation, each), ids_note(each), *divergence_notes(each)]
            for each in evaluation.comparisons
        ]
        for run, own in zip(evaluation.runs, [[], *notes], strict=True):
            blocks.append([f"{run.label}:", *(f"- {line}" for line in (*own, *request_notes(run)))])
        if any(comparison.divergences for comparison in evaluation.comparisons):
            blocks.append([KL_NOTE])
    else:
        blocks += [_table(list(_score_rows(baseline)), names=2), list(request_notes(baseline))]
    if has_separate(evaluation):
        blocks.append([SEPARATE])
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def _score_rows(run: ModelRun) -> Iterator[list[str]]:
    yield ["task", "metric", "shots", "documents", "score", "stderr", "95% interval"]
    for measure in run.measures:
        yield [
            f"- {measure.name}" if measure.is_subtask else measure.name,
            _metric(run, measure),
            _count(run.shots(measure)),
            _count(run.documents(measure)),
            number(run.score(measure)),
            number(run.stderr(measure)),
            span(run.interval(measure)),
        ]


def _comparison_rows(evaluation: Evaluation) -> Iterator[list[str]]:
    baseline = evaluation.runs[0]
    shown = {at: measure for at, measure in enumerate(baseline.measures) if not measure.is_subtask}
    yield ["", *(f"{measure.name} {_metric(baseline, measure)}" for measure in shown.values())]
    for name, count in (("documents", baseline.documents), ("shots", baseline.shots)):
        if any(cells := [_count(count(measure)) for measure in shown.values()]):
            yield [name, *cells]
    yield [f"{baseline.label} (baseline)", *(number(baseline.score(measure)) for measure in shown.values())]
    for comparison in evaluation.comparisons:
        changes = [comparison.changes[at] for at in shown]
        yield [comparison.label, *(number(change.score) for change in changes)]
        rows = {
            "difference": [number(change.difference, "+") for change in changes],
            "95% interval": [span(change.interval, "+") for change in changes],
            "verdict": [change.verdict for change in changes],
            "answers flipped": list(map(flipped, changes)),
            "mean log-prob gap": list(map(gap, changes)),
            "outputs changed": [_count(change.changed_outputs) for change in changes],
        }
        for name, cells in rows.items():
            if any(cells):
                yield [f"- {name}", *cells]


def _cost_tables(evaluation: Evaluation) -> Iterator[list[list[str]]]:
    """Each run's size and speed, beside its divergence. There is a table for each data set."""
    runs = evaluation.runs
    labels = [f"{runs[0].label} (baseline)", *(run.label for run in runs[1:])]
    costs = [
        [label, size(run.size_bytes), speed(run.tokens_per_second)] for label, run in zip(labels, runs, strict=True)
    ]
    by_run = [{}, *({each.task: each for each in comparison.divergences} for comparison in evaluation.comparisons)]
    tasks = dict.fromkeys(task for divergences in by_run for task in divergences)
    for task in tasks:
        names = [task, "size", "tokens/s", "KL mean", "95% interval", "median", "99th pct.", "top-1 agreement"]
        yield [names, *(row + _divergence_cells(each.get(task)) for row, each in zip(costs, by_run, strict=True))]
    if not tasks and any(run.size_bytes for run in runs):
        yield [["", "size", "tokens/s"], *costs]


def _ranking_lines(evaluation: Evaluation) -> Iterator[str]:
    for task, table in rankings(evaluation).items():
        yield f"Closest to the baseline on {task}: {', then '.join(evaluation.runs[at].label for at in table)}."


def _divergence_cells(divergence: Divergence | None) -> list[str]:
    if divergence is None or not divergence.tokens:
        return [""] * 5
    return [
        small(divergence.kl_divergence),
        " to ".join(map(small, divergence.kl_divergence_interval or ())),
        small(divergence.kl_divergence_median),
        small(divergence.kl_divergence_p99),
        percent(divergence.top1_agreement),
    ]


def _count(value: int | None) -> str:
    return "" if value is None else f"{value:,}"


def _metric(run: ModelRun, measure: TaskMetric) -> str:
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


def heading(evaluation: Evaluation) -> str:
    baseline, *models = (str(run.results["config"]["model"]) for run in evaluation.runs)
    others = [model for model in dict.fromkeys(models) if model != baseline]
    if not others:
        return baseline
    return f"{others[0] if len(others) == 1 else f'{len(others)} models'} against {baseline}"


def conditions(run: ModelRun) -> list[str]:
    config = run.results["config"]
    limit = config["limit"]
    share = limit and (f"{limit * 100:g}%" if limit < 1 else limit)
    said = {
        f"limited to {share} of each task's documents": limit,
        f"as chats dated {config['template_date']}": config["apply_chat_template"],
        "with a system instruction": config["system_instruction"],
    }
    return [text for text, applies in said.items() if applies]


def has_separate(evaluation: Evaluation) -> bool:
    return any(run.results["config"]["pair_encoding"] != "joint" for run in evaluation.runs)


def request_notes(run: ModelRun) -> Iterator[str]:
    requests = run.results["requests"]
    total = sum(counts["total"] for counts in requests.values())

    def counted(name: str) -> tuple[int, str]:
        found = {task: counts[name] for task, counts in requests.items() if counts.get(name)}
        named = [f"{task} {count:,}" for task, count in found.items()]
        where = f"in {len(named)} tasks" if len(named) > _MOST_TASKS_NAMED else ", ".join(named)
        return sum(found.values()), f" ({where})" if found else ""

    cut, where = counted("cut")
    window = run.results["config"]["max_model_len"]
    yield f"{cut:,} of {total:,} requests were cut to fit the window of {window} tokens{where}."
    if generated := counted("generated")[0]:
        count, where = counted("hit_max_tokens")
        yield f"{count:,} of {generated:,} generated answers reached the most tokens allowed, and were cut{where}."
    for cause, reason in _CAUSES.items():
        count, where = counted(cause)
        if count:
            yield f"{count:,} differ from lm-eval's on purpose, as {reason}{where}."
    if any(counts.get(Deviation.AUTO_TOKENIZER, 0) is None for counts in requests.values()):
        yield "Those that AutoTokenizer would split otherwise are not counted: that needs transformers to load it."
    if run.results.get("from_folder"):
        yield "It was read from an earlier run's folder, and did not run again."
    elif reused := counted("reused")[0]:
        yield f"{reused:,} answers were kept from an earlier run."


def verdict_notes(evaluation: Evaluation, comparison: Comparison) -> Iterator[str]:
    for change, other in islice(misleading_verdicts(evaluation, comparison), 1):
        yield (
            f"Its {change.metric} on {change.task} is within noise, but that does not put it ahead of {other}, which "
            "is marked worse: its own interval allows a larger change for the worse."
        )


def ids_note(comparison: Comparison) -> str:
    vocabulary = "" if comparison.same_vocabulary or comparison.divergences else " The vocabularies differ."
    if not (first := comparison.first_difference):
        return f"The ids were identical to the baseline's in all {comparison.requests:,} requests.{vocabulary}"
    only_the_cut = bool(first.token and first.baseline and first.token.id == first.baseline.id)
    return (
        f"The ids differ from the baseline's in {comparison.requests_with_other_ids:,} of {comparison.requests:,} "
        f"requests.{vocabulary} The first is in {first.task}, document {first.doc_id}, at token {first.position}, "
        f"after {_quoted(first.after)}: {_token(first.token, only_the_cut)} where the baseline has "
        f"{_token(first.baseline, only_the_cut)}."
    )


def divergence_notes(comparison: Comparison) -> Iterator[str]:
    if not (comparison.same_vocabulary or comparison.divergences) and any(
        x.metric == "loss" for x in comparison.changes
    ):
        yield "On another vocabulary there is no KL divergence, and a loss for each token is not on the same scale."
    for each in comparison.divergences:
        if each.unpaired_documents:
            yield (
                f"{each.unpaired_documents:,} of {each.documents + each.unpaired_documents:,} rows of {each.task} are "
                "left out of the KL divergence, as their learned ids are not the baseline's."
            )


def size(size_bytes: int | None) -> str:
    if size_bytes is None:
        return ""
    unit, scale = ("GB", 1e9) if size_bytes >= 999.5e6 else ("MB", 1e6)
    return f"{size_bytes / scale:.{3 if size_bytes < 999.5e9 else 4}g} {unit}"


def speed(tokens_per_second: float | None) -> str:
    return "" if tokens_per_second is None else f"{tokens_per_second:,.{1 if tokens_per_second < 100 else 0}f}"


def small(value: float) -> str:
    """Three significant digits, and no exponent."""
    return np.format_float_positional(value, 3, unique=False, fractional=False, trim="-")


def percent(share: float) -> str:
    """It reads 100% only if it is."""
    return f"{min(share, 0.9999) if share < 1 else share:.2%}"


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{sign}.4f}" if abs(value) < 1e5 else f"{value:{sign}.4g}"


def span(interval: Interval | None, sign: str = "") -> str:
    return " to ".join(number(end, sign) for end in interval) if interval else ""


def flipped(change: Change) -> str:
    return "" if change.lost is None else f"{change.lost} lost, {change.gained} gained"


def gap(change: Change) -> str:
    return "" if change.logprob_gap is None else f"{change.logprob_gap:.3g}"


def _token(token: RequestToken | None, with_part: bool) -> str:
    if token is None:
        return "nothing more"
    part = (" scored" if token.is_scored else " as context") if with_part else ""
    return f"{token.id} {_quoted(token.text)}{part}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
