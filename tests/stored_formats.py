"""Commands whose output a release stores, and their inputs. As a script, it records the output in the folder named.

The model lies in a Hub cache of its own, since an answer's key holds a commit there, and paths and times on disk.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from byte_model import write_byte_model, write_quiz

MODEL = "example/bytes"
COMMIT = "1" * 40
RUN = ["--dtype", "float32", "--json"]
REPLY = [*RUN, "--temperature", "0", "--max-tokens", "2", "--logprobs", "1"]
QUESTIONS = ["--questions", "questions.csv", "--limit", "1"]
TASKS = ["--tasks", "quiz.yaml,riddle.yaml", "--data", "."]
STDIN = b"Hi\n"
COMMANDS = {
    "eval": ["eval", MODEL, *QUESTIONS, *TASKS, *RUN, "--output", "output"],
    "comparison": ["eval", MODEL, *QUESTIONS, *RUN, "--pair-encoding", "joint", "--pair-encoding", "separate"],
    "generate": ["generate", MODEL, "Hi", *REPLY, "--prompt-logprobs", "1"],
    "chat": ["chat", MODEL, *REPLY],
    "tokens": ["tokens", MODEL, "Hel", "--continuation", "lo", "--json"],
    "check": ["check", MODEL, "--chat-template", "faulty.jinja", "--skip", "roundtrip", "--json"],
}


def write_inputs(folder):
    """Gives the Hub cache. The commands run in the folder, so that they name no path outside it."""
    repository = folder / "hub" / f"models--{MODEL.replace('/', '--')}"
    write_byte_model(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    (folder / "questions.csv").write_text("question,A,B,answer\nWhat floats?,iron,cork,B\nWhat sinks?,iron,cork,A\n")
    (folder / "faulty.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    generated = {"output_type": "generate_until", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3}}
    graded = {"doc_to_choice": None, "doc_to_target": "question", "metric_list": [{"metric": "exact_match"}]}
    write_quiz(folder, task="riddle", **generated, **graded).rename(folder / "riddle.yaml")
    write_quiz(folder)
    return folder / "hub"


def record(destination):
    destination.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        environment = os.environ | {"HF_HUB_CACHE": str(write_inputs(folder)), "HF_HUB_OFFLINE": "1"}
        for name, arguments in COMMANDS.items():
            command = [sys.executable, "-m", "tokenseam", *arguments]
            printed = subprocess.run(command, cwd=folder, env=environment, input=STDIN, stdout=subprocess.PIPE).stdout
            json.loads(printed)  # `check` exits with 1 for a finding, so the status does not tell a failure.
            (destination / f"{name}.json").write_bytes(printed)
        shutil.copytree(folder / "output", destination / "output", ignore=shutil.ignore_patterns("*.html"))
        for file in destination.rglob("*.json*"):
            file.write_text(file.read_text().replace(str(folder.resolve()), "."))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
