"""OpenVINO's paged attention. The operation is private, so all that depends on its signature is here.

To see a new release's signature, run `paged_attention_transformation` on an exported model.
"""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as op
from numpy.typing import NDArray
from openvino._offline_transformations import paged_attention_transformation
from openvino.op import _PagedAttentionExtension

from tokenseam.errors import TokenseamError
from tokenseam.model.architecture import Architecture
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.openvino.nodes import BLOCK_SIZE, Node, cache_names, parameter

LAYOUT_NAMES = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins", "max_context_len")
_CACHE_INPUTS = {"k": 3, "v": 4}
_SLIDING_WINDOW_INPUT = 10


class PagedAttentionOp:
    """Adds attention to a graph, layer by layer. `parameters` are the graph inputs that it needs."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self._layout = [parameter(name, [-1]) for name in LAYOUT_NAMES[:-1]]
        self._max_context_len = parameter(LAYOUT_NAMES[-1], [])
        self.parameters = [*self._layout, self._max_context_len]
        self.results: list[Node] = []

    def __call__(self, layer: int, query: Node, key: Node, value: Node) -> Node:
        """Each argument, and the result, is [tokens, heads × head size]."""
        shape = self._architecture.attention_layers[layer]
        caches = [parameter(name, [-1] * 4, ov.Type.dynamic) for name in cache_names(layer)]
        self.parameters += caches
        zero, no_ints, no_floats = np.int32(0), np.empty(0, np.int32), np.empty(0, np.float32)
        inputs = [
            *(query, key, value, *caches, *self._layout),
            np.float32(shape.scale),
            np.int32(shape.sliding_window),
            no_floats,  # ALiBi slopes
            self._max_context_len,
            no_ints,  # score aggregation
            *(no_ints, no_ints, no_floats),  # cache rotation
            *(no_floats, zero, zero),  # XAttention
            np.empty((0, 0, 0, 0), np.float32),  # sinks
            *(zero, no_ints, no_ints, no_ints),  # adaptive R-KV
            no_ints,  # token types
            *(np.empty(0, np.uint8), no_ints),  # query-to-query bias
        ]
        nodes = [
            op.constant(np.asarray(each)) if isinstance(each, np.ndarray | np.generic) else each for each in inputs
        ]
        try:
            attention = _PagedAttentionExtension([n if isinstance(n, ov.Output) else n.output(0) for n in nodes])
        except RuntimeError as error:
            raise TokenseamError(
                f"paged attention has another signature in OpenVINO {ov.__version__}: "
                "install the version that tokenseam requires"
            ) from error
        for part in "kv":
            attention.get_rt_info()[f"{part}_head_size"] = shape.head_size
            attention.get_rt_info()[f"num_{part}_heads"] = shape.kv_heads
        return op.reshape(attention.output(0), [-1, shape.heads * shape.head_size], False)

    @staticmethod
    def inputs(chunks: Sequence[Chunk], positions: NDArray[np.int32]) -> dict[str, Any]:
        """Where each chunk's tokens lie in the batch and in the cache."""
        ends = [chunk.cache.length + len(chunk.ids) for chunk in chunks]
        blocks = [chunk.cache.blocks[: -(-end // BLOCK_SIZE)] for chunk, end in zip(chunks, ends, strict=True)]
        values = {
            "past_lens": [chunk.cache.length for chunk in chunks],
            "subsequence_begins": [0, *accumulate(len(chunk.ids) for chunk in chunks)],
            "block_indices": list(chain.from_iterable(blocks)),
            "block_indices_begins": [0, *accumulate(map(len, blocks))],
            "max_context_len": max(ends),
        }
        return {name: np.array(value, np.int32) for name, value in values.items()}


def page_attention(model: Any) -> tuple[dict[str, tuple[int, int]], bool]:
    """Page an exported model's attention in place. Return each cache's (heads, head size), and whether any slides."""
    paged_attention_transformation(model)
    shapes, slides = {}, False
    for node in model.get_ordered_ops():
        if node.get_type_name() == "PagedAttentionExtension":
            info, window = node.get_rt_info(), node.input_value(_SLIDING_WINDOW_INPUT).node
            for part, index in _CACHE_INPUTS.items():
                heads, size = info[f"num_{part}_heads"].astype(int), info[f"{part}_head_size"].astype(int)
                shapes[node.input_value(index).any_name] = heads, size
            slides |= window.get_type_name() != "Constant" or bool(window.data.any())
    return shapes, slides
