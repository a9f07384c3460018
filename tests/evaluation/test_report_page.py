"""The page of a real comparison of tiny models, on lm-eval's own samples. Most tests read it in Chromium."""

import json
import logging
import random
import re
from typing import NamedTuple

import pytest
from byte_model import write_byte_model

from tokenseam import LLM, SamplingParams
from tokenseam.cli import main
from tokenseam.evaluation.report import json_output
from tokenseam.evaluation.report.flip_cards import BLANK, flip_cards
from tokenseam.evaluation.report.html_report import MAX_FLIPS, as_html
from tokenseam.evaluation.run import Evaluation

WORDS = ["a", "owl", "tin", "naïve", "猫", "harbour", "lo", "quickly", "<b>", "of"]
CHOICE_METRICS = ["acc", "acc_norm", "acc_bytes", "acc_mutual_info"]
WIDTHS = [390, 1280]
# Whatever reaches past the screen or its own box, and cells that squeeze text of several words to a word a line.
MISFITS = """() => [...document.querySelectorAll("main *, header *")].filter(each => {
  const box = each.getBoundingClientRect();
  if (!box.width || !box.height) return false;
  const overflows = each.matches("th, td, pre, .card") && each.scrollWidth > each.clientWidth + 1;
  const squeezed = each.matches(".choices tbody th, .reply") && box.width < 280;
  return box.left < 0 || box.right > innerWidth || overflows || squeezed;
}).slice(0, 5).map(each => each.outerHTML.slice(0, 200))"""


class Report(NamedTuple):
    evaluation: Evaluation
    url: str


def write_task(folder, name, rows, metrics, **config):
    (folder / "example" / name).mkdir(parents=True)
    (folder / "example" / name / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    listed = [{"metric": each, "aggregation": "mean", "higher_is_better": True} for each in metrics]
    task = {"task": name, "dataset_path": f"example/{name}", "test_split": "test", "metric_list": listed}
    return task | {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_target": "answer"} | config


def write_tasks(folder, baseline):
    """The baseline's own answers are the key of `trivia` and `riddle`, so any other model is worse on them."""
    draw = random.Random(0)

    def phrase(most):
        return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))

    quiz = [{"question": phrase(9), "choices": [phrase(2) + str(at) for at in range(3)]} for _ in range(16)]
    quiz = [row | {"answer": draw.randrange(3)} for row in quiz]
    blanks = [{"answer": at % 2, "contexts": [f"Say {at} {word}" for word in ("owl", "tin can")]} for at in range(12)]
    trivia = [{"question": f"{at}?", "choices": draw.sample("abcdefghijklmnop", 8)} for at in range(280)]
    scores = baseline.score_choices((row["question"], [f" {each}" for each in row["choices"]]) for row in trivia)
    for row, each in zip(trivia, scores, strict=True):
        row["answer"] = max(range(8), key=lambda at, each=each: each[at].logprob)
    riddles = [f"Riddle {at}:" for at in range(12)]
    replies = baseline.generate(riddles, SamplingParams(temperature=0, max_tokens=12, stop=list("aeiou")))
    riddle = [{"question": q, "answer": each.outputs[0].text} for q, each in zip(riddles, replies, strict=True)]

    whole, letter = [{"function": "take_first"}], [{"function": "regex", "regex_pattern": "([A-Z])"}]
    members = [
        write_task(folder, "quiz", quiz, CHOICE_METRICS, doc_to_choice="choices"),
        write_task(folder, "blank", blanks, ["acc"], doc_to_choice="contexts")
        | {"doc_to_text": "{{answer}}", "doc_to_target": "is the end."},
    ]
    tasks = [
        {"group": "both", "task": members, "aggregate_metric_list": [{"metric": "acc"}]},
        write_task(folder, "trivia", trivia, ["acc"], doc_to_choice="choices"),
        write_task(folder, "riddle", riddle, ["exact_match"], output_type="generate_until")
        | {"generation_kwargs": {"until": list("aeiou"), "max_gen_toks": 12}}
        | {"filter_list": [{"name": "whole", "filter": whole}, {"name": "letter", "filter": letter + whole}]},
    ]
    files = [folder / f"{at}.yaml" for at in range(len(tasks))]
    for file, task in zip(files, tasks, strict=True):
        file.write_text(json.dumps(task))
    chats = [{"question": phrase(9), "answer": f"{phrase(5)}\n{phrase(5)}"} for _ in range(12)]
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chats))
    return ["--tasks", ",".join(map(str, files)), "--data", folder, "--dataset", folder / "chats.jsonl"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    baseline = write_byte_model(folder / "source")
    other = write_byte_model(folder / "a-fine-tune-with-a-long-name-that-has-no-space", seed=1, num_hidden_layers=1)
    arguments = [other, write_byte_model(folder / "copy"), "--against", baseline, "--output", folder / "out"]
    arguments += ["--dtype", "float32", *write_tasks(folder, LLM(baseline, dtype="float32"))]
    evaluations = []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="0"):
        for name in ("handlers", "propagate", "level"):  # `main` takes the logger over.
            patch.setattr(logging.getLogger("tokenseam"), name, getattr(logging.getLogger("tokenseam"), name))
        patch.setattr("tokenseam.evaluation.execution.auto_tokenizer.find_spec", lambda name: None)
        patch.setattr(json_output, "as_html", lambda each: evaluations.append(each) or as_html(each))
        main(["eval", *map(str, arguments)])
    return Report(evaluations[0], (folder / "out" / "report.html").as_uri())


def cards_of(report, task):
    flips = [flip for flip in report.evaluation.comparisons[0].flips if flip.task == task]
    return flip_cards(*report.evaluation.runs[:2], flips)


