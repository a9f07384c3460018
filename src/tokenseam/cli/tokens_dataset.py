"""`tokenseam tokens --dataset`: what a model would learn from a data set, and its rows tokenized for a trainer."""

import json
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from tokenseam.dataset.encoding import examples_of
from tokenseam.dataset.progress import with_progress
from tokenseam.dataset.rows import read_dataset
from tokenseam.errors import TokenseamError
from tokenseam.evaluation.saving import save
from tokenseam.text.codec import Codec
from tokenseam.text.examples import IGNORED, TrainingExample

_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass
class DatasetSummary:
    rows: int = 0
    learned_tokens: int = 0
    lengths: Counter[int] = field(default_factory=Counter)
    """How many examples have each length."""
    shown: list[tuple[int, TrainingExample]] = field(default_factory=list)
    """The examples of the first rows, each with its line."""

    def as_json(self) -> dict[str, Any]:
        ordered, examples = sorted(self.lengths), self.lengths.total()
        ranks = list(zip(ordered, accumulate(map(self.lengths.__getitem__, ordered)), strict=True))
        return {
            "rows": self.rows,
            "examples": examples,
            "tokens": sum(length * count for length, count in self.lengths.items()),
            "learned_tokens": self.learned_tokens,
            "lengths": {
                name: next(length for length, rank in ranks if 100 * rank >= percent * examples)
                for name, percent in _PERCENTILES.items()
            },
            "shown": [{"line": line, **example} for line, example in self.shown],
        }


def tokenize_dataset(codec: Codec, path: Path, output: Path | None, rows_shown: int) -> DatasetSummary:
    summary = DatasetSummary()

    def examples() -> Iterator[TrainingExample]:
        for row in with_progress(read_dataset(path), path, "Tokenizing"):
            summary.rows += 1
            for example in examples_of(codec, row):
                summary.lengths[len(example["labels"])] += 1
                summary.learned_tokens += len(example["labels"]) - example["labels"].count(IGNORED)
                if summary.rows <= rows_shown:
                    summary.shown.append((row.line, example))
                yield example

    if output is None:
        deque(examples(), 0)
    else:
        _check_output(path, output)
        save(output, map(_line, examples()))
    return summary


def _check_output(path: Path, output: Path) -> None:
    if output.suffix.lower() != ".jsonl" or output.is_dir():
        raise TokenseamError("--output writes a file of JSON Lines: give a name that ends with .jsonl")
    if output.exists() and path.exists() and output.samefile(path):
        raise TokenseamError("--output would replace the data set itself: give another name")


def _line(example: TrainingExample) -> str:
    # Axolotl takes a row as tokenized only if it has all three columns.
    return json.dumps({**example, "attention_mask": [1] * len(example["labels"])}, separators=(",", ":")) + "\n"


def summary_spans(codec: Codec, summary: DatasetSummary, output: Path | None) -> Iterator[tuple[str, str | None]]:
    """Each stretch of text with its colour. Learned text also stands between ⟦ and ⟧, for output without colour."""
    for line, example in summary.shown:
        ids, labels = example["input_ids"], example["labels"]
        yield f"\nline {line}: {len(ids):,} tokens, {len(labels) - labels.count(IGNORED):,} learned\n", "cyan"
        for is_learned, run in groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != IGNORED):
            text = b"".join(codec.table.bytes_of(token) for token, _ in run).decode(errors="backslashreplace")
            yield (f"⟦{text}⟧", "green") if is_learned else (text, None)
        yield "\n", None
    totals = summary.as_json()
    yield "\n" + ", ".join(f"{name}: {totals[name]:,}" for name in ("rows", "examples", "tokens")), None
    yield f", learned: {summary.learned_tokens:,} ({summary.learned_tokens / totals['tokens']:.0%})\n", None
    yield f"tokens in an example: {', '.join(f'{name} {each:,}' for name, each in totals['lengths'].items())}\n", None
    if output is not None:
        yield f"wrote {output}\n", None
