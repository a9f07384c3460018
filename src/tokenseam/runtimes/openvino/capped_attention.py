"""Attention with a soft cap on its scores, which OpenVINO's paged attention lacks, in plain operations.

Every new token is scored against all blocks of the batch and masked, so this is the slower way for large batches.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as op
from numpy.typing import NDArray

from tokenseam.model.architecture import Architecture
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.openvino.nodes import BLOCK_SIZE, Node, cache_names, parameter, soft_cap

# Finite, because a row is never masked whole and 16-bit arithmetic must not overflow.
_HIDDEN = -30_000


class CappedAttention:
    def __init__(self, shape: Architecture, cache_type: Any) -> None:
        self._shape = shape
        self._cache_type = cache_type
        self._blocks = parameter("blocks", [-1])
        windows = {mixer.sliding_window for mixer in shape.attention_layers.values()}
        self._masks = {window: parameter(f"mask.{window}", [1, 1, -1, -1], ov.Type.f32) for window in windows}
        self.parameters = [self._blocks, *self._masks.values()]
        self.results: list[Node] = []

    def __call__(self, layer: int, query: Node, key: Node, value: Node) -> Node:
        shape = self._shape.attention_layers[layer]
        key, value = (self._with_past(new, name) for new, name in zip((key, value), cache_names(layer), strict=True))
        grouped = op.reshape(query, [-1, shape.kv_heads, shape.heads // shape.kv_heads, shape.head_size], False)
        scores = op.matmul(op.transpose(grouped, [1, 2, 0, 3]), key, False, True)
        scores = soft_cap(op.multiply(scores, np.float32(shape.scale)), shape.cap)
        weights = op.softmax(op.add(scores, self._masks[shape.sliding_window]), 3)
        attended = op.transpose(op.matmul(weights, value, False, False), [2, 0, 1, 3])
        return op.reshape(attended, [-1, shape.heads * shape.head_size], False)

    def inputs(self, chunks: Sequence[Chunk], positions: NDArray[np.int32]) -> dict[str, Any]:
        # A block is gathered once, however many sequences share it. Gathering none is not allowed.
        blocks = np.unique([0, *(block for chunk in chunks for block in chunk.cache.blocks)])
        cached = len(blocks) * BLOCK_SIZE
        distances = np.full((len(positions), cached + len(positions)), -1, np.int32)
        start = 0
        for chunk in chunks:
            end, past = start + len(chunk.ids), np.arange(chunk.cache.length)
            slots = np.searchsorted(blocks, chunk.cache.blocks)[past // BLOCK_SIZE] * BLOCK_SIZE + past % BLOCK_SIZE
            columns = np.concatenate([slots, np.arange(cached + start, cached + end)])
            distances[start:end, columns] = positions[start:end, np.newaxis] - np.arange(len(columns))
            start = end
        inputs: dict[str, Any] = {"blocks": blocks.astype(np.int32)}
        for window in self._masks:
            unseen = (distances < 0) | (distances >= (window or self._shape.window))
            inputs[f"mask.{window}"] = unseen[np.newaxis, np.newaxis] * np.float32(_HIDDEN)
        return inputs

    def _with_past(self, new: Node, name: str) -> Node:
        """[key-value heads, 1, gathered slots and then new tokens, head size]"""
        mixer = self._shape.attention_layers[0]
        heads, size = mixer.kv_heads, mixer.head_size
        cache = parameter(name, [-1, heads, BLOCK_SIZE, size], self._cache_type)
        new = op.reshape(new, [-1, heads, size], False)
        self.parameters.append(cache)
        self.results.append(op.convert(new, self._cache_type))
        past = op.transpose(op.convert(op.gather(cache, self._blocks, 0), ov.Type.f32), [1, 0, 2, 3])
        parts = [op.reshape(each, [heads, 1, -1, size], False) for each in (past, op.transpose(new, [1, 0, 2]))]
        return op.concat(parts, 2)
