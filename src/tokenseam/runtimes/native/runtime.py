"""Records a model's step once, and runs it for each packed batch."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby

import numpy as np

from tokenseam.model.architecture import Architecture
from tokenseam.model.decoder import Decoder
from tokenseam.model.embedding import Embedding
from tokenseam.model.parts import Parts
from tokenseam.runtimes.interface import Chunk, ChunkResult, Logits, Logprob
from tokenseam.runtimes.logprobs import logprobs_of
from tokenseam.runtimes.native.compiler import Compiler
from tokenseam.runtimes.native.kernels import attention, linear
from tokenseam.runtimes.native.kernels.floats import BFLOAT16_PAIRS, FLOAT32, FloatWeights
from tokenseam.runtimes.native.matrices import Packer
from tokenseam.runtimes.native.paged_attention import Extension, Heads, PagedAttention
from tokenseam.runtimes.native.recorder import Recorder
from tokenseam.runtimes.native.tensors import Batch, TensorProgram
from tokenseam.runtimes.native.threads import Threads
from tokenseam.runtimes.packing import pack_step
from tokenseam.runtimes.paged import BlockPool

CACHE_FORMATS = {"float32": FLOAT32, "bfloat16": BFLOAT16_PAIRS, "int8": FloatWeights("float16")}
MAX_STEP_TOKENS = 512
# Rows that are only scored go through the head this many at a time, so that their logits take little memory.
_SCORED_AT_ONCE = 96


class NativeRuntime(BlockPool):
    def __init__(
        self, shape: Architecture, parts: Parts, dtype: str, compiler: Compiler, thread_count: int, capacity: int
    ) -> None:
        self.vocab_size = shape.vocab_size
        self.parameters = shape.parameters
        self._embedding = Embedding(shape, parts)
        threads = Threads(compiler, thread_count, max(linear.SCRATCH_BYTES, attention.scratch_bytes(shape.head_size)))
        batch, pages = Batch(MAX_STEP_TOKENS), -(-capacity // attention.PAGE)
        heads = Heads(len(shape.layers), shape.heads, shape.kv_heads, shape.head_size)
        self._attention = PagedAttention(heads, CACHE_FORMATS[dtype], pages, batch, thread_count)
        super().__init__(pages, attention.PAGE)
        self._program = TensorProgram(compiler, threads)
        self._model = Recorder(shape, parts, self._program, Packer(compiler, threads, dtype), self._attention, batch)
        self._logits = Decoder(shape, self._model).logits()
        parts.check_all_read()
        self._scored = Batch(_SCORED_AT_ONCE)
        self._summary = self._program.summarize(self._logits, self._scored)
        self._one_row = TensorProgram(compiler, threads)
        self._row = self._one_row.tensor("logits", Batch(1), self.vocab_size)
        self._row.batch.resize(1)
        self._row_summary = self._one_row.summarize(self._row, self._row.batch)

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        self._check(chunks)
        step, model = pack_step(chunks), self._model
        self._attention.plan([Extension(chunk.cache.blocks, chunk.cache.length, len(chunk.ids)) for chunk in chunks])
        model.hidden.values[: len(step.ids)] = self._embedding.rows(step.ids, step.positions)
        for rope, tensors in model.waves.items():
            for tensor, wave in zip(tensors, rope.cos_sin(step.positions), strict=True):
                tensor.values[: len(wave)] = wave

        scored, whole = list(chain(*step.target_rows)), list(chain(*step.logit_rows))
        passes = [scored[start : start + _SCORED_AT_ONCE] for start in range(0, len(scored), _SCORED_AT_ONCE)]
        if not passes or len(passes[-1]) + len(whole) > MAX_STEP_TOKENS:
            passes.append([])
        logprobs: list[list[Logprob]] = [[] for _ in chunks]
        questions = _questions(chunks)
        for number, rows in enumerate(passes):
            # Whole rows come in the last pass, so that they are still there afterwards.
            wanted = rows + whole if number == len(passes) - 1 else rows
            model.wanted.resize(len(wanted))
            model.wanted_indices[: len(wanted)] = wanted
            self._scored.resize(len(rows))
            self._program.run(model.first_wanted_stage if number else 0)
            for row, (index, tokens) in zip(range(len(rows)), questions, strict=False):
                summary = self._summary.log_normalizer(row), int(self._summary.best[row])
                logprobs[index] += logprobs_of(self._logits.values[row], tokens, chunks[index].top, *summary)

        results, start = [], len(passes[-1])
        for chunk, answers in zip(chunks, logprobs, strict=True):
            chunk.cache.length += len(chunk.ids)
            results.append(ChunkResult(self._logits.values[start : start + chunk.logit_rows], answers))
            start += chunk.logit_rows
        return results

    def log_normalizer(self, logits: Logits) -> np.float32:
        """By the kernel that scores, so that a generated token's log-probability equals its rescored one."""
        self._row.values[0] = logits
        self._one_row.run()
        return self._row_summary.log_normalizer(0)

    def copy_block(self, source: int, target: int, tokens: int) -> None:
        self._attention.cache[target] = self._attention.cache[source]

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


def _questions(chunks: Sequence[Chunk]) -> Iterator[tuple[int, list[int]]]:
    """For each scored row in turn, its chunk's index and the ids that it is asked about."""
    for index, chunk in enumerate(chunks):
        for _, targets in groupby(chunk.targets, key=lambda target: target[0]):
            yield index, [token for _, token in targets]
