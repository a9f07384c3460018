"""Records a model's step once, and runs it for each packed batch."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby

import numpy as np

from tokenseam.model.architecture import Architecture
from tokenseam.model.decoder import Decoder
from tokenseam.model.embedding import Embedding
from tokenseam.model.layers import Experts
from tokenseam.model.parts import Parts
from tokenseam.runtimes.hybrid import HybridRuntime, StatePlan
from tokenseam.runtimes.interface import MAX_STEP_TOKENS, Chunk, ChunkResult, Logits, Logprob
from tokenseam.runtimes.logprobs import logprobs_of
from tokenseam.runtimes.native.cache_layout import groups_of_layers, pools_for, sliding_window
from tokenseam.runtimes.native.compiler import Compiler
from tokenseam.runtimes.native.kernels import attention, linear, routing
from tokenseam.runtimes.native.kernels.floats import FloatWeights
from tokenseam.runtimes.native.matrices import Arithmetic, Packer
from tokenseam.runtimes.native.paged_attention import Extension, PagedAttention
from tokenseam.runtimes.native.recorder import Recorder
from tokenseam.runtimes.native.states import States
from tokenseam.runtimes.native.tensors import Batch, TensorProgram
from tokenseam.runtimes.native.threads import Threads
from tokenseam.runtimes.packing import pack_step

# Rows that are only scored go through the head this many at a time, so that their logits take little memory.
_SCORED_AT_ONCE = 96


class NativeRuntime(HybridRuntime):
    def __init__(
        self,
        parts: Parts,
        arithmetic: Arithmetic,
        cached: FloatWeights,
        compiler: Compiler,
        threads: int,
        capacity: int,
    ) -> None:
        shape, batch = parts.architecture, Batch(MAX_STEP_TOKENS)
        self.vocab_size = shape.vocab_size
        self.parameters = shape.parameters
        pools = pools_for(shape, cached, capacity)
        super().__init__(pools.blocks, attention.PAGE, pools.state_slots, sliding_window(shape), pools.sliding_blocks)
        self._batch, self._states = batch, States(pools.state_slots, batch)
        self._full_caches: list[PagedAttention] = []
        self._sliding_caches: list[PagedAttention] = []
        by_layer: dict[int, PagedAttention] = {}
        for heads, slides in groups_of_layers(shape):
            kind, pages = (
                (self._sliding_caches, pools.sliding_blocks)
                if slides and pools.sliding_blocks
                else (self._full_caches, 0)
            )
            kind.append(PagedAttention(heads, cached, pages or pools.blocks, batch, threads, capacity))
            by_layer |= dict.fromkeys(heads.layers, kind[-1])

        workers = Threads(compiler, threads, _scratch_bytes(shape))
        packer, self._program = Packer(compiler, workers, arithmetic), TensorProgram(compiler, workers)
        self._recorder = Recorder(parts, self._program, packer, by_layer, self._states, batch)
        # Running the decoder once packs the weights and records the program.
        self._logits = Decoder(parts, self._recorder).logits()
        self._embeddings = {part: Embedding(parts, part, packer.as_float32) for part in self._recorder.embeddings}
        parts.check_all_read()
        self._scored = Batch(_SCORED_AT_ONCE)
        self._stats = self._program.softmax_stats(self._logits, self._scored)
        self._one_row = TensorProgram(compiler, workers)
        self._row = self._one_row.tensor("logits", Batch(1), self.vocab_size)
        self._row.batch.resize(1)
        self._row_stats = self._one_row.softmax_stats(self._row, self._row.batch)

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        self._check(chunks)
        step, recorder = pack_step(chunks), self._recorder
        plans = self._plan_step(chunks)
        for part, tensor in recorder.embeddings.items():
            tensor.values[: len(step.ids)] = self._embeddings[part].rows(step.ids, step.positions)
        for rope, tensors in recorder.rope_tables.items():
            for tensor, wave in zip(tensors, rope.cos_sin(step.positions), strict=True):
                tensor.values[: len(wave)] = wave

        scored, logit_rows = list(chain(*step.target_rows)), list(chain(*step.logit_rows))
        passes = [scored[start : start + _SCORED_AT_ONCE] for start in range(0, len(scored), _SCORED_AT_ONCE)]
        if not passes or len(passes[-1]) + len(logit_rows) > MAX_STEP_TOKENS:
            passes.append([])
        logprobs: list[list[Logprob]] = [[] for _ in chunks]
        targets = _targets_by_row(chunks)
        for number, rows in enumerate(passes):
            # Whole rows come in the last pass, so that they are still there afterwards.
            wanted = rows + logit_rows if number == len(passes) - 1 else rows
            recorder.wanted.resize(len(wanted))
            recorder.wanted_indices[: len(wanted)] = wanted
            self._scored.resize(len(rows))
            self._program.run(recorder.first_wanted_stage if number else 0)
            for row, (index, tokens) in zip(range(len(rows)), targets, strict=False):
                summary = self._stats.log_normalizer(row), int(self._stats.best[row])
                logprobs[index] += logprobs_of(self._logits.values[row], tokens, chunks[index].top, *summary)

        self.advance(chunks, plans)
        results, start = [], len(passes[-1])
        for chunk, answers in zip(chunks, logprobs, strict=True):
            results.append(ChunkResult(self._logits.values[start : start + chunk.logit_rows], answers))
            start += chunk.logit_rows
        return results

    def log_normalizer(self, logits: Logits) -> np.float32:
        """Use the kernel that scores, so that a generated token's log-probability equals its rescored one."""
        self._row.values[0] = logits
        self._one_row.run()
        return self._row_stats.log_normalizer(0)

    def copy_block(self, source: int, target: int, tokens: int) -> None:
        for each in self._full_caches:
            each.cache[target] = each.cache[source]

    def copy_sliding_block(self, source: int, target: int, tokens: int) -> None:
        for each in self._sliding_caches:
            each.cache[target] = each.cache[source]

    def _plan_step(self, chunks: Sequence[Chunk]) -> list[StatePlan]:
        plans = self.plan_states(chunks)
        self._batch.resize(sum(len(chunk.ids) for chunk in chunks))
        for each in self._full_caches:
            each.plan([Extension(chunk.cache.blocks, chunk.cache.length, len(chunk.ids)) for chunk in chunks])
        for each in self._sliding_caches:
            each.plan([Extension(chunk.cache.sliding_blocks, chunk.cache.length, len(chunk.ids)) for chunk in chunks])
        if self.state_slots:
            self._states.plan(plans)
        return plans

    def _check(self, chunks: Sequence[Chunk]) -> None:
        if sum(len(chunk.ids) for chunk in chunks) > MAX_STEP_TOKENS:
            raise ValueError(f"a step has at most {MAX_STEP_TOKENS} tokens")
        for chunk in chunks:
            ids = [*chunk.ids, *(token for _, token in chunk.targets)]
            if not chunk.ids or min(ids) < 0 or max(ids) >= self.vocab_size:
                raise ValueError(f"a chunk needs ids, and all from 0 to {self.vocab_size - 1}")
            rows = [0, *(row for row, _ in chunk.targets), len(chunk.ids) - 1]
            if rows != sorted(rows) or not 0 <= chunk.logit_rows <= len(chunk.ids):
                raise ValueError("a chunk wants rows that it does not have, or wants them out of order")


def _scratch_bytes(shape: Architecture) -> int:
    heads = (attention.scratch_bytes(mixer.head_size) for mixer in shape.attention_layers.values())
    experts = (routing.scratch_bytes(layer.mlp.count) for layer in shape.layers if isinstance(layer.mlp, Experts))
    return max([linear.SCRATCH_BYTES, *heads, *experts])


def _targets_by_row(chunks: Sequence[Chunk]) -> Iterator[tuple[int, list[int]]]:
    """For each scored row in turn, its chunk's index and the ids that it is asked about."""
    for index, chunk in enumerate(chunks):
        for _, targets in groupby(chunk.targets, key=lambda target: target[0]):
            yield index, [token for _, token in targets]
