"""Orders several models for a reader who must pick one, which their verdicts cannot do."""

from collections.abc import Iterator, Sequence

from tokenseam.evaluation.comparison import Change, Comparison
from tokenseam.evaluation.divergence import Divergence
from tokenseam.evaluation.run import Evaluation


def divergence_tables(evaluation: Evaluation) -> dict[str, dict[int, Divergence]]:
    """For each data set, the divergence of each run that has one, by the run's position."""
    tables: dict[str, dict[int, Divergence]] = {}
    for at, comparison in enumerate(evaluation.comparisons, 1):
        for each in comparison.divergences:
            if each.tokens:
                tables.setdefault(each.task, {})[at] = each
    return tables


def rankings(evaluation: Evaluation) -> dict[str, dict[int, Divergence]]:
    """The tables with several runs, closest first. A run that left rows out is not ranked: its tokens are others."""
    found = {}
    for task, table in divergence_tables(evaluation).items():
        order = sorted((each.kl_divergence, at) for at, each in table.items() if not each.unpaired_documents)
        if len(order) > 1 and not _are_fine_tunes(evaluation, [at for _, at in order]):
            found[task] = {at: table[at] for _, at in order}
    return found


def _are_fine_tunes(evaluation: Evaluation, runs: Sequence[int]) -> bool:
    """Models of one precision that improve on the baseline were meant to differ from it, so closer is not better."""
    dtypes = {evaluation.runs[at].results["config"]["dtype"] for at in runs}
    return len(dtypes) == 1 and any(
        x.verdict == "better" for at in runs for x in evaluation.comparisons[at - 1].changes
    )


def misleading_verdicts(evaluation: Evaluation, comparison: Comparison) -> Iterator[tuple[Change, str]]:
    """Each score that is within noise, and yet may be below that of a run marked worse, with that run's label."""
    for at, change in enumerate(comparison.changes):
        if change.verdict != "within noise" or not change.interval:
            continue
        for other in evaluation.comparisons:
            theirs = other.changes[at]
            if theirs.verdict == "worse" and change.interval[0] < theirs.difference < change.interval[1]:
                yield change, other.label
                break
