"""Reads a tokenized row as TRL does: masks become labels, and padding is left out."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

from tokenseam.dataset.chats import decoded
from tokenseam.errors import TokenseamError
from tokenseam.text.examples import IGNORED

TOKENIZED_COLUMNS = {
    "inputids": "input_ids",
    "labels": "labels",
    "completionmask": "completion_mask",
    "assistantmasks": "assistant_masks",
    "attentionmask": "attention_mask",
    "seqlengths": "seq_lengths",
}


def ids_and_labels(columns: Mapping[str, Any]) -> tuple[list[int], list[int], list[int] | None]:
    """The ids, their labels and, for a packed row, the length of each example."""
    lists = {name: _numbers(columns[key], name) for key, name in TOKENIZED_COLUMNS.items() if key in columns}
    ids, lengths = lists["input_ids"], lists.pop("seq_lengths", None)
    for name, numbers in lists.items():
        if len(numbers) != len(ids):
            raise TokenseamError(f"it has {len(ids):,} input_ids, but {len(numbers):,} in {name}: tokenize it again")
    labels = lists.get("labels", ids)
    for mask in () if "labels" in lists else filter(None, map(lists.get, ("completion_mask", "assistant_masks"))):
        labels = [label if is_learned else IGNORED for label, is_learned in zip(labels, mask, strict=True)]
    if not all(seen := lists.get("attention_mask", ())):
        ids, labels = list(compress(ids, seen)), list(compress(labels, seen))
    if not ids or min(ids) < 0:
        raise TokenseamError("its input_ids are empty, or one is negative: tokenize it again")
    if lengths is not None and (sum(lengths) != len(ids) or min(lengths) < 1):
        raise TokenseamError("its seq_lengths do not add up to its input_ids: pack it again")
    return ids, labels, lengths


def _numbers(value: Any, name: str) -> list[int]:
    numbers = decoded(value, name)
    if not isinstance(numbers, list) or not set(map(type, numbers)) <= {int, bool}:
        raise TokenseamError(f"its {name} must be a list of whole numbers")
    return numbers
