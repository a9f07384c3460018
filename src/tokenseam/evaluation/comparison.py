"""Compares a run with the baseline, document by document: the scores, the answers and the ids."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from tokenseam.evaluation.divergence import Divergence
from tokenseam.evaluation.execution.records import DocumentKey, RequestRecord
from tokenseam.evaluation.publishing import plain
from tokenseam.evaluation.scores import Interval, ModelRun, Paired, TaskMetric, difference_interval, is_binary
from tokenseam.text.table import TokenTable

# With fewer documents an interval is too rough to call a difference real.
MIN_DOCUMENTS = 10
VERDICTS = {
    "better": "Its whole 95% interval lies on the better side of 0, so it is likely real, though it may be small.",
    "worse": "Its whole 95% interval lies on the worse side of 0, so it is likely real, though it may be small.",
    "different": "The difference is likely real, but the task does not say which way is better.",
    "within noise": "The 95% interval holds 0, so these documents do not tell the two apart. They may still differ.",
    "identical": "Every document has the same value under both.",
    "unknown": "There are too few documents to tell, or a score is not a finite number.",
}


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
    verdict: str
    """A key of `VERDICTS`."""
    documents: int
    shots: int | None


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
    divergences: list[Divergence] = field(default_factory=list)


@dataclass
class _Tally:
    """One task's requests under both runs."""

    counts: Counter[str] = field(default_factory=Counter)
    logprob_gaps: float = 0.0

    def add(self, before: RequestRecord, after: RequestRecord) -> None:
        if before.logprob is None or after.logprob is None:
            self.counts.update(generated=1, changed=before.text != after.text)
        else:
            self.counts["scored"] += 1
            self.logprob_gaps += 0 if before.logprob == after.logprob else abs(after.logprob - before.logprob)


def compare(baseline: ModelRun, run: ModelRun) -> Comparison:
    same_vocabulary = len({each.results["config"]["vocabulary_sha256"] for each in (baseline, run)}) == 1
    tables = baseline.table or (run.table if same_vocabulary else None), run.table
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    requests, differing, first = 0, 0, None
    for source, records in baseline.records.items():
        for number, (before, after) in enumerate(zip(records, run.records[source], strict=True)):
            tallies[source.task].add(before, after)
            requests += 1
            if _tokens_differ(before, after):
                differing += 1
                first = first or _first_difference(source, number, (before, after), tables)
    changes = [_change(baseline, run, each, [tallies[task] for task in each.tasks]) for each in baseline.measures]
    flips = _flips(baseline, run)
    return Comparison(run.label, same_vocabulary, requests, differing, first, changes, flips, run.divergences)


def _paired(baseline: ModelRun, run: ModelRun, measure: TaskMetric, task: str) -> tuple[list[int], Paired]:
    before, after = baseline.values(measure, task), run.values(measure, task)
    documents = [document for document in before if document in after]
    sides = [[values[document] for document in documents] for values in (before, after)]
    return documents, Paired(sides[0], sides[1], measure.tasks[task])


def _moves(baseline: ModelRun, measure: TaskMetric, task: Paired) -> list[int] | None:
    """For each document -1 if it was lost, 1 if it was gained, else 0."""
    if task.aggregate or not is_binary(task.before + task.after):
        return None
    sign = -1 if baseline.higher_is_better(measure) is False else 1
    return [sign * (int(after) - int(before)) for before, after in zip(task.before, task.after, strict=True)]


def _change(baseline: ModelRun, run: ModelRun, measure: TaskMetric, tallies: Sequence[_Tally]) -> Change:
    tasks = [_paired(baseline, run, measure, task)[1] for task in measure.tasks]
    by_task = [_moves(baseline, measure, task) for task in tasks]
    moves = None if None in by_task else [move for task in by_task for move in task or ()]
    before, after = baseline.score(measure), run.score(measure)
    difference = after - before
    interval = difference_interval(tasks, measure.weight_by_size, difference) if math.isfinite(difference) else None
    counts = sum((tally.counts for tally in tallies), Counter[str]())
    return Change(
        measure.name,
        measure.metric,
        measure.filter,
        before,
        after,
        difference,
        interval,
        None if moves is None else moves.count(-1),
        None if moves is None else moves.count(1),
        sum(tally.logprob_gaps for tally in tallies) / counts["scored"] if counts["scored"] else None,
        counts["changed"] if counts["generated"] else None,
        _verdict(tasks, difference, interval, baseline.higher_is_better(measure)),
        sum(len(task.before) for task in tasks),
        run.shots(measure),
    )


def _verdict(tasks: Sequence[Paired], difference: float, interval: Interval | None, direction: bool | None) -> str:
    if difference == 0 and all(plain(task.before) == plain(task.after) for task in tasks):
        return "identical"
    if interval and interval[0] <= 0 <= interval[1]:
        return "within noise"
    if not interval or sum(len(task.before) for task in tasks) < MIN_DOCUMENTS:
        return "unknown"
    return "different" if direction is None else "better" if (interval[0] > 0) == direction else "worse"


def _flips(baseline: ModelRun, run: ModelRun) -> list[Flip]:
    flips: dict[tuple[str, int], Flip] = {}
    for measure in baseline.measures:
        if measure.name in measure.tasks:
            documents, task = _paired(baseline, run, measure, measure.name)
            for document, move in zip(documents, _moves(baseline, measure, task) or (), strict=False):
                if move:
                    flip = flips.setdefault((measure.name, document), Flip(measure.name, document, [], []))
                    (flip.gained if move > 0 else flip.lost).append(measure.title)
    return [flips[key] for key in sorted(flips)]


def _tokens(record: RequestRecord) -> list[tuple[int, bool]]:
    """The ids that a request gave the model, without any that it generated, and whether each was scored."""
    return [
        (token, is_scored)
        for context, continuation in record.parts
        for ids, is_scored in ((context, False), (() if record.logprob is None else continuation, True))
        for token in ids
    ]


def _tokens_differ(before: RequestRecord, after: RequestRecord) -> bool:
    return before.parts != after.parts and _tokens(before) != _tokens(after)


def _first_difference(
    source: DocumentKey, number: int, records: Sequence[RequestRecord], tables: Sequence[TokenTable | None]
) -> FirstDifference:
    before, after = map(_tokens, records)
    position, pair = next(each for each in enumerate(zip_longest(before, after)) if each[1][0] != each[1][1])
    old, new = (
        token and RequestToken(token[0], table.text_of(token[0]) if table else "", token[1])
        for token, table in zip(pair, tables, strict=True)
    )
    text = "".join(tables[1].text_of(token) for token, _ in after[:position])[-40:] if tables[1] else ""
    return FirstDifference(*source, number, position, text, old, new)
