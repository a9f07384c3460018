"""Compiles a graph for this processor, owns the cache's memory, and runs one packed batch at a time."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from tokenseam.errors import TokenseamError
from tokenseam.patching import patched_environment
from tokenseam.runtimes.interface import Chunk, ChunkResult
from tokenseam.runtimes.logprobs import reduce_targets
from tokenseam.runtimes.openvino import huge_pages
from tokenseam.runtimes.openvino.exported import ExportedGraph
from tokenseam.runtimes.openvino.graph import DecoderGraph
from tokenseam.runtimes.openvino.nodes import BLOCK_SIZE
from tokenseam.runtimes.openvino.precision import Precision
from tokenseam.runtimes.packing import pack_step
from tokenseam.runtimes.paged import PagedRuntime

_PAGE_OUT_EVERY_MS = 50
# Moving the weights costs about as much as 20 steps, which a short run would not win back.
STEPS_BEFORE_HUGE_PAGES = 100
# Each size of step gets kernels of its own, about 1 MiB in bfloat16, and they are quick to make again.
KERNELS_KEPT = 256


def _onednn_limit() -> AbstractContextManager[None]:
    """oneDNN keeps the kernels too. It reads its limit from the environment once, as it makes its first kernel."""
    name = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
    return patched_environment({name: os.environ.get(name, str(KERNELS_KEPT))})


class OpenVinoRuntime(PagedRuntime):
    def __init__(
        self, graph: DecoderGraph | ExportedGraph, precision: Precision, threads: int | None, capacity: int
    ) -> None:
        super().__init__(-(-capacity // BLOCK_SIZE), BLOCK_SIZE)
        self.vocab_size = graph.vocab_size
        self.parameters = graph.parameters
        self._graph = graph
        self._sizes_run: set[tuple[int, int]] = set()
        self._inputs: dict[str, NDArray[Any]] = {}
        self._steps = 0
        self._added_memory: set[int] = set()
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads or 0, **precision.settings()}
        if precision.element_type != ov.Type.f32:
            # float32's kernels are small, and replacing them costs more memory than keeping them all.
            settings["CPU_RUNTIME_CACHE_CAPACITY"] = str(KERNELS_KEPT)
        if threads and threads < (os.cpu_count() or 1):
            # OpenVINO pins to the first cores, so processes that each take a part of the machine would share those.
            settings["ENABLE_CPU_PINNING"] = False
        # OpenVINO's cache of compiled models is not used: it copies the weights, and a start from it is slower.
        with _onednn_limit():
            compiled = ov.Core().compile_model(graph.model, "CPU", settings)
        self._request = compiled.create_infer_request()
        by_shape = defaultdict(list)
        for name, shape in graph.cache_shapes.items():
            by_shape[shape].append(name)
        self._storage = [self._attach_caches(compiled, names, *shape) for shape, names in by_shape.items()]

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        ids, positions, target_rows, logit_rows = pack_step(chunks)
        rows = [row for targeted, whole in zip(target_rows, logit_rows, strict=True) for row in (*targeted, *whole)]
        inputs = self._graph.inputs(chunks, ids, positions, np.array(rows or [0], np.int32))
        self._feed(inputs)
        self._infer((len(ids).bit_length(), len(rows).bit_length()))
        logits = self._request.get_output_tensor(0).data.reshape(-1, self.vocab_size)
        if self._graph.returns_cache:
            self._write_cache(chunks)

        results = []
        for chunk, targeted in zip(chunks, target_rows, strict=True):
            first, end = len(targeted), len(targeted) + chunk.logit_rows
            results.append(ChunkResult(logits[first:end], reduce_targets(logits[:first], chunk.targets, chunk.top)))
            logits = logits[end:]
            chunk.cache.length += len(chunk.ids)
        return results

    def copy_block(self, source: int, target: int, tokens: int) -> None:
        for storage in self._storage:
            storage[:, target, :, :tokens] = storage[:, source, :, :tokens]

    def _write_cache(self, chunks: Sequence[Chunk]) -> None:
        """Write the new keys and values, which the graph returns after the logits, to their blocks."""
        places = [
            (chunk.cache.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE)
            for chunk in chunks
            for position in range(chunk.cache.length, chunk.cache.length + len(chunk.ids))
        ]
        blocks, slots = np.array(places).T
        for index, cache in enumerate(self._storage[0], 1):
            cache[blocks, :, slots] = self._request.get_output_tensor(index).data.view(cache.dtype)

    def _feed(self, inputs: dict[str, NDArray[Any]]) -> None:
        """Most inputs keep their shape from step to step, and overwriting one is far quicker than setting it."""
        for name, value in inputs.items():
            held = self._inputs.get(name)
            if held is not None and held.shape == value.shape:
                held[...] = value
            else:
                # Forget the old array first. After an interrupt below, a later step would fill one that is not in use.
                self._inputs.pop(name, None)
                held = np.require(value, requirements=["C_CONTIGUOUS", "WRITEABLE"])
                self._request.set_tensor(name, ov.Tensor(held, shared_memory=True))
                self._inputs[name] = held

    def _infer(self, size: tuple[int, int]) -> None:
        self._steps += 1
        if self._added_memory and self._steps % STEPS_BEFORE_HUGE_PAGES == 0:
            huge_pages.collapse_in_background(self._added_memory)
            self._added_memory = set()
        if size in self._sizes_run:
            self._request.infer(share_outputs=True)
            return
        # A batch of a new size may repack the weights for other kernels. The file's pages are then a second copy,
        # so they are given back while it runs.
        self._sizes_run.add(size)
        memory = huge_pages.spans()
        try:
            with _onednn_limit():
                self._request.start_async()
                while not self._request.wait_for(_PAGE_OUT_EVERY_MS):
                    self._graph.page_out()
        finally:
            self._request.wait()
        self._graph.page_out()
        self._added_memory |= huge_pages.spans() - memory

    def _attach_caches(self, compiled: Any, names: list[str], heads: int, head_size: int) -> NDArray[Any]:
        """One array for all layers, so that a block is copied in one call. Its pages cost nothing until touched."""
        element_type = compiled.input(names[0]).get_element_type()
        layer_shape = [self.block_count, heads, BLOCK_SIZE, head_size]
        try:
            storage = np.zeros([len(names), *layer_shape], f"u{element_type.size}")
        except MemoryError as error:
            raise TokenseamError(
                f"a cache of {self.capacity:,} tokens does not fit in memory: lower the cache size or max_model_len"
            ) from error
        for name, layer in zip(names, storage, strict=True):
            self._request.set_tensor(name, ov.Tensor(layer, layer_shape, element_type))
        return storage
