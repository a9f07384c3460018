"""Runs a step in llama.cpp. Each of its sequences is a state slot, and a cache's blocks only count its cells."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokenseam.errors import TokenseamError
from tokenseam.runtimes.hybrid import HybridRuntime, StatePlan
from tokenseam.runtimes.interface import Chunk, ChunkResult
from tokenseam.runtimes.llamacpp.context import BatchEntry, LlamaContext
from tokenseam.runtimes.logprobs import reduce_targets
from tokenseam.runtimes.snapshots import HybridCache

BLOCK_SIZE = 32


class _ChunkPart(NamedTuple):
    chunk: Chunk
    sequence: int
    start: int
    kept_in: int | None
    """The sequence into which the state after this part is copied, if it is to be saved."""


class LlamaCppRuntime(HybridRuntime):
    def __init__(self, context: LlamaContext, capacity: int, parameters: int) -> None:
        self._context = context
        super().__init__(-(-capacity // BLOCK_SIZE), BLOCK_SIZE, context.sequences, splits_chunks=True)
        self.vocab_size = context.vocab_size
        self.parameters = parameters
        if not context.is_recurrent:
            self.max_sequences = context.sequences

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        plans = self.plan_states(chunks)
        # Remove the cells that no cache needs any more, since the pool already counts them as free.
        needed = self.slot_lengths()
        for sequence in list(self._lengths):
            self._cut(sequence, needed.get(sequence, 0))
        for chunk, plan in zip(chunks, plans, strict=True):
            if plan.start is not None and plan.start != plan.writes[-1][1]:
                self._copy(plan.start, plan.writes[-1][1], chunk.cache.length)
        results: dict[HybridCache, list[ChunkResult]] = {chunk.cache: [] for chunk in chunks}
        for batch in _batches(chunks, plans, self._context.batch_size):
            for part, result in zip(batch, self._run(batch), strict=True):
                results[part.chunk.cache].append(result)
        self.advance(chunks, plans)
        return list(map(_joined, results.values()))

    def slot_resumes_at(self, slot: int, slot_length: int, length: int) -> bool:
        if self._context.is_recurrent and length != slot_length:
            return False
        if not self._context.sliding_window or self._context.is_recurrent:
            return True
        span = self._context.span(slot)
        return span.start <= max(length + 1 - self._context.sliding_window, 0) and length <= span.stop

    def draft_positions(self, chunk: Chunk) -> Sequence[int]:
        return super().draft_positions(chunk) if self._context.is_recurrent else ()

    def wanted_positions(self, chunk: Chunk) -> list[int]:
        """A sequence of plain attention can be cut anywhere, so it needs no copies."""
        return super().wanted_positions(chunk) if self._context.is_recurrent or self._context.sliding_window else []

    def copy_block(self, source: int, target: int, tokens: int) -> None:
        """Sequences share their cells token by token."""

    def release_all(self) -> None:
        super().release_all()
        self._context.clear()
        self._lengths: dict[int, int] = {}
        """The length of each of llama.cpp's sequences that is not empty."""

    def check_integrity(self, caches: Sequence[HybridCache]) -> None:
        super().check_integrity(caches)
        if any(self._lengths.get(slot, 0) < length for slot, length in self.slot_lengths().items()):
            raise AssertionError("a sequence is shorter than a cache that shares it")
        for sequence in range(self._context.sequences):
            stop = self._context.span(sequence).stop
            # A cut can leave none of a sliding layer's cells.
            if stop != self._lengths.get(sequence, 0) and (stop or not self._context.sliding_window):
                raise AssertionError("llama.cpp's sequences are not the ones that were run")

    def _run(self, batch: list[_ChunkPart]) -> list[ChunkResult]:
        entries = [BatchEntry(part.sequence, part.start, part.chunk.ids, _wanted_rows(part.chunk)) for part in batch]
        if (logits := self._context.decode(entries)) is None:
            raise TokenseamError("llama.cpp has no room for a step: raise the cache size")
        results = []
        for (chunk, sequence, start, kept_in), (*_, wanted) in zip(batch, entries, strict=True):
            own, logits = logits[: len(wanted)], logits[len(wanted) :]
            targets = sorted({row for row, _ in chunk.targets})
            targeted = own if targets == wanted[: len(targets)] else own[np.searchsorted(wanted, targets)]
            whole = own[len(own) - chunk.logit_rows :].copy()
            results.append(ChunkResult(whole, reduce_targets(targeted, chunk.targets, chunk.top)))
            self._lengths[sequence] = start + len(chunk.ids)
            if kept_in is not None:
                self._copy(sequence, kept_in, self._lengths[sequence])
        return results

    def _copy(self, source: int, target: int, length: int) -> None:
        self._context.copy(source, target, length if length < self._lengths[source] else None)
        self._lengths[target] = length

    def _cut(self, sequence: int, length: int) -> None:
        if length < self._lengths[sequence]:
            self._context.cut(sequence, length)
            self._lengths[sequence] = length
            if not length:
                del self._lengths[sequence]


def _batches(chunks: Sequence[Chunk], plans: Sequence[StatePlan], most_ids: int) -> Iterator[list[_ChunkPart]]:
    """Cut the chunks where a state is saved and to fit llama.cpp's batches, with one part of each to a batch."""
    starts = dict.fromkeys(range(len(chunks)), 0)
    while starts:
        batch, room = [], most_ids
        for index, start in list(starts.items()):
            chunk, writes = chunks[index], plans[index].writes
            end = min(next(row + 1 for row, _ in writes if row >= start), start + room)
            kept_in = dict(writes[:-1]).get(end - 1)
            batch.append(_ChunkPart(_slice(chunk, start, end), writes[-1][1], chunk.cache.length + start, kept_in))
            starts[index], room = end, room - (end - start)
            if end == len(chunk.ids):
                del starts[index]
            if not room:
                break
        yield batch


def _wanted_rows(chunk: Chunk) -> list[int]:
    return sorted({*(row for row, _ in chunk.targets), *range(len(chunk.ids) - chunk.logit_rows, len(chunk.ids))})


def _slice(chunk: Chunk, start: int, end: int) -> Chunk:
    logit_rows = max(end - max(len(chunk.ids) - chunk.logit_rows, start), 0)
    targets = [(row - start, token) for row, token in chunk.targets if start <= row < end]
    return Chunk(chunk.cache, chunk.ids[start:end], logit_rows, targets, chunk.top)


def _joined(parts: list[ChunkResult]) -> ChunkResult:
    if len(parts) == 1:
        return parts[0]
    logprobs = [logprob for part in parts for logprob in part.logprobs]
    return ChunkResult(np.concatenate([part.logits for part in parts]), logprobs)
