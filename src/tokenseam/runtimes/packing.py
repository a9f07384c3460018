"""Lays a step's chunks end to end, and finds the rows whose logits are wanted."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenseam.runtimes.interface import Chunk


class PackedStep(NamedTuple):
    ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    target_rows: list[list[int]]
    """For each chunk, the rows of the step that its targets name, each once."""
    logit_rows: list[range]
    """For each chunk, the rows of the step that it wants whole."""


def pack_step(chunks: Sequence[Chunk]) -> PackedStep:
    """Concatenate the chunks. Each cache must have a `length`."""
    target_rows, logit_rows = [], []
    start = 0
    for chunk in chunks:
        end = start + len(chunk.ids)
        target_rows.append(list(dict.fromkeys(start + row for row, _ in chunk.targets)))
        logit_rows.append(range(end - chunk.logit_rows, end))
        start = end
    ranges = (range(chunk.cache.length, chunk.cache.length + len(chunk.ids)) for chunk in chunks)
    positions = np.fromiter(chain.from_iterable(ranges), np.int32)
    ids = np.fromiter(chain.from_iterable(chunk.ids for chunk in chunks), np.int32)
    return PackedStep(ids, positions, target_rows, logit_rows)
