"""What an evaluation found, in sentences for someone who did not run it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tokenseam.evaluation.comparison import Change, Comparison
from tokenseam.evaluation.divergence import Divergence
from tokenseam.evaluation.ratios import MEAN
from tokenseam.evaluation.report.ranking import rankings
from tokenseam.evaluation.report.replies import task_replies
from tokenseam.evaluation.report.score_rows import MeasureRows, counted
from tokenseam.evaluation.report.text_report import divergence_notes, percent, small, verdict_notes
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.scores import ModelRun

_MOST_NAMED = 4
_MANY_SCORES = 5
_REAL = ("worse", "better", "different")


class RunSummary(NamedTuple):
    run: int
    """Its position among the runs."""
    verdict: str
    """That of a `Change`, or "mixed" if some scores are worse and others better. A ranking has others."""
    headline: str
    details: list[str]


def summaries(evaluation: Evaluation, measures: Sequence[MeasureRows]) -> Iterator[RunSummary]:
    """One for each comparison. Where KL divergence ranks the models, they come in that order and lead with it."""
    task, ranked = next(iter(rankings(evaluation).items()), ("", {}))
    for at in dict.fromkeys([*ranked, *range(1, len(evaluation.runs))]):
        comparison = evaluation.comparisons[at - 1]
        scores = [(each, change) for each in _summed_up(measures) if (change := each.rows[at].change)]
        verdict, headline = _overall([change.verdict for _, change in scores])
        details = [*_changes(scores), *verdict_notes(evaluation, comparison), *_divergences(comparison)]
        details += [*divergence_notes(comparison), *_cost(evaluation.runs[0], evaluation.runs[at])]
        if comparison.requests_with_other_ids:
            details.append(
                f"It was given other tokens than the baseline in {comparison.requests_with_other_ids:,} of "
                f"{counted(comparison.requests, 'request')}, so a difference may not come from its weights alone."
            )
        if at in ranked:
            yield RunSummary(at, *_place(at, task, ranked), [headline, *details])
        else:
            yield RunSummary(at, verdict, headline, details)


def _summed_up(measures: Sequence[MeasureRows]) -> list[MeasureRows]:
    """A group speaks for its members, and a data set's perplexity for its loss, which is the same finding."""
    return [
        each
        for each in measures
        if not each.measure.is_subtask and not (each.measure.metric == "loss" and MEAN in each.measure.tasks.values())
    ]


def _place(at: int, task: str, ranked: Mapping[int, Divergence]) -> tuple[str, str]:
    own, least = ranked[at].kl_divergence, min(each.kl_divergence for each in ranked.values())
    if own == least:
        return "closest", f"Of these {len(ranked)} models, none is closer to the baseline on {task}."
    how_far = f"{own / least:,.1f} times as far from the baseline as" if least else "further from the baseline than"
    return "further", f"On {task} it is {how_far} the closest model, by KL divergence."


def cautions(evaluation: Evaluation) -> Iterator[str]:
    """What makes the scores say less than they seem to."""
    # A folder from the first release does not say how its replies ended.
    replies = list(filter(None, map(task_replies, evaluation.runs)))
    if cut := _for_each_model([sum(each.cut for each in run) for run in replies]):
        total = max(sum(each.total for each in run) for run in replies)
        yield f"{cut} of {total:,} replies hit the token limit, and were graded unfinished."
    requests = [run.results["requests"].values() for run in evaluation.runs]
    if cut := _for_each_model([sum(counts.get("cut") or 0 for counts in run) for run in requests]):
        total = max(sum(counts["total"] for counts in run) for run in requests)
        yield f"{cut} of {total:,} requests were too long for the window, and were scored without their whole context."


def _for_each_model(counts: Sequence[int]) -> str:
    """Empty if all are 0."""
    least, most = min(counts, default=0), max(counts, default=0)
    span = f"{most:,}" if least == most else f"{least:,} to {most:,}"
    return (f"For each model, {span}" if len(counts) > 1 else span) if most else ""


def _overall(verdicts: Sequence[str]) -> tuple[str, str]:
    if real := [verdict for verdict in _REAL if verdict in verdicts]:
        counts = " and ".join(f"{verdict} on {verdicts.count(verdict)}" for verdict in real)
        headline = f"{counts.capitalize()} of {counted(len(verdicts), 'score')}, by more than chance explains."
        return "mixed" if {"worse", "better"} <= {*real} else real[0], headline
    if "within noise" in verdicts:
        return "within noise", "No score differs from the baseline's by more than chance explains."
    if "unknown" in verdicts or not verdicts:
        return "unknown", "These documents cannot show whether it differs from the baseline."
    return "identical", "Every document got the same score as under the baseline."


def _changes(scores: Sequence[tuple[MeasureRows, Change]]) -> Iterator[str]:
    real = [(each, change) for verdict in _REAL for each, change in scores if change.verdict == verdict]
    for each, change in real[:_MOST_NAMED]:
        amount = "" if each.is_share or change.baseline <= 0 else f" {abs(change.difference) / change.baseline:.1%},"
        yield (
            f"{change.verdict.capitalize()}: {each.name} {'rose' if change.difference > 0 else 'fell'}{amount} from "
            f"{each.figure(change.baseline)} to {each.figure(change.score)} ({counted(change.documents, 'document')})."
        )
    if len(real) > _MOST_NAMED:
        yield f"{len(real) - _MOST_NAMED} more of them are under Scores."
    if real and len(scores) >= _MANY_SCORES:
        yield "Each score is judged alone, so about 1 in 20 that did not change is marked as changed."
    # "Within noise" on a few documents says little, so the reader is told how large a change could have been missed.
    noisy = [(each, change) for each, change in scores if change.verdict == "within noise"]
    if noisy and not real:
        each, change = max(noisy, key=lambda score: (score[0].is_share, max(map(abs, score[1].interval or ()))))
        yield (
            f"For {each.name} it has {each.figure(change.score)}, and the baseline {each.figure(change.baseline)}. "
            f"With {counted(change.documents, 'document')}, the true difference may be anywhere from "
            f"{each.span(change.interval, of_difference=True)}{' points' if each.is_share else ''}."
        )
    if unknown := [each.name for each, change in scores if change.verdict == "unknown"]:
        more = f" and {len(unknown) - _MOST_NAMED} more" if len(unknown) > _MOST_NAMED else ""
        yield f"No verdict on {', '.join(unknown[:_MOST_NAMED])}{more}: too few documents, or no finite score."


def _divergences(comparison: Comparison) -> Iterator[str]:
    for each in (each for each in comparison.divergences if each.tokens):
        yield (
            f"On {each.task} it picks the baseline's next token {percent(each.top1_agreement)} of the time, over "
            f"{counted(each.tokens, 'token')}. The mean KL divergence is {small(each.kl_divergence)}, "
            "where 0 is no change."
        )


def _cost(baseline: ModelRun, run: ModelRun) -> Iterator[str]:
    parts = []
    if baseline.size_bytes and run.size_bytes and run.size_bytes != baseline.size_bytes:
        parts.append(f"its weights are {run.size_bytes / baseline.size_bytes:.0%} of the baseline's size")
    # An earlier run may have been timed on another machine.
    if baseline.tokens_per_second and run.tokens_per_second and not baseline.results.get("from_folder"):
        parts.append(f"in a brief test it ran {run.tokens_per_second / baseline.tokens_per_second:.1f} times as fast")
    if text := ", and ".join(parts):
        yield f"{text[0].upper()}{text[1:]}."
