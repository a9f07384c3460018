import math
import random
import statistics

import pytest
from scipy import stats

from tokenseam.evaluation.scores import Paired, difference_interval, wilson_interval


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
