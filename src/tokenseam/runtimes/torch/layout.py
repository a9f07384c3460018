"""Sorts a packed step into a few padded batches, once, so that no layer's attention loops over sequences."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenseam.runtimes.interface import Chunk

BLOCK_SIZE = 16
# The most query-key pairs and gathered keys in one batch, unless one sequence alone has more. They bound its memory.
MAX_PAIRS = 2**21
MAX_KEYS = 2**15
# In query-key pairs, roughly what it costs to gather one key, and to run one more batch.
_KEY_COST = 4
_BATCH_COST = 2**12

Sees = Callable[[Tensor, Tensor], Tensor]
"""Whether queries at these positions see keys at those."""


class QuerySpan(NamedTuple):
    """Consecutive queries of one chunk, and the keys that they may see, which end with their own."""

    chunk: int
    row: int
    position: int
    queries: int
    keys: int


class AttentionBatch(NamedTuple):
    rows: Tensor
    """[spans, queries], of the step."""
    slots: Tensor
    """[spans, keys], of the cache."""
    visible: Tensor
    """[spans, queries, keys]"""


class Layout:
    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        self._device = device
        self._extents = [(chunk.cache.length, len(chunk.ids)) for chunk in chunks]
        self._blocks = np.concatenate([chunk.cache.blocks for chunk in chunks])
        self._first_block = np.cumsum([0, *(len(chunk.cache.blocks) for chunk in chunks)])
        positions = np.concatenate([np.arange(start, start + count) for start, count in self._extents])
        owners = np.repeat(np.arange(len(chunks)), [count for _, count in self._extents])
        self.positions = self._tensor(positions)
        self.new_slots = self._tensor(self._slots(owners, positions))

    def batches(self, sees: Sees, reach: int | None) -> tuple[list[AttentionBatch], Tensor]:
        """The batches for layers that look at most `reach` tokens back, and each row's place among all their rows."""
        batches = []
        places = np.empty(len(self.positions), np.int64)
        taken = 0
        for group in _grouped(list(self._spans(reach))):
            chunk, row, position, queries, keys = np.array(group).T[:, :, np.newaxis]
            # Padding repeats a span's last query and its last key, so that it never reads memory that is unwritten.
            offsets = np.minimum(np.arange(queries.max()), queries - 1)
            end = position + queries
            key_positions = end - keys + np.arange(keys.max())
            slots = self._slots(chunk, np.minimum(key_positions, end - 1))
            asking, asked = self._tensor(position + offsets)[:, :, None], self._tensor(key_positions)[:, None]
            visible = (asked <= asking) & sees(asking, asked)
            batches.append(AttentionBatch(self._tensor(row + offsets), self._tensor(slots), visible))
            real = np.arange(queries.max()) < queries
            places[(row + offsets)[real]] = taken + np.flatnonzero(real)
            taken += offsets.size
        return batches, self._tensor(places)

    def _spans(self, reach: int | None) -> Iterator[QuerySpan]:
        row = 0
        for chunk, (start, count) in enumerate(self._extents):
            most = max(MAX_PAIRS // (start + count), 1)
            for offset in range(0, count, most):
                position, queries = start + offset, min(most, count - offset)
                before = min(position, reach - 1) if reach else position
                yield QuerySpan(chunk, row + offset, position, queries, before + queries)
            row += count

    def _slots(self, chunks: NDArray[Any], positions: NDArray[Any]) -> NDArray[Any]:
        blocks = self._blocks[self._first_block[chunks] + positions // BLOCK_SIZE]
        return np.asarray(blocks * BLOCK_SIZE + positions % BLOCK_SIZE)

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.as_tensor(array, dtype=torch.int64, device=self._device)


def _grouped(spans: list[QuerySpan]) -> Iterator[list[QuerySpan]]:
    """Spans of like size, for as long as the padding costs less than half their work and another batch."""
    group: list[QuerySpan] = []
    queries = keys = work = 0
    for span in sorted(spans, key=lambda span: (span.queries.bit_length(), span.keys), reverse=True):
        own_work = (span.queries + _KEY_COST) * span.keys
        queries, keys, work = max(queries, span.queries), max(keys, span.keys), work + own_work
        gathered = (len(group) + 1) * keys
        wasteful = gathered * (queries + _KEY_COST) > 1.5 * work + _BATCH_COST
        if group and (wasteful or gathered > MAX_KEYS or gathered * queries > MAX_PAIRS):
            yield group
            group, queries, keys, work = [], span.queries, span.keys, own_work
        group.append(span)
    yield group
