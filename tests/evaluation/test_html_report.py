import math
from collections import defaultdict

from tokenseam.evaluation.comparison import compare
from tokenseam.evaluation.report.html_report import MAX_FLIPS, as_html
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.scores import ModelRun, TaskMetric

MARKUP = "<script>alert('x')</script>"
DOCUMENTS = MAX_FLIPS + 1


def model_run(is_right):
    """A group with one generating task, in which every name and text is markup."""
    task = f"task{MARKUP}"
    sample = {"filter": "none", "metrics": ["acc"], "acc": is_right, "target": MARKUP, "resps": [[MARKUP]]}
    samples = [sample | {"doc_id": number, "arguments": [(MARKUP, {})]} for number in range(DOCUMENTS)]
    config = dict.fromkeys(("revision", "chat_template_sha256", "limit", "apply_chat_template", "system_instruction"))
    config |= dict.fromkeys(("model", "backend", "dtype", "vocabulary_sha256", "template_date"), MARKUP)
    results = {
        "results": {"group": {"acc,none": math.nan}, task: {"acc,none": is_right}},
        "higher_is_better": {task: {"acc": True}},
        "requests": {task: {"total": DOCUMENTS, "cut": 1}},
        "config": config | {"pair_encoding": "joint", "max_model_len": 8},
    }
    measures = [TaskMetric(name, "acc", "none", {task: None}, is_subtask=name == task) for name in ("group", task)]
    return ModelRun(results, {task: samples}, measures, MARKUP, defaultdict(list), None)


def test_the_page_escapes_every_value_and_bounds_its_flips():
    runs = [model_run(1.0), model_run(0.0)]
    page = as_html(Evaluation(runs, [compare(*runs)]))
    assert page.startswith("<!doctype html>")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "&lt;td" not in page
    assert page.count('<section class="flip">') == MAX_FLIPS
    assert f"The first {MAX_FLIPS} of {DOCUMENTS}" in page
    assert page.count('<table class="scores">') == 2
    # A score that is no number gets no dot: two runs' scores and one difference remain.
    assert page.count("<circle") == 3
