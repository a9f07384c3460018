"""Training examples: ids, and the labels that say which of them are learned."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TypedDict

IGNORED = -100
"""The label of an id that is not learned, which torch's loss passes over."""


class TrainingExample(TypedDict):
    input_ids: list[int]
    labels: list[int]
    """Each learned id again, at its own position. The trainer shifts them."""


def joined_examples(turns: Iterable[tuple[list[int], list[int]]]) -> list[TrainingExample]:
    """Examples from each turn's prompt and reply. A turn joins the one before if its prompt starts with those ids."""
    examples: list[TrainingExample] = []
    for prompt, reply in turns:
        if not examples or prompt[: len(examples[-1]["input_ids"])] != examples[-1]["input_ids"]:
            examples.append({"input_ids": [], "labels": []})
        last = examples[-1]
        last["labels"] += [IGNORED] * (len(prompt) - len(last["labels"])) + reply
        last["input_ids"] = prompt + reply
    return examples


def learned_spans(labels: Sequence[int]) -> list[tuple[int, int]]:
    """Where each run of learned ids starts and ends."""
    spans, end = [], 0
    for is_learned, run in groupby(labels, IGNORED.__ne__):
        start, end = end, end + len(list(run))
        if is_learned:
            spans.append((start, end))
    return spans
