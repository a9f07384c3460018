"""What encoding context and continuation apart costs a model whose tokenizer puts a space before every text.

Llama's does, and lm-eval once encoded them apart. This gives SmolLM2's tokenizer the same habit, keeps its weights,
and compares joint with separate encoding. Options that it does not know go to `tokenseam eval`.
"""

import argparse
import json
import tempfile
from pathlib import Path

from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.cli import main as tokenseam


def with_leading_space(model, folder):
    """A folder of links to the model's files, and its tokenizer.json with a normalizer that prepends a space."""
    checkpoint = find_checkpoint(model)
    folder.mkdir(parents=True, exist_ok=True)
    for file in ("config.json", "generation_config.json", "tokenizer_config.json", "model.safetensors"):
        (folder / file).unlink(missing_ok=True)
        (folder / file).symlink_to(checkpoint.path(file).resolve())
    tokenizer = checkpoint.config("tokenizer.json") | {"normalizer": {"type": "Prepend", "prepend": " "}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", default="arc_easy,arc_challenge,mmlu")
    parser.add_argument("--limit", help="documents of each task, and so of each of MMLU's 57 subjects; or a share")
    args, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = with_leading_space(args.model, Path(scratch) / "with-leading-space")
        others += ["--limit", args.limit] if args.limit else []
        encodings = ["--pair-encoding", "joint", "--pair-encoding", "separate"]
        tokenseam(["eval", str(folder), "--tasks", args.tasks, "--dtype", "float32", *encodings, *others])


if __name__ == "__main__":
    main()
