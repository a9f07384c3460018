"""The page on results that real runs seldom give. test_report_page.py reads that of a real comparison."""

import math
import random
from collections import defaultdict
from dataclasses import replace

import pytest

from tokenseam.evaluation.comparison import compare
from tokenseam.evaluation.divergence import Divergence, Passage, PassageToken
from tokenseam.evaluation.ratios import EXPONENTIAL, MEAN
from tokenseam.evaluation.report.axes import linear_axis, logarithmic_axis
from tokenseam.evaluation.report.flip_cards import flip_cards
from tokenseam.evaluation.report.html_report import MAX_FLIPS, as_html
from tokenseam.evaluation.report.plots import score_plots
from tokenseam.evaluation.report.score_rows import measure_rows
from tokenseam.evaluation.report.summary import summaries
from tokenseam.evaluation.report.text_report import as_text
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.scores import ModelRun, TaskMetric

MARKUP = "<script>alert('x')</script>"
TASK = f"task{MARKUP}"
GENERATED = {"target": MARKUP, "arguments": [(MARKUP, {})], "resps": [[MARKUP]], "filtered_resps": [MARKUP * 2]}


def model_run(values, sample=GENERATED, metric="acc", chat=False, **more):
    """A group with one task, in which every name and text is markup, and whose own score is no number."""
    sample = sample | {"filter": "none", "metrics": [metric]}
    samples = [sample | {"doc_id": number, metric: value} for number, value in enumerate(values)]
    config = dict.fromkeys(("revision", "chat_template_sha256", "limit", "system_instruction"))
    config |= dict.fromkeys(("model", "backend", "dtype", "vocabulary_sha256", "template_date"), MARKUP)
    results = {
        "results": {"group": {f"{metric},none": math.nan}, TASK: {f"{metric},none": sum(values) / len(values)}},
        "configs": {TASK: {}},
        "higher_is_better": {TASK: {metric: True}},
        "requests": {TASK: {"total": len(values), "cut": 1, "generated": len(values), "hit_max_tokens": 1}},
        "config": config | {"pair_encoding": "joint", "max_model_len": 8, "apply_chat_template": chat},
        "date": 0,
    }
    measures = [TaskMetric(name, metric, "none", {TASK: None}, is_subtask=name == TASK) for name in ("group", TASK)]
    return ModelRun(results | more, {TASK: samples}, measures, MARKUP, defaultdict(list), None)


def compared(*runs):
    return Evaluation(list(runs), [compare(runs[0], run) for run in runs[1:]])


def scored(*logprobs, choices=(" a", " bbb"), target=0, greedy=None):
    responses = [[(logprob, at == greedy)] for at, logprob in enumerate(logprobs)]
    return {"target": target, "arguments": [("Q", choice) for choice in choices], "resps": responses}


def lost(before, after, **options):
    runs = model_run([1], before, **options), model_run([0], after, **options)
    return flip_cards(*runs, compare(*runs).flips)[0].decisions[0]


@pytest.mark.parametrize("divergence", [0.5, 0, math.inf, math.nan])
def test_the_page_escapes_every_value_and_draws_only_numbers(divergence):
    token = PassageToken(MARKUP, divergence, -math.inf, 0, MARKUP, MARKUP)
    passages = [Passage(0, 1, divergence, MARKUP, [token])]
    divergences = [Divergence(TASK, 1, 1, 1, divergence, (0, 1), 0, 0, 0.5, None, passages)]
    run = replace(model_run([0] * (MAX_FLIPS + 1), size_bytes=5), divergences=divergences)
    page = as_html(compared(model_run([1] * (MAX_FLIPS + 1), size_bytes=9), run, model_run([1] * (MAX_FLIPS + 1))))
    assert page.startswith("<!doctype html>")
    assert ("<script" in page, "&lt;script&gt;" in page, "&lt;td" in page) == (False, True, False)
    assert ('nan%"' in page, 'inf%"' in page) == (False, False)
    assert page.count('class="card flip"') == MAX_FLIPS
    assert page.count('class="card plot"') == math.isfinite(divergence)
    assert page.count('class="card passage"') == 1


