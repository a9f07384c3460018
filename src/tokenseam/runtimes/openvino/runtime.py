"""Compiles the graph for this processor, owns the cache's memory, and runs one packed batch at a time."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from tokenseam.checkpoint.architecture import Architecture
from tokenseam.checkpoint.parts import Parts
from tokenseam.checkpoint.weights import Weights
from tokenseam.errors import TokenseamError
from tokenseam.runtimes.interface import Chunk, ChunkResult
from tokenseam.runtimes.logprobs import reduce_targets
from tokenseam.runtimes.openvino.capped_attention import CappedAttention
from tokenseam.runtimes.openvino.graph import Graph
from tokenseam.runtimes.openvino.nodes import BLOCK_SIZE, cache_names
from tokenseam.runtimes.openvino.paged_attention import PagedAttention
from tokenseam.runtimes.paged import BlockPool

# Each dtype's element type, and the capability that a processor needs to compute in it.
_PRECISIONS = {"float32": (ov.Type.f32, "FP32"), "bfloat16": (ov.Type.bf16, "BF16"), "float16": (ov.Type.f16, "FP16")}
_PAGE_OUT_EVERY_MS = 50


def choose_dtype(dtype: str) -> str:
    capabilities = ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    usable = [name for name, (_, capability) in _PRECISIONS.items() if capability in capabilities]
    if dtype == "auto":
        return "bfloat16" if "bfloat16" in usable else "float32"
    name = "float16" if dtype == "half" else dtype
    if name not in usable:
        problem = "does not run on this processor" if name in _PRECISIONS else "is unknown"
        raise TokenseamError(f"dtype {dtype!r} {problem}: use {' or '.join(['auto', *usable])}")
    return name


def bytes_per_token(shape: Architecture, dtype: str) -> int:
    return 2 * len(shape.layers) * shape.kv_heads * shape.head_size * int(_PRECISIONS[dtype][0].size)


class OpenVinoRuntime(BlockPool):
    def __init__(self, shape: Architecture, weights: Weights, dtype: str, threads: int | None, capacity: int) -> None:
        super().__init__(-(-capacity // BLOCK_SIZE), BLOCK_SIZE)
        self.vocab_size = shape.vocab_size
        layer_width = 2 * (shape.heads + shape.kv_heads) * shape.head_size + 3 * shape.mlp_size
        self.parameters = shape.hidden_size * (len(shape.layers) * layer_width + shape.vocab_size)
        self._weights = weights
        self._sizes_run: set[tuple[int, int]] = set()
        element_type = _PRECISIONS[dtype][0]
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": element_type,
            # Left alone, OpenVINO quantizes the cache and the activations to 8 bits.
            "KV_CACHE_PRECISION": element_type,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "INFERENCE_NUM_THREADS": threads or 0,
        }
        self._attention = CappedAttention(shape, element_type) if shape.attention_cap else PagedAttention(shape)
        self._graph = Graph(shape, Parts(shape, weights), self._attention)
        compiled = ov.Core().compile_model(self._graph.model, "CPU", settings)
        self._request = compiled.create_infer_request()
        self._storage = self._attach_cache(compiled, shape)

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        rows: list[int] = []
        spans = []
        start = 0
        for chunk in chunks:
            end = start + len(chunk.ids)
            first_target = len(rows)
            rows += dict.fromkeys(start + row for row, _ in chunk.targets)
            first_whole = len(rows)
            rows += range(end - chunk.logit_rows, end)
            spans.append((first_target, first_whole, len(rows)))
            start = end

        ranges = (range(chunk.cache.length, chunk.cache.length + len(chunk.ids)) for chunk in chunks)
        positions = np.fromiter(chain.from_iterable(ranges), np.int32)
        ids = np.fromiter(chain.from_iterable(chunk.ids for chunk in chunks), np.int32)
        inputs = self._graph.inputs(ids, positions, np.array(rows or [0], np.int32))
        self._infer(inputs | self._attention.inputs(chunks, positions), (len(ids).bit_length(), len(rows).bit_length()))
        logits = self._request.get_output_tensor(0).data
        self._attention.store(chunks, self._request, self._storage)

        for chunk in chunks:
            chunk.cache.length += len(chunk.ids)
        return [
            ChunkResult(logits[whole:end], reduce_targets(logits[first:whole], chunk.targets, chunk.top))
            for chunk, (first, whole, end) in zip(chunks, spans, strict=True)
        ]

    def copy_block(self, source: int, target: int, tokens: int) -> None:
        self._storage[:, target, :, :tokens] = self._storage[:, source, :, :tokens]

    def _infer(self, inputs: dict[str, Any], size: tuple[int, int]) -> None:
        if size in self._sizes_run:
            self._request.infer(inputs, share_inputs=True, share_outputs=True)
            return
        # A batch of a new size may repack the weights for other kernels. The file's pages are then a second copy,
        # so they are given back while it runs.
        self._sizes_run.add(size)
        self._request.start_async(inputs, share_inputs=True)
        try:
            while not self._request.wait_for(_PAGE_OUT_EVERY_MS):
                self._weights.page_out()
        finally:
            self._request.wait()
        self._weights.page_out()

    def _attach_cache(self, compiled: Any, shape: Architecture) -> NDArray[Any]:
        """One array for all layers, so that a block is copied in one call. Its pages cost nothing until touched."""
        names = [name for layer in range(len(shape.layers)) for name in cache_names(layer)]
        element_type = compiled.input(names[0]).get_element_type()
        layer_shape = [self.block_count, shape.kv_heads, BLOCK_SIZE, shape.head_size]
        try:
            storage = np.zeros([len(names), *layer_shape], f"u{element_type.size}")
        except MemoryError as error:
            raise TokenseamError(
                f"a cache of {self.capacity:,} tokens does not fit in memory: lower the cache size or max_model_len"
            ) from error
        for name, layer in zip(names, storage, strict=True):
            self._request.set_tensor(name, ov.Tensor(layer, layer_shape, element_type))
        return storage
