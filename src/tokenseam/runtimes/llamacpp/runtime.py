"""Runs a step in llama.cpp. A cache's blocks hold only its ids, and its keys and values are in a borrowed sequence."""

from collections.abc import Iterator, Sequence

import numpy as np

from tokenseam.errors import TokenseamError
from tokenseam.runtimes.interface import Chunk, ChunkResult
from tokenseam.runtimes.llamacpp.context import Context
from tokenseam.runtimes.llamacpp.sequences import NoRoomError, Sequences, Slot
from tokenseam.runtimes.logprobs import reduce_targets
from tokenseam.runtimes.paged import BlockPool, PagedCache

BLOCK_SIZE = 32


class LlamaCppRuntime(BlockPool):
    def __init__(self, context: Context, capacity: int, parameters: int) -> None:
        self._context = context
        self.sequences = Sequences(context)
        super().__init__(-(-capacity // BLOCK_SIZE), BLOCK_SIZE)
        self.vocab_size = context.vocab_size
        self.parameters = parameters
        # A recurrent sequence can go back only to a state that was kept, so half are left for those.
        self.max_sequences = context.sequences // 2 if context.is_recurrent else context.sequences
        self._ids = np.zeros((self.block_count, BLOCK_SIZE), np.int32)

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        results: dict[PagedCache, list[ChunkResult]] = {chunk.cache: [] for chunk in chunks}
        for batch in _batches(chunks, self._context.batch_size, self.max_sequences):
            for piece, result in zip(batch, self._run_fitting(batch), strict=True):
                results[piece.cache].append(result)
        return list(map(_joined, results.values()))

    def copy_block(self, source: int, target: int, tokens: int) -> None:
        self._ids[target] = self._ids[source]

    def release(self, cache: PagedCache) -> None:
        self.sequences.disown(cache)
        super().release(cache)

    def release_all(self) -> None:
        super().release_all()
        self.sequences.clear()

    def check_integrity(self, caches: Sequence[PagedCache]) -> None:
        super().check_integrity(caches)
        self.sequences.check_integrity(caches)

    def _run_fitting(self, batch: list[Chunk]) -> list[ChunkResult]:
        """Caches that share blocks may have come by their cells apart, and then need more than was reserved."""
        try:
            return self._run(batch)
        except NoRoomError as error:
            if len(batch) == 1:
                raise TokenseamError("llama.cpp has no room for one sequence alone: raise the cache size") from error
        half = len(batch) // 2
        return self._run_fitting(batch[:half]) + self._run_fitting(batch[half:])

    def _run(self, batch: list[Chunk]) -> list[ChunkResult]:
        slots = self._place(batch)
        scored = [sorted({row for row, _ in chunk.targets}) for chunk in batch]
        rows = [
            sorted({*targets, *range(len(chunk.ids) - chunk.logit_rows, len(chunk.ids))})
            for chunk, targets in zip(batch, scored, strict=True)
        ]
        ids = [np.array(chunk.ids, np.int32) for chunk in batch]
        logits, results = self.sequences.extend(list(zip(slots, ids, rows, strict=True))), []
        for chunk, targets, wanted in zip(batch, scored, rows, strict=True):
            own, logits = logits[: len(wanted)], logits[len(wanted) :]
            targeted = own if targets == wanted[: len(targets)] else own[np.searchsorted(wanted, targets)]
            whole = own[len(own) - chunk.logit_rows :].copy()
            results.append(ChunkResult(whole, reduce_targets(targeted, chunk.targets, chunk.top)))
            self._append(chunk.cache, chunk.ids)
        return results

    def _place(self, batch: list[Chunk]) -> list[Slot]:
        """Those that have a sequence keep it before any other looks for one."""
        slots: dict[PagedCache, Slot] = {}
        for chunk in batch:
            # A draft is likely to be cut, so a recurrent state is left as it is and the draft runs in a copy.
            is_at_risk = self._context.is_recurrent and chunk.logit_rows > 1
            if not is_at_risk and (slot := self.sequences.own(chunk.cache)):
                slots[chunk.cache] = slot
        for cache in (chunk.cache for chunk in batch if chunk.cache not in slots):
            slots[cache] = self.sequences.lend(cache, self._ids[cache.blocks].ravel()[: cache.length], slots.values())
        return [slots[chunk.cache] for chunk in batch]

    def _append(self, cache: PagedCache, ids: list[int]) -> None:
        for position, token in enumerate(ids, cache.length):
            self._ids[cache.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE] = token
        cache.length += len(ids)


def _batches(chunks: Sequence[Chunk], most_ids: int, most_chunks: int) -> Iterator[list[Chunk]]:
    """The chunks, cut where they must be to fit llama.cpp's batches. No batch holds two pieces of one."""
    batch: list[Chunk] = []
    room = most_ids
    for chunk in chunks:
        start = 0
        while start < len(chunk.ids):
            batch.append(_piece(chunk, start, end := min(start + room, len(chunk.ids))))
            start, room = end, room - (end - start)
            if not room or len(batch) == most_chunks:
                yield batch
                batch, room = [], most_ids
    if batch:
        yield batch


def _piece(chunk: Chunk, start: int, end: int) -> Chunk:
    logit_rows = max(end - max(len(chunk.ids) - chunk.logit_rows, start), 0)
    targets = [(row - start, token) for row, token in chunk.targets if start <= row < end]
    return Chunk(chunk.cache, chunk.ids[start:end], logit_rows, targets, chunk.top)


def _joined(pieces: list[ChunkResult]) -> ChunkResult:
    if len(pieces) == 1:
        return pieces[0]
    logprobs = [logprob for piece in pieces for logprob in piece.logprobs]
    return ChunkResult(np.concatenate([piece.logits for piece in pieces]), logprobs)