def test_one_model_alone_has_its_scores_and_cut_replies():
    run = model_run([1, 1, 1, 0], GENERATED | {"finish_reasons": ["length"]})
    page = as_html(compared(replace(run, measures=[replace(run.measures[1], is_subtask=False)])))
    assert "Likely 30.1% to 95.4%, from 4 documents" in page
    assert ("1 of 4 replies hit the token limit" in page, "<script" in page) == (True, False)
    assert (page.count("cut at the token limit</span>"), "the baseline" in page) == (3, False)


@pytest.mark.parametrize(
    ("after", "verdict", "said"),
    [
        ([0] * 40, "worse", "fell from 50.0% to 0.0% (40 documents)"),
        ([1] * 40, "better", "rose from 50.0% to 100.0%"),
        ([1] * 21 + [0] * 19, "within noise", "anywhere from -4.2 to +8.9 points"),
        ([1] * 20 + [0] * 20, "identical", "the same score"),
    ],
)
def test_the_summary(after, verdict, said):
    runs = model_run([1] * 20 + [0] * 20), model_run(after)
    evaluation = compared(*(replace(run, measures=[replace(run.measures[1], is_subtask=False)]) for run in runs))
    (summary,) = summaries(evaluation, measure_rows(evaluation))
    assert (summary.verdict, said in " ".join([summary.headline, *summary.details])) == (verdict, True)


def with_losses(label, changes, divergence=None, unpaired=0):
    """A run on 12 rows of a data set, with each row's loss moved by its change."""
    parts = [(10 + 10 * change, 10) for change in changes]
    samples = [
        {"doc_id": at, "filter": "none", "metrics": ["loss", "perplexity"], "loss": each, "perplexity": each}
        for at, each in enumerate(parts)
    ]
    ratios = {"loss": MEAN, "perplexity": EXPONENTIAL}
    results = model_run([1]).results | {
        "results": {TASK: {f"{metric},none": ratio(parts) for metric, ratio in ratios.items()}},
        "higher_is_better": {TASK: dict.fromkeys(ratios, False)},
    }
    measures = [TaskMetric(TASK, metric, "none", {TASK: ratio}) for metric, ratio in ratios.items()]
    found = [Divergence(TASK, 12 - unpaired, unpaired, 120 - 10 * unpaired, divergence, None, 0, 0, 1, None, [])]
    return ModelRun(results, {TASK: samples}, measures, label, {}, None, divergences=found if divergence else [])


@pytest.mark.parametrize("has_divergences", [True, False])
def test_a_small_steady_loss_does_not_read_as_worse_than_a_large_uneven_one(has_divergences):
    evaluation = compared(
        with_losses("source", [0] * 12),
        with_losses("q4", [0.3, -0.2] * 6, has_divergences and 0.027),
        with_losses("q8", [0.01, 0.02] * 6, has_divergences and 0.003),
    )
    assert [each.changes[0].verdict for each in evaluation.comparisons] == ["within noise", "worse"]
    found = {each.run: each for each in summaries(evaluation, measure_rows(evaluation))}
    assert any("does not put it ahead of q8" in each for each in found[1].details)
    assert "Worse on 1 of 1 score," in str(found[2]), "loss and perplexity are one finding"
    text = as_text(evaluation)
    assert (text.count("does not put it ahead of q8"), "q8, then q4" in text) == (1, has_divergences)
    if has_divergences:
        assert [(each.run, each.verdict) for each in found.values()] == [(2, "closest"), (1, "further")]
        assert "9.0 times as far" in found[1].headline