def test_a_card_marks_the_pick_that_lm_eval_graded_under_each_metric(report):
    runs, seen, beat_the_likeliest = report.evaluation.runs[:2], set(), False
    for task in ("both::quiz", "both::blank"):
        for card in cards_of(report, task):
            samples = [run.samples[task][card.flip.doc_id] for run in runs]
            for decision in card.decisions:
                (metric,) = decision.metrics
                seen.add((task, metric))
                assert [at for at, row in enumerate(decision.rows) if row.is_right] == [samples[0]["doc"]["answer"]]
                for side, sample in enumerate(samples):
                    (picked,) = [row for row in decision.rows if row.cells[side].is_picked]
                    assert picked.is_right == sample[metric]
                    others = [float(row.cells[side].figure) for row in decision.rows if row is not picked]
                    assert float(picked.cells[side].figure) > max(others)
                    logprobs = [responses[0][0] for responses in sample["resps"][: len(decision.rows)]]
                    beat_the_likeliest |= logprobs[decision.rows.index(picked)] < max(logprobs)
    assert seen == {("both::blank", "acc"), *(("both::quiz", metric) for metric in CHOICE_METRICS)}
    assert beat_the_likeliest, "some pick must not be the best raw log-probability"


def test_choices_in_the_context_fill_a_blank(report):
    card = cards_of(report, "both::blank")[0]
    assert card.prompt == f"Say {card.flip.doc_id} {BLANK} is the end."
    assert ([row.text for row in card.decisions[0].rows], card.decisions[0].expected) == (["owl", "tin can"], "")


def test_a_generated_answer_is_that_of_the_filter_that_flipped(report):
    decisions = [each for card in cards_of(report, "riddle") for each in card.decisions]
    whole = [each for each in decisions if "exact_match (whole)" in each.metrics]
    assert len(whole) >= 10
    assert all((each.replies[0].text, each.replies[0].answer) == (each.expected, None) for each in whole)


@pytest.fixture(scope="module", params=WIDTHS)
def page(request, browser, report):
    page = browser.new_page(viewport={"width": request.param, "height": 800})
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(report.url)
    yield page
    page.close()
    assert asked == [report.url]


def test_the_summary_gives_each_model_a_verdict_in_words(page):
    copy, other = page.locator(".finding").all_inner_texts()
    assert re.search(r"Worse: acc on trivia fell from 100\.0% to \d+\.\d% \(280 documents\)", other)
    assert ("the same score" in copy, "next token 100.00% of the time" in copy) == (True, True)
    assert "replies hit the token limit" in page.locator("#summary .caution").inner_text()
    assert page.locator(".finding .verdict").all_inner_texts() == ["closest", "further"]
    assert page.locator("#summary .card").first.bounding_box()["y"] < 500


def test_an_interval_that_excludes_0_is_drawn_apart_from_it(page):
    card = page.locator(".measure", has_text="acc on trivia")
    assert "280 documents, 0-shot" in card.locator("h3").inner_text()
    row = card.locator("tbody tr").nth(1)
    assert row.locator(".verdict").inner_text() == "worse"
    interval, zero = (row.locator(name).bounding_box() for name in (".interval", ".zero"))
    assert interval["x"] + interval["width"] < zero["x"]
    assert "whole 95% interval lies on the worse side" in page.locator("#scores .key").inner_text()


def test_a_groups_members_unfold(page):
    member = page.locator(".measure", has_text="acc on both::blank")
    assert "28 documents" in page.locator(".measure", has_text="acc on both").first.inner_text()
    assert not member.is_visible()
    page.get_by_text("scores of the groups' members").click()
    assert "12 documents" in member.inner_text()


def test_flips_are_bounded_and_losses_come_first(page, report):
    total = len(report.evaluation.comparisons[0].flips)
    assert total > MAX_FLIPS == page.locator(".flip").count()
    assert f"{total} documents. The first {MAX_FLIPS} are here" in page.locator("#flips").inner_text()
    assert page.locator(".flip:not(:has(.worse))").count() == 0


def test_replies_say_why_they_ended(page, report):
    reasons = [each["finish_reasons"][0] for each in report.evaluation.runs[0].samples["riddle"][:12]]
    assert set(reasons) == {"stop", "length"}
    row = page.locator(".endings tbody tr").first.locator(".figure").all_inner_texts()
    assert [int(cell.split()[0]) for cell in row] == [12, reasons.count("stop"), reasons.count("length")]
    first = page.locator(".flip", has_text="riddle, document 0").locator(".reply .verdict").first.text_content()
    assert first == {"stop": "stopped", "length": "cut at the token limit"}[reasons[0]]


def test_the_plot_places_the_smaller_and_worse_model_left_and_above(page):
    source, other, copy = (each.bounding_box() for each in page.locator(".plot").first.locator("circle").all())
    assert (other["x"] < source["x"], other["y"] < source["y"], copy["y"]) == (True, True, source["y"])


def test_a_passage_outlines_its_worst_token(page, report):
    passage = report.evaluation.comparisons[0].divergences[0].passages[0]
    card = page.locator(".passage").first
    shown = card.locator("pre span").all_text_contents()
    assert "".join(shown).replace("↵", "") == passage.before + "".join(token.text for token in passage.tokens)
    worst = card.locator(".worst").evaluate("span => [...span.parentNode.children].indexOf(span)")
    assert passage.tokens[worst - 1].kl_divergence == passage.kl_divergence
    assert card.locator("details tbody tr").count() == len(passage.tokens)


def test_nothing_is_cut_off_or_squeezed(page):
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate(MISFITS) == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = false)")
