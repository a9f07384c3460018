import json
import subprocess
import sys

from byte_model import QUESTIONS, write_quiz

from tokenseam import LLM

WITHOUT_TORCH = """
from importlib.machinery import PathFinder

find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in ("torch", "transformers") else find(name, *rest)
import tokenseam.__main__
"""


def test_json_is_all_of_standard_output_and_needs_no_torch(byte_model, tmp_path):
    arguments = ["eval", byte_model, "--tasks", write_quiz(tmp_path), "--data", tmp_path, "--json"]
    process = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout)

    questions = [(f"Question: {row['question']}\nAnswer:", [f" {c}" for c in row["choices"]]) for row in QUESTIONS]
    picks = [max(range(3), key=lambda n: scores[n].logprob) for scores in LLM(byte_model).score_choices(questions)]
    right = sum(pick == row["answer"] for pick, row in zip(picks, QUESTIONS, strict=True))
    assert results["results"]["quiz"]["acc,none"] == right / 3
    assert results["requests"] == {"quiz": {"total": 9, "cut": 0}}
    assert "9/9" in process.stderr


def test_the_table_counts_cut_requests(command, byte_model, tmp_path):
    options = ["--tasks", write_quiz(tmp_path), "--data", tmp_path, "--max-model-len", 48]
    status, out, _ = command("eval", byte_model, *options)
    assert status == 0
    assert "|quiz " in out
    assert "6 of 9 requests were cut to fit the window of 48 tokens (quiz 6)" in out


def test_without_the_extra_the_install_command_is_named(command, byte_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert command("eval", byte_model, "--tasks", "arc_easy").refused("[eval]")


def test_a_wrong_model_is_refused_before_the_tasks_load(command, tmp_path):
    task = write_quiz(tmp_path, dataset_path="example/absent")
    assert command("eval", tmp_path / "absent", "--tasks", task, "--data", tmp_path).refused("no model at")