def test_fine_tunes_are_judged_by_their_scores_and_not_by_their_closeness():
    tunes = [with_losses(f"tune {gain}", [-gain, -1.1 * gain] * 6, gain) for gain in (0.5, 0.1)]
    evaluation = compared(with_losses("source", [0] * 12), *tunes)
    assert [each.verdict for each in summaries(evaluation, measure_rows(evaluation))] == ["better", "better"]


@pytest.mark.parametrize(("unpaired", "divergence"), [(11, 0.001), (12, math.nan)])
def test_a_divergence_on_other_rows_is_not_ranked(unpaired, divergence):
    runs = [with_losses("whole", [0.1] * 12, 0.1), with_losses("part", [0.1] * 12, divergence, unpaired)]
    evaluation = compared(with_losses("source", [0] * 12), *runs)
    said = str(list(summaries(evaluation, measure_rows(evaluation))))
    assert ("closest" in said, "nan" in said, f"{unpaired} of 12 rows" in said) == (False, False, True)


@pytest.mark.parametrize(("chat", "working"), [(False, "-2.00 ÷ 1"), (True, "-2.00 ÷ 2")])
def test_the_space_before_a_choice_counts_only_where_it_is_the_choices_own(chat, working):
    decision = lost(scored(-2, -9), scored(-2, -3), metric="acc_norm", chat=chat)
    assert [[cell.is_picked for cell in row.cells] for row in decision.rows] == [[True, False], [False, True]]
    assert decision.rows[0].cells[0].working == working


def test_a_near_tie_gets_the_digits_that_decide_it():
    decision = lost(scored(-1.00001, -1.00002), scored(-2, -1))
    assert [row.cells[0].figure for row in decision.rows] == ["-1.00001", "-1.00002"]


@pytest.mark.parametrize("after", [scored(-1, -3), scored(-3, -1, target=1)])
def test_no_pick_is_marked_where_a_tasks_own_code_graded_otherwise(after):
    decision = lost(scored(-1, -2, target=after["target"]), after)
    assert "own code" in decision.rule
    assert not any(cell.is_picked for row in decision.rows for cell in row.cells)


def test_a_single_continuation_is_decided_by_whether_it_is_greedy():
    decision = lost(scored(-1, choices=[" end"], target=" end", greedy=0), scored(-1, choices=[" end"], target=" end"))
    assert [cell.working for cell in decision.rows[0].cells] == ["the likeliest", "not the likeliest"]


def test_metrics_that_grade_the_same_replies_show_them_once():
    runs = [model_run([value], GENERATED | {"f1": value}) for value in (1, 0)]
    for run in runs:
        run.samples[TASK][0]["metrics"].append("f1")
        run.measures.append(replace(run.measures[1], metric="f1"))
    (card,) = flip_cards(*runs, compare(*runs).flips)
    assert [decision.metrics for decision in card.decisions] == [["acc", "f1"]]


def test_without_a_data_set_the_first_score_is_the_damage():
    runs = model_run([1, 1], size_bytes=2e9), model_run([1, 0], size_bytes=5e8), model_run([0, 0])
    evaluation = compared(*(replace(run, measures=run.measures[1:]) for run in runs))
    (plot,) = score_plots(evaluation, measure_rows(evaluation)[0])
    assert [(point.run, point.x, point.damage.value) for point in plot.points] == [(0, 2, 0), (1, 0.5, -50)]
    assert (plot.x_title, "The top left is best" in as_html(evaluation)) == ("size in GB", True)


def test_an_axis_holds_its_values():
    draw = random.Random(0)
    for _ in range(500):
        values = [draw.choice([0, 1, draw.random()]) * 10.0 ** draw.randint(-9, 9) for _ in range(draw.randint(1, 3))]
        signed = [value * draw.choice([-1, 1]) for value in values]
        for axis, held in [(linear_axis([*signed, math.inf]), signed), (logarithmic_axis(values), values)]:
            assert all(0 <= axis.percent(value) <= 100 for value in held)
            assert (axis.percent(axis.ticks[0]), axis.percent(axis.ticks[-1])) == (0, 100)
