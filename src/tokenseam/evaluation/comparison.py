"""Compares a run with the baseline, document by document: the scores, the answers and the ids."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from tokenseam.evaluation.execution.request_runner import DocumentKey, RequestRecord
from tokenseam.evaluation.scores import Interval, ModelRun, Paired, TaskMetric, difference_interval, is_binary


@dataclass(frozen=True)
class Change:
    """How one measure differs between the baseline and a run."""

    task: str
    metric: str
    filter: str
    baseline: float
    score: float
    difference: float
    interval: Interval | None
    lost: int | None
    """How many documents went from right to wrong. None for a metric that is not 0 or 1."""
    gained: int | None
    logprob_gap: float | None
    """The mean absolute difference between the two runs' log-probabilities of a request."""
    changed_outputs: int | None


@dataclass(frozen=True)
class Flip:
    """A document that one run gets right and the other wrong."""

    task: str
    doc_id: int
    lost: list[str]
    """The metrics by which it went from right to wrong."""
    gained: list[str]


@dataclass(frozen=True)
class RequestToken:
    id: int
    text: str
    is_scored: bool


@dataclass(frozen=True)
class FirstDifference:
    """The first token at which two runs' requests differ."""

    task: str
    doc_id: int | None
    request: int
    position: int
    after: str
    """The text just before the token that differs."""
    baseline: RequestToken | None
    """None if the baseline's ids end before this position."""
    token: RequestToken | None


@dataclass(frozen=True)
class Comparison:
    label: str
    same_vocabulary: bool
    requests: int
    requests_with_other_ids: int
    first_difference: FirstDifference | None
    changes: list[Change]
    """One for each of the baseline's measures, in their order."""
    flips: list[Flip]


class _Matched(NamedTuple):
    source: DocumentKey
    number: int
    before: RequestRecord
    after: RequestRecord


def compare(baseline: ModelRun, run: ModelRun) -> Comparison:
    by_task: dict[str, list[_Matched]] = {}
    for source, records in baseline.records.items():
        for number, (before, after) in enumerate(zip(records, run.records[source], strict=True)):
            by_task.setdefault(source.task, []).append(_Matched(source, number, before, after))
    matched = [each for task in by_task.values() for each in task]
    differing = [each for each in matched if _given(each.before) != _given(each.after)]
    vocabularies = {each.results["config"]["vocabulary_sha256"] for each in (baseline, run)}
    return Comparison(
        run.label,
        len(vocabularies) == 1,
        len(matched),
        len(differing),
        _first_difference(baseline, run, differing[0]) if differing else None,
        [
            _change(baseline, run, measure, [each for task in measure.tasks for each in by_task.get(task, ())])
            for measure in baseline.measures
        ],
        _flips(baseline, run),
    )


def drops(baseline: ModelRun, comparison: Comparison, most: float) -> Iterator[tuple[TaskMetric, Change]]:
    """The measures that are worse by more than `most`. For a score above 1, `most` is a share of the score."""
    for measure, change in zip(baseline.measures, comparison.changes, strict=True):
        direction = baseline.higher_is_better(measure)
        drop = abs(change.difference) if direction is None else -change.difference if direction else change.difference
        # A drop of exactly the allowance passes despite rounding, and a NaN fails.
        if not measure.is_subtask and not drop <= most * max(1, abs(change.baseline)) + 1e-12:
            yield measure, change


def _paired(baseline: ModelRun, run: ModelRun, measure: TaskMetric, task: str) -> tuple[list[int], Paired]:
    before, after = baseline.values(measure, task), run.values(measure, task)
    documents = [document for document in before if document in after]
    sides = [[values[document] for document in documents] for values in (before, after)]
    return documents, Paired(sides[0], sides[1], measure.tasks[task])


def _verdicts(baseline: ModelRun, measure: TaskMetric, task: Paired) -> list[int] | None:
    """For each document -1 if it was lost, 1 if it was gained, else 0."""
    if task.aggregate or not is_binary(task.before + task.after):
        return None
    sign = -1 if baseline.higher_is_better(measure) is False else 1
    return [sign * (int(after) - int(before)) for before, after in zip(task.before, task.after, strict=True)]


def _change(baseline: ModelRun, run: ModelRun, measure: TaskMetric, matched: list[_Matched]) -> Change:
    tasks = [_paired(baseline, run, measure, task)[1] for task in measure.tasks]
    by_task = [_verdicts(baseline, measure, task) for task in tasks]
    verdicts = None if None in by_task else [verdict for task in by_task for verdict in task or ()]
    before, after = baseline.score(measure), run.score(measure)
    logprobs = [(each.before.logprob, each.after.logprob) for each in matched]
    gaps = [0 if old == new else abs(new - old) for old, new in logprobs if old is not None and new is not None]
    changed = [
        _output(baseline, each.before) != _output(run, each.after) for each in matched if each.before.logprob is None
    ]
    return Change(
        measure.name,
        measure.metric,
        measure.filter,
        before,
        after,
        after - before,
        difference_interval(tasks, measure.weight_by_size, after - before) if math.isfinite(after - before) else None,
        None if verdicts is None else verdicts.count(-1),
        None if verdicts is None else verdicts.count(1),
        statistics.fmean(gaps) if gaps else None,
        sum(changed) if changed else None,
    )


def _flips(baseline: ModelRun, run: ModelRun) -> list[Flip]:
    flips: dict[tuple[str, int], Flip] = {}
    for measure in baseline.measures:
        if measure.name in measure.tasks:
            documents, task = _paired(baseline, run, measure, measure.name)
            for document, verdict in zip(documents, _verdicts(baseline, measure, task) or (), strict=False):
                if verdict:
                    flip = flips.setdefault((measure.name, document), Flip(measure.name, document, [], []))
                    (flip.gained if verdict > 0 else flip.lost).append(measure.title)
    return [flips[key] for key in sorted(flips)]


def _given(record: RequestRecord) -> list[object]:
    """The ids that a request gave the model, without any that it generated."""
    return [part[0] if record.logprob is None else part for part in record.parts]


def _output(run: ModelRun, record: RequestRecord) -> bytes:
    return b"".join(map(run.table.bytes_of, record.parts[0][1]))


def _tokens(run: ModelRun, record: RequestRecord) -> list[RequestToken]:
    return [
        RequestToken(token, run.table.text_of(token), is_scored)
        for context, continuation in record.parts
        for ids, is_scored in ((context, False), (() if record.logprob is None else continuation, True))
        for token in ids
    ]


def _first_difference(baseline: ModelRun, run: ModelRun, matched: _Matched) -> FirstDifference:
    before, after = _tokens(baseline, matched.before), _tokens(run, matched.after)
    position, (old, new) = next(
        (position, pair) for position, pair in enumerate(zip_longest(before, after)) if pair[0] != pair[1]
    )
    text = "".join(token.text for token in before[:position])[-40:]
    return FirstDifference(*matched.source, matched.number, position, text, old, new)
