import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from datetime import date
from pathlib import Path

import pytest
from byte_model import BOS, QUESTIONS, TEMPLATE, write_byte_model, write_quiz
from cli.conftest import samples_in

from tokenseam import LLM
from tokenseam.evaluation.scores import wilson_interval

EXAMPLE = Path(__file__).parents[2] / "examples" / "questions.csv"
WITHOUT = """
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {} else find(name, *rest)
"""
KILLED_AFTER_FIVE_ANSWERS = """
import itertools, os, signal
from tokenseam.evaluation.execution.answer_store import AnswerStore

keep, kept = AnswerStore.keep, itertools.count(1)
AnswerStore.keep = lambda *arguments: keep(*arguments) or next(kept) < 5 or os.kill(os.getpid(), signal.SIGKILL)
"""
GENERATING = {
    "output_type": "generate_until",
    "doc_to_choice": None,
    "doc_to_target": "{{choices[answer]}}",
    "generation_kwargs": {"until": [], "max_gen_toks": 4},
    "metric_list": [{"metric": "exact_match"}],
}


@pytest.fixture(autouse=True)
def _no_auto_tokenizer(monkeypatch):
    monkeypatch.setattr("tokenseam.evaluation.execution.request_runner.auto_encoder", lambda codec: None)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two with one vocabulary. On the example, the second is right more often by each metric."""
    return [write_byte_model(tmp_path_factory.mktemp("model"), seed=seed) for seed in (0, 1)]


def in_a_process(prelude, *arguments):
    script = prelude + "from tokenseam.cli import main; main()"
    return subprocess.run([sys.executable, "-c", script, "eval", *arguments], capture_output=True, text=True)


def logprobs(samples):
    return [logprob for sample in samples for logprob, _ in sample["filtered_resps"]]


def test_json_is_all_of_standard_output_and_needs_no_torch(byte_model, tmp_path):
    arguments = [byte_model, "--tasks", write_quiz(tmp_path), "--data", tmp_path, "--dtype", "float32", "--json"]
    process = in_a_process(WITHOUT.format(("torch", "transformers")), *arguments)
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)

    questions = [(f"Question: {row['question']}\nAnswer:", [f" {c}" for c in row["choices"]]) for row in QUESTIONS]
    scored = LLM(byte_model, dtype="float32").score_choices(questions)
    picks = [max(range(3), key=lambda n: scores[n].logprob) for scores in scored]
    right = sum(pick == row["answer"] for pick, row in zip(picks, QUESTIONS, strict=True))
    assert results["results"]["quiz"]["acc,none"] == right / 3
    assert (results["requests"]["quiz"]["total"], results["requests"]["quiz"]["cut"]) == (9, 0)
    assert "9/9" in process.stderr


def test_the_table_counts_cut_requests(command, byte_model, tmp_path):
    options = ["--tasks", write_quiz(tmp_path), "--data", tmp_path, "--max-model-len", 48]
    status, out, _ = command("eval", byte_model, *options)
    assert status == 0
    assert "| quiz " in out
    assert "6 of 9 requests were cut to fit the window of 48 tokens (quiz 6)" in out
    assert "6 differ from lm-eval's on purpose, as BOS" in out


def test_lm_evals_spellings_are_taken(results, models, tmp_path):
    task = write_quiz(tmp_path, unsafe_code=True, **GENERATING)
    flags = ["--num_fewshot", 1, "--apply_chat_template", "--fewshot_as_multiturn", "--system_instruction", "Hush."]
    flags += ["--gen_kwargs", "max_gen_toks=2", "--include_path", tmp_path, "--log_samples", "--trust_remote_code"]
    flags += ["--confirm_run_unsafe_code", "--output_path", tmp_path / "out", "--limit", 0.5]
    printed = results(models[0], "--tasks", task, "--data", tmp_path, *flags)
    first, _ = printed["samples"]["quiz"]
    prompt = first["arguments"][0][0]
    assert (prompt.startswith("<s><|system|>Hush.<|end|><|user|>"), prompt.count("<|user|>")) == (True, 2)
    (ids,) = first["token_ids"]
    assert (ids["context"].count(BOS), len(ids["continuation"])) == (1, 2)
    assert samples_in(tmp_path / "out")[0]["token_ids"] == [ids]


def test_a_killed_run_goes_on_where_it_was_and_needs_no_lm_eval(results, models, tmp_path):
    arguments = [models[1], "--against", models[0], "--questions", EXAMPLE, "--dtype", "float32", "--output"]
    bare = WITHOUT.format(("lm_eval", "datasets", "torch", "transformers", "ray", "scipy"))
    assert in_a_process(bare + KILLED_AFTER_FIVE_ANSWERS, *arguments, tmp_path / "out").returncode == -signal.SIGKILL
    assert not (tmp_path / "out" / "results.json").exists()
    process = in_a_process(bare, *arguments, tmp_path / "out")
    assert process.returncode == 0, process.stderr

    resumed = json.loads((tmp_path / "out" / "results.json").read_text())
    whole = results(*arguments, tmp_path / "whole")
    assert [run["results"] for run in resumed["runs"]] == [run["results"] for run in whole["runs"]]
    assert logprobs(samples_in(tmp_path / "out")) == pytest.approx(logprobs(samples_in(tmp_path / "whole")), abs=0.002)
    # The first five in the order of their ids, of which one has two choices.
    assert [run["requests"]["questions"]["reused"] for run in resumed["runs"]] == [0, 18]
    assert "Answers that flipped" in (tmp_path / "out" / "report.html").read_text()


def test_no_answer_is_reused_for_other_weights_or_settings(results, models, tmp_path):
    model = shutil.copytree(models[0], tmp_path / "model")

    def reused(*options):
        printed = results(model, "--questions", EXAMPLE, "--limit", 1, "--output", model / "out", *options)
        return printed["requests"]["questions"]["reused"]

    assert [reused(), reused(), reused("--threads", 1), reused("--limit", 2)] == [0, 4, 4, 4]
    assert [reused("--apply-chat-template"), reused("--max-model-len", 99), reused("--dtype", "int8")] == [0, 0, 0]
    shutil.copyfile(models[1] / "model.safetensors", model / "model.safetensors")
    shutil.copystat(models[0] / "model.safetensors", model / "model.safetensors")
    assert reused() == 0


def test_generations_are_kept_under_their_options(results, models, tmp_path):
    def run(*options):
        task = ["--tasks", write_quiz(tmp_path, **GENERATING), "--data", tmp_path, "--gen-kwargs", "temperature=1"]
        printed = results(models[0], *task, "--output", tmp_path / "out", *options)
        return printed["requests"]["quiz"]["reused"], [sample["resps"] for sample in samples_in(tmp_path / "out")]

    (none, texts), again, (other, other_texts) = run(), run(), run("--seed", 1)
    assert (none, again, other) == (0, (3, texts), 0)
    assert other_texts != texts


def test_a_run_that_goes_on_another_day_keeps_its_date(results, tmp_path):
    model = write_byte_model(tmp_path / "model", "{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    arguments = [model, "--questions", EXAMPLE, "--limit", 1, "--apply-chat-template", "--output", tmp_path / "out"]
    started = date.today().isoformat()
    assert started <= results(*arguments)["config"]["template_date"] <= date.today().isoformat()
    database = sqlite3.connect(tmp_path / "out" / "requests.sqlite", isolation_level=None)
    database.execute("UPDATE settings SET value = '2020-01-02'")
    database.close()
    assert results(*arguments)["config"]["template_date"] == "2020-01-02"
    assert samples_in(tmp_path / "out")[0]["arguments"][0][0].startswith("2020-01-02<s>")


def test_a_comparison_agrees_with_its_samples(results, models, tmp_path):
    printed = results(models[1], "--against", models[0], "--questions", EXAMPLE, "--output", tmp_path)
    assert printed == json.loads((tmp_path / "results.json").read_text())
    assert [run["config"]["model"] for run in printed["runs"]] == [model.name for model in models]
    before, after = ([each for each in samples_in(tmp_path) if each["run"] == run["label"]] for run in printed["runs"])
    moves = [new["acc"] - old["acc"] for old, new in zip(before, after, strict=True)]
    gaps = [abs(new - old) for old, new in zip(logprobs(before), logprobs(after), strict=True)]

    (comparison,) = printed["comparisons"]
    change = comparison["changes"][0]
    assert (change["metric"], change["lost"], change["gained"]) == ("acc", moves.count(-1), moves.count(1))
    assert [change["difference"], change["logprob_gap"]] == pytest.approx([sum(moves) / 12, sum(gaps) / 45])
    assert change["interval"][0] < change["difference"] < change["interval"][1]
    flipped = [flip["doc_id"] for flip in comparison["flips"] if "acc" in flip["lost"] + flip["gained"]]
    assert flipped == [number for number, move in enumerate(moves) if move] != []
    assert (comparison["requests_with_other_ids"], comparison["first_difference"]) == (0, None)


def test_two_backends_get_the_same_examples_and_agree_on_a_group(command, models, tmp_path):
    write_quiz(tmp_path).rename(tmp_path / "first.yaml")
    write_quiz(tmp_path, task="again")
    (tmp_path / "both.yaml").write_text(
        json.dumps({"group": "both", "task": ["quiz", "again"], "aggregate_metric_list": [{"metric": "acc"}]})
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenseam.evaluation.suites.task_loading.cached_index", lambda folder: {})
        status, out, err = command(
            *("eval", models[0], "--tasks", "both", "--include-path", tmp_path, "--data", tmp_path, "--num-fewshot", 2),
            *("--backend", "openvino", "--backend", "torch", "--dtype", "float32", "--fail-on-drop", 0),
        )
    assert status == 0, err
    table = out.split("\n\n")[1].splitlines()
    rows = dict([cell.strip() for cell in line.split("|")[1:-1]] for line in table if line.startswith("| "))
    assert [rows[name] for name in ("", "documents", "shots", "- verdict")] == ["both acc", "6", "2", "identical"]
    assert rows["openvino float32 (baseline)"] == rows["torch float32"]
    assert rows["- answers flipped"] == "0 lost, 0 gained"
    assert float(rows["- mean log-prob gap"]) < 0.002
    assert "identical to the baseline's in all 18 requests" in out


def test_the_first_token_that_differs_is_shown(command, models, tmp_path):
    model = shutil.copytree(models[0], tmp_path / "export")
    vocabulary = json.loads((model / "tokenizer.json").read_text())
    vocabulary["model"]["merges"] = []
    (model / "tokenizer.json").write_text(json.dumps(vocabulary))
    _, out, _ = command("eval", model, "--against", models[0], "--questions", EXAMPLE, "--limit", 3)
    assert (
        "differ from the baseline's in 8 of 12 requests. The first is in questions, document 0, at token 27, after "
        '"<s>Question: Which of these f": 108 "l" where the baseline has 256 "lo".'
    ) in out


def test_the_gate_fails_only_on_a_drop_beyond_its_allowance(command, models):
    def gate(model, baseline, most):
        options = ["--questions", EXAMPLE, "--dtype", "float32", "--fail-on-drop", most]
        status, _, err = command("eval", model, "--against", baseline, *options)
        return status, err.count("failed: questions")

    # acc falls by 2 of 12, and acc_norm by 6.
    assert [gate(*models, most) for most in (0.1, 0.2, 0.5)] == [(1, 2), (1, 1), (0, 0)]
    assert gate(*reversed(models), 0) == (0, 0)


def test_the_gate_knows_that_a_lower_perplexity_is_better(command, models, tmp_path):
    single = {"output_type": "loglikelihood", "doc_to_choice": None, "doc_to_target": " {{choices[answer]}}"}
    task = ["--tasks", write_quiz(tmp_path, metric_list=[{"metric": "perplexity"}], **single), "--data", tmp_path]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *arguments, **options: 0.0)
        for model, baseline in (models, models[::-1]):
            status, out, _ = command("eval", model, "--against", baseline, *task, "--fail-on-drop", 0.01, "--json")
            assert status == (json.loads(out)["comparisons"][0]["changes"][0]["difference"] > 0)


def test_published_files_hold_intervals_and_finish_reasons_and_no_path(command, models, tmp_path):
    task = ["--tasks", write_quiz(tmp_path, **GENERATING), "--data", tmp_path, "--metadata", f"words={tmp_path}/words"]
    asked = [*task, "--questions", EXAMPLE, "--output", tmp_path / "out"]
    _, out, _ = command("eval", models[1], "--against", models[0], *asked)
    assert "3 of 3 generated answers reached the most tokens allowed, and were cut (quiz 3)" in out
    assert samples_in(tmp_path / "out")[-1]["finish_reasons"] == ["length"]
    for path in (tmp_path / "out").iterdir():
        assert not any(str(folder).encode() in path.read_bytes() for folder in (tmp_path.parent, EXAMPLE.parents[1]))
    run = json.loads((tmp_path / "out" / "results.json").read_text())["runs"][0]
    assert run["configs"]["quiz"]["metadata"] == {"config_source": "quiz.yaml", "words": "words"}
    right = round(run["results"]["questions"]["acc,none"] * 12)
    assert run["intervals"]["questions"]["acc,none"] == list(wilson_interval([1] * right + [0] * (12 - right)))


def test_an_earlier_folder_compares_as_its_model_does(command, results, models, tmp_path):
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_choice": None, "doc_to_target": "question"}
    tasks = [
        write_quiz(tmp_path, task="text", metric_list=[{"metric": "byte_perplexity"}], **rolling).rename(
            tmp_path / "a.yaml"
        ),
        write_quiz(tmp_path, task="riddle", repeats=2, **GENERATING).rename(tmp_path / "b.yaml"),
    ]
    questions, folder = ["--questions", shutil.copy(EXAMPLE, tmp_path)], tmp_path / "out"
    asked = [*questions, "--tasks", ",".join(map(str, tasks)), "--data", tmp_path]
    (expected,) = results(models[1], "--against", models[0], *asked, "--output", folder)["comparisons"]
    assert results(models[1], "--against", folder, *asked, "--output", tmp_path / "later")["comparisons"] == [expected]
    (fewer,) = results(models[1], "--against", folder / "results.json", *questions)["comparisons"]
    assert (fewer["changes"], fewer["requests"]) == (expected["changes"][:2], 45)

    def refused(cause, *options):
        status, _, err = command("eval", models[1], "--against", folder, *questions, *options)
        return status == 2 and cause in err

    assert refused("with limit null, not 2", "--limit", 2)
    assert refused("--against-dtype cannot apply", "--against-dtype", "int8")
    assert refused("has no scores for more", "--questions", shutil.copy(EXAMPLE, tmp_path / "more.csv"))
    (tmp_path / "questions.csv").write_text(EXAMPLE.read_text().replace("bees", "wasps"))
    assert refused("of questions is another")
    (folder / "samples.jsonl").write_text((folder / "samples.jsonl").read_text().replace('"acc": 0.0', '"acc": null'))
    assert refused("is no number")
    (folder / "samples.jsonl").write_text((folder / "samples.jsonl").read_text().partition("\n")[2])
    assert refused("has 11 of the 12 documents")
    (folder / "results.json").write_text('{"results": {}}')
    assert refused("not written by tokenseam")
    (folder / "results.json").unlink()
    assert refused("did not finish")


def test_separate_encoding_is_marked_everywhere(command, models, tmp_path):
    _, out, _ = command("eval", models[0], "--questions", EXAMPLE, "--pair-encoding", "separate", "--output", tmp_path)
    for text in (out, (tmp_path / "report.html").read_text(), samples_in(tmp_path)[0]["run"]):
        assert "SEPARATE encoding" in text
    assert json.loads((tmp_path / "results.json").read_text())["config"]["pair_encoding"] == "separate"


def test_a_questions_text_stays_text_in_the_report(command, models, tmp_path):
    file = tmp_path / "<img src=x>.csv"
    file.write_text(EXAMPLE.read_text().replace("?", "?<script>alert(1)</script>").replace("salt", "<img src=y>"))
    command("eval", models[1], "--against", models[0], "--questions", file, "--output", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "&lt;img src=x&gt;" in page
    assert not any(markup in page for markup in ("<script", "<img", "://", "<link"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--fail-on-drop", 0.1], "nothing to compare"),
        (["--backend", "torch", "--backend", "auto", "--fail-on-drop", 1], "0.01 for one point"),
        (["--against-backend", "torch"], "name it with --against"),
        (["--against", "./absent"], "no model at"),
        (["--pair-encoding", "apart"], "joint or separate"),
        (["--limit", 1.5], "a share such as"),
        (["--limit", "nan"], "a share such as"),
        (["--num-fewshot", 1], "no examples"),
        (["--num-fewshot", 1, "--num_fewshot", 2], "two spellings"),
        (["--log-samples"], "nowhere to write"),
        (["--gen-kwargs", "a=1"], "apply to --tasks"),
        (["--template-date", "2025-01-31"], "add --apply-chat-template"),
        (["--template-date", "Monday", "--apply-chat-template"], "2025-01-31"),
        (["--answers-as", "roman"], "from-1"),
        (["--questions", EXAMPLE], "named questions"),
        (["--output", EXAMPLE], "cannot make the folder"),
        (["--workers", 0], "workers must be"),
    ],
)
def test_a_wrong_call_is_refused(command, models, options, cause):
    assert command("eval", models[0], "--questions", EXAMPLE, *options).refused(cause)


def test_without_an_extra_the_install_command_is_named(command, byte_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert command("eval", byte_model, "--tasks", "arc_easy").refused("[eval]")
    assert command("eval", byte_model, "--questions", EXAMPLE, "--workers", 2).refused("[ray]")


def test_a_wrong_model_is_refused_before_the_tasks_load(command, tmp_path):
    task = write_quiz(tmp_path, dataset_path="example/absent")
    assert command("eval", tmp_path / "absent", "--tasks", task, "--data", tmp_path).refused("no model at")


@pytest.mark.parametrize(
    ("file", "change", "options", "cause"),
    [
        ("config.json", {"hidden_size": "wide"}, [], "hidden_size"),
        ("config.json", {"max_position_embeddings": 50}, ["--max-model-len", 60], "max_model_len"),
        ("generation_config.json", {"temperature": -1}, [], "temperature"),
        ("tokenizer_config.json", {"chat_template": None}, ["--apply-chat-template"], "chat template"),
        ("tokenizer.json", None, [], "tokenizer.json"),
        ("model.safetensors", None, [], "has no weights"),
        ("config.json", {}, ["--against-backend", "troch"], "no backend 'troch'"),
        ("config.json", {}, ["--against-backend", "llamacpp"], "which llamacpp does not run"),
    ],
)
def test_a_broken_baseline_is_refused_before_any_work(command, models, tmp_path, file, change, options, cause):
    path = shutil.copytree(models[0], tmp_path / "baseline") / file
    if change is None:
        path.unlink()
    else:
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))
    # One line means that no progress was shown.
    assert command("eval", models[1], "--against", path.parent, "--questions", EXAMPLE, *options).refused(cause)


def test_an_output_folder_may_begin_with_a_tilde(results, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    results(models[0], "--questions", EXAMPLE, "--limit", 1, "--output=~/out")
    assert json.loads((tmp_path / "out" / "results.json").read_text())["format_version"] == 1
    assert samples_in(tmp_path / "out")[0]["format_version"] == 1
    assert not (tmp_path / "~").exists()
