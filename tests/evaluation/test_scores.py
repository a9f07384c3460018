import math
import random
import statistics
from collections import Counter

import pytest
from scipy import stats

from tokenseam.evaluation.comparison import compare
from tokenseam.evaluation.ratios import EXPONENTIAL, MEAN, SHARE
from tokenseam.evaluation.scores import ModelRun, Paired, TaskMetric, difference_interval, wilson_interval


def table(both, lost, gained, neither):
    before = [1] * (both + lost) + [0] * (gained + neither)
    return Paired(before, [1] * both + [0] * lost + [1] * gained + [0] * neither, None)


@pytest.mark.parametrize(("right", "count"), [(0, 5), (12, 12), (31, 100)])
def test_a_scores_interval_is_wilsons(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval([1] * right + [0] * (count - right)) == pytest.approx(tuple(expected), abs=1e-6)


def test_the_paired_interval_covers_the_truth_about_95_times_in_100():
    draw = random.Random(0)
    covered = 0
    for _ in range(1000):
        outcomes = draw.choices(range(4), [0.5, 0.07, 0.03, 0.4], k=150)
        low, high = difference_interval([table(*map(outcomes.count, range(4)))], True, 0)
        covered += low <= 0.03 - 0.07 <= high
    assert 930 <= covered <= 975


def test_no_flips_in_a_few_documents_prove_little():
    few, many = (difference_interval([table(count, 0, 0, count)], True, 0) for count in (5, 5000))
    assert few[0] < -0.1 < -0.001 < many[0] < 0 < many[1] < 0.001 < 0.1 < few[1]


def test_a_group_pools_its_documents_or_weighs_its_tasks_alike():
    large, small = table(500, 30, 10, 460), table(5, 3, 1, 1)
    assert difference_interval([large, small], True, 0) == difference_interval([table(505, 33, 11, 461)], True, 0)
    halves = [(high - low) / 2 for low, high in (difference_interval([task], True, 0) for task in (large, small))]
    half = math.hypot(*halves) / 2
    assert difference_interval([large, small], False, -0.11) == pytest.approx((-0.11 - half, -0.11 + half))


def test_other_metrics_are_resampled_in_pairs():
    draw = random.Random(0)
    before = [draw.gauss(-3, 2) for _ in range(200)]
    after = [value + draw.gauss(-0.1, 0.05) for value in before]
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert difference_interval([Paired(before, after, None)], True, 0) == pytest.approx(tuple(expected), abs=0.001)

    def perplexity(values):
        return math.exp(-statistics.fmean(values))

    low, high = difference_interval([Paired(before, after, perplexity)], True, 0)
    assert 0 < low < perplexity(after) - perplexity(before) < high
    assert difference_interval([Paired(before[:1], after[:1], perplexity)], True, 0) is None


def test_with_one_token_a_document_a_ratios_intervals_are_the_usual_ones():
    draw = random.Random(0)
    for count in (2, 3, 4, 30):
        before = [draw.gauss(50, 1) for _ in range(count)]
        after = [value + draw.gauss(0.1, 0.05) for value in before]
        old, new = ([(value, 1) for value in values] for values in (before, after))
        for ours, test in (
            (MEAN.interval(old), stats.ttest_1samp(before, 0)),
            (MEAN.difference_interval(old, new), stats.ttest_rel(after, before)),
        ):
            low, high = test.confidence_interval()
            assert ours == pytest.approx((low, high), abs=0.001 * (high - low))
    shares = table(20, 6, 2, 12)
    old, new = ([(value, 1) for value in values] for values in shares[:2])
    assert SHARE.interval(old) == pytest.approx(wilson_interval(shares.before), abs=0.003)
    assert SHARE.difference_interval(old, new) == pytest.approx(difference_interval([shares], True, 0), abs=0.003)
    assert SHARE.interval([(7, 7)] * 5) == wilson_interval([1] * 5)
    assert MEAN.interval([(3, 100), (0, 0)]) is None


def test_a_ratios_interval_covers_the_truth_though_a_documents_tokens_go_together():
    draw, covered = random.Random(0), Counter()
    for _ in range(1000):
        documents = [(draw.betavariate(8, 2), draw.randint(5, 200)) for _ in range(40)]
        parts = [(share * tokens, tokens) for share, tokens in documents]
        for ratio, truth in ((MEAN, 0.8), (SHARE, 0.8), (EXPONENTIAL, math.exp(0.8))):
            low, high = ratio.interval(parts)
            covered[ratio] += low <= truth <= high
    assert all(920 <= count <= 975 for count in covered.values()), covered


@pytest.mark.parametrize(
    ("task", "direction", "verdict"),
    [
        (table(50, 0, 0, 50), True, "identical"),
        (table(50, 3, 3, 50), True, "within noise"),
        (table(50, 5, 2, 50), True, "within noise"),
        (table(50, 20, 2, 50), True, "worse"),
        (table(50, 20, 2, 50), False, "better"),
        (table(50, 2, 20, 50), True, "better"),
        (table(50, 2, 20, 50), None, "different"),
        (Paired([1.5, 2.5], [0.5, 1.5], None), True, "unknown"),
    ],
)
def test_a_difference_gets_a_verdict(task, direction, verdict):
    def run(values):
        samples = [{"doc_id": at, "filter": "none", "metrics": ["m"], "m": value} for at, value in enumerate(values)]
        results = {"results": {"t": {"m,none": statistics.fmean(values)}}, "higher_is_better": {"t": {"m": direction}}}
        results["config"] = {"vocabulary_sha256": ""}
        return ModelRun(results, {"t": samples}, [TaskMetric("t", "m", "none", {"t": None})], "", {}, None)

    (change,) = compare(run(task.before), run(task.after)).changes
    assert (change.verdict, change.documents) == (verdict, len(task.before))
