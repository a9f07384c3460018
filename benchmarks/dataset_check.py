"""A whole `tokenseam check --dataset`, against only tokenizing the same chats with transformers' apply_chat_template.

    python benchmarks/dataset_check.py [MODEL] [--chats N] [--rounds N] [--dataset FILE] [--batches-only]

Each run is a new process, timed from start to exit, so both import transformers. The peer streams the file too, and is
run in two ways: a chat at a time, as TRL calls it, and in batches, which use every core. The chats are made of the
manual's own lines, unless --dataset names a JSON Lines file with `messages`. With a length, the check counts tokens
word by word, and the manual has few words, so try real chats too. The check also runs on a tenth of the chats, to show
that its memory does not grow.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice, product
from pathlib import Path

from harness import alternate, report

CHECK = "from tokenseam.cli import main; main(['check', model, '--dataset', file, *{options}])"
PEER = """
import itertools, json, transformers
tokenizer, count = transformers.AutoTokenizer.from_pretrained(model), 0
chats = (json.loads(line)["messages"] for line in open(file))
while batch := list(itertools.islice(chats, {size})):
    count += len(tokenizer.apply_chat_template(batch if {size} > 1 else batch[0], return_dict=False))
print(count)
"""
CHECKS = {"check": CHECK.format(options=[]), "check --max-length 1024": CHECK.format(options=["--max-length", "1024"])}
PEERS = {"apply_chat_template": PEER.format(size=1), "apply_chat_template in batches": PEER.format(size=256)}


def made_up_chats():
    """One to four exchanges each, a third with a system message, and some with a newline after an answer."""
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    lines = [line for page in pages for line in page.read_text().splitlines() if len(line) > 60 and "<" not in line]
    chance = random.Random(0)

    def said(role, most):
        text = chance.choice([" ", "\n", "\n\n1. "]).join(chance.sample(lines, chance.randint(1, most))).strip()
        return {"role": role, "content": text + "\n" * (role == "assistant" and chance.random() < 0.05)}

    while True:
        messages = [said("system", 1)] * (chance.random() < 1 / 3)
        for _ in range(chance.randint(1, 4)):
            messages += [said("user", 2), said("assistant", 8)]
        yield json.dumps({"messages": messages}) + "\n"


def run(script, model, file, round_number):
    """The seconds that passed, the processor's seconds, and the peak memory in MB."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | ({"HF_HUB_OFFLINE": "1"} if round_number else {})
    command = [sys.executable, "-c", f"import sys; model, file = sys.argv[1:]\n{script}", model, str(file)]
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        if not process.stdout.read():
            raise SystemExit(f"a run on {model} failed")
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--dataset", type=Path)
    parser.add_argument("--batches-only", action="store_true", help="run the peer only in its quicker way")
    given = parser.parse_args()
    peers = dict(list(PEERS.items())[given.batches_only :])
    with tempfile.TemporaryDirectory() as folder:
        whole, tenth = Path(folder, "chats.jsonl"), Path(folder, "tenth.jsonl")
        for file, count in ((whole, given.chats), (tenth, given.chats // 10)):
            own = given.dataset and [line + "\n" for line in given.dataset.read_text().split("\n") if line]
            with file.open("w") as lines:
                lines.writelines(islice(cycle(own) if own else made_up_chats(), count))
        # This run also fills the caches.
        small = run(CHECKS["check --max-length 1024"], given.model, tenth, 0)
        contenders = {
            name: lambda number, script=script: run(script, given.model, whole, number)
            for name, script in (CHECKS | peers).items()
        }
        costs = alternate(contenders, given.rounds, warm_up=False)
    for check, (index, clock) in product(CHECKS, enumerate(("time", "processor time"))):
        compared = {name: [each[index] for each in costs[name]] for name in (check, *peers)}
        report(f"{given.chats:,} chats, {clock}", compared)
    peak = max(each[2] for check in CHECKS for each in costs[check])
    print(f"the check's peak memory: {peak:.0f} MB, and {small[2]:.0f} MB on a tenth of the chats")


if __name__ == "__main__":
    main()
