"""The bookkeeping for layers that do not keep every token: recurrent states in slots, and sliding windows in blocks.

A cache holds what it needs to go on from its end. To go on from an earlier position it needs a snapshot, which shares
that position's slot and sliding blocks. Snapshots are evicted for room, and what a running cache holds never is.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.paged import PagedRuntime
from tokenseam.runtimes.snapshots import HybridCache, Snapshot, SnapshotStore, held_blocks, held_slots

MAX_SNAPSHOTS = 1024


class StatePlan(NamedTuple):
    start: int | None
    """The slot to read, or None to start from zeros."""
    writes: list[tuple[int, int]]
    """The (row, slot) after which the state is written, by row. Only the last row's slot may be `start`."""


class HybridRuntime(PagedRuntime):
    """A runtime's `forward` calls `plan_states`, runs the model, and calls `advance`.

    A token in a sliding layer sees `sliding_window` tokens, itself included. A runtime that `splits_chunks` needs a
    pass for each state that it saves, so it saves only the state before a draft, and accepted ids run again.
    """

    def __init__(
        self,
        block_count: int,
        block_size: int,
        state_slots: int = 0,
        sliding_window: int = 0,
        sliding_block_count: int = 0,
        splits_chunks: bool = False,
    ) -> None:
        self.state_slots = state_slots
        self._splits_chunks = splits_chunks
        self.sliding_block_count = sliding_block_count
        self.sliding_window = sliding_window if sliding_block_count else 0
        self.needs_snapshots = bool(state_slots or sliding_block_count)
        # A forked sequence reads one slot and writes another, so only half as many can run side by side.
        for count in filter(None, (state_slots, sliding_block_count)):
            self.max_sequences = min(self.max_sequences, max(count // 2, 1))
        if state_slots and not splits_chunks:
            self.max_draft_tokens = max(state_slots // 3, 1)
        super().__init__(block_count, block_size)

    def copy_sliding_block(self, source: int, target: int, tokens: int) -> None:
        raise NotImplementedError

    def slot_resumes_at(self, slot: int, slot_length: int, length: int) -> bool:
        """Whether a slot that has seen `slot_length` tokens can go on after the first `length` of them."""
        return length == slot_length

    def draft_positions(self, chunk: Chunk) -> Sequence[int]:
        """The positions at which the state must be saved, so that the chunk's draft can be rejected."""
        end = chunk.cache.length + len(chunk.ids)
        return (
            [chunk.cache.length] if chunk.draft_tokens and self._splits_chunks else range(end - chunk.draft_tokens, end)
        )

    def wanted_positions(self, chunk: Chunk) -> list[int]:
        """The other positions at which the state is worth saving, the most useful first."""
        return [*sorted(chunk.snapshot_at, reverse=True), *chunk.rewind_snapshots_at]

    def new_cache(self) -> HybridCache:
        return HybridCache()

    def resumable(self, cache: HybridCache, length: int) -> int:
        if not self.needs_snapshots or self._source(cache, length):
            return length
        earlier = (each for each in cache.snapshots.values() if each.length < length)
        return max((each.length for each in earlier if self._resumes_at(each, each.length)), default=0)

    def kept_positions(self, cache: HybridCache) -> list[int]:
        return [position for position, snapshot in cache.snapshots.items() if not snapshot.is_brief]

    def fork(self, cache: HybridCache, length: int) -> HybridCache:
        if not self.needs_snapshots or not length:
            return super().fork(cache, length)  # type: ignore[no-any-return]
        source = self._require_source(cache, length)
        fork = self._share(cache, length)
        self._resume(fork, source, length)
        return fork

    def store(self, cache: HybridCache, length: int) -> HybridCache:
        self._keep_if_resumable(cache, length)
        stored = self._share(cache, length)
        stored.is_stored = True
        return stored

    def truncate(self, cache: HybridCache, length: int) -> None:
        if self.needs_snapshots:
            if cache.is_stored:
                self._keep_if_resumable(cache, length)
            else:
                self._resume(cache, self._require_source(cache, length) if length else HybridCache(), length)
            for position in [position for position in cache.snapshots if position > length]:
                self.snapshots.remove(cache, position)
        super().truncate(cache, length)

    def reserve_chunk(self, chunk: Chunk) -> bool:
        cache: HybridCache = chunk.cache
        for position, snapshot in list(cache.snapshots.items()):
            if snapshot.is_brief and position not in chunk.rewind_snapshots_at:
                self.snapshots.remove(cache, position)
        guessed = self.draft_positions(chunk)
        may_overwrite = cache.slot is not None and self._slots.pins[cache.slot] == 1 and cache.length not in guessed
        needed = sum(position > cache.length for position in guessed) + (not may_overwrite)
        if self.state_slots and needed - len(cache.reserved_slots) > self._slots.obtainable:
            return False
        if self.sliding_window and not self._reserve_sliding(cache, cache.length + len(chunk.ids)):
            return False
        if self.state_slots:
            while len(cache.reserved_slots) < needed:
                cache.reserved_slots.append(self._allocate_slot())
            if may_overwrite and len(cache.reserved_slots) == needed:
                self._spare_own_snapshots(cache)
        return True

    def plan_states(self, chunks: Sequence[Chunk]) -> list[StatePlan]:
        """Choose the slots that each chunk reads and writes, if any, and complete each cache's `sliding_blocks`."""
        if self.needs_snapshots:
            while len(self.snapshots.all) > MAX_SNAPSHOTS:
                self.snapshots.evict()
            if not all(self.reserve_chunk(chunk) for chunk in chunks):
                raise ValueError("a step has more sequences than there are state slots or sliding blocks for")
        return [self._plan(chunk) if self.state_slots else StatePlan(None, []) for chunk in chunks]

    def advance(self, chunks: Sequence[Chunk], plans: Sequence[StatePlan]) -> None:
        for chunk, plan in zip(chunks, plans, strict=True):
            end = chunk.cache.length + len(chunk.ids)
            if self.needs_snapshots:
                self._advance(chunk, plan, end)
            chunk.cache.length = end

    def slot_lengths(self) -> dict[int, int]:
        """For each slot that holds a state, the most tokens of it that a cache or a snapshot needs."""
        lengths: dict[int, int] = {}
        holders: list[HybridCache | Snapshot] = [*self._running, *self.snapshots.all]
        for holder in holders:
            if holder.slot is not None:
                lengths[holder.slot] = max(holder.length, lengths.get(holder.slot, 0))
        return lengths

    def release_all(self) -> None:
        super().release_all()
        self.snapshots = SnapshotStore(self.state_slots, self.sliding_block_count)
        self._slots, self._sliding = self.snapshots.slots, self.snapshots.sliding
        self._running: set[HybridCache] = set()
        """The caches that hold a slot."""

    def check_integrity(self, caches: Sequence[HybridCache]) -> None:
        super().check_integrity(caches)
        self.snapshots.check_integrity(caches)

    def _plan(self, chunk: Chunk) -> StatePlan:
        cache: HybridCache = chunk.cache
        start, end = cache.length, cache.length + len(chunk.ids)
        guessed = [position for position in self.draft_positions(chunk) if position > start]
        # Where no slot was reserved for the end, the cache's own is overwritten.
        slots = dict(zip([*guessed, end], [*cache.reserved_slots, *held_slots(cache.slot)], strict=False))
        for position in self.wanted_positions(chunk):
            if start < position < end and position not in slots and self._slots.obtainable:
                slots[position] = self._allocate_slot()
                cache.reserved_slots.append(slots[position])
        return StatePlan(cache.slot, [(position - start - 1, slots[position]) for position in sorted(slots)])

    def _advance(self, chunk: Chunk, plan: StatePlan, end: int) -> None:
        cache: HybridCache = chunk.cache
        start = cache.length
        slots: dict[int, int | None] = {start + row + 1: slot for row, slot in plan.writes}
        if slots.get(end) != plan.start:
            slots[start] = plan.start
        for position in [*self.wanted_positions(chunk), *self.draft_positions(chunk)]:
            if max(start, 1) <= position <= end and (position in slots or not self.state_slots):
                window = self._window(cache.sliding_blocks, position)
                self.snapshots.add(cache, position, slots.get(position), window, position not in chunk.snapshot_at)
        cache.supersede([position for position in chunk.snapshot_at if start < position <= end])
        self._pin(cache, slots.get(end), self._window(cache.sliding_blocks, end))

    def _first_sliding_block(self, length: int) -> int:
        return max(length + 1 - self.sliding_window, 0) // self.block_size

    def _window(self, blocks: list[int], length: int) -> list[int]:
        """`blocks` with -1 for those that are outside the window of the token at position `length`."""
        first = self._first_sliding_block(length) if blocks else 0
        return [-1] * first + blocks[first : self.blocks_for(length)]

    def _source(self, cache: HybridCache, length: int) -> HybridCache | Snapshot | None:
        """The cache itself or the snapshot from which it can resume at `length`, if there is one."""
        if not cache.is_stored and self._resumes_at(cache, length):
            return cache
        if (exact := cache.snapshots.get(length)) and self._resumes_at(exact, length):
            return exact
        return next((snapshot for snapshot in cache.snapshots.values() if self._resumes_at(snapshot, length)), None)

    def _require_source(self, cache: HybridCache, length: int) -> HybridCache | Snapshot:
        if (source := self._source(cache, length)) is None:
            raise ValueError(f"the cache cannot resume at {length}, but at {self.resumable(cache, length)}")
        return source

    def _resumes_at(self, source: HybridCache | Snapshot, length: int) -> bool:
        if length > source.length:
            return False
        if source.slot is not None and not self.slot_resumes_at(source.slot, source.length, length):
            return False
        first = self._first_sliding_block(length)
        return -1 not in source.sliding_blocks[first : first + 1]

    def _resume(self, cache: HybridCache, source: HybridCache | Snapshot, length: int) -> None:
        if isinstance(source, Snapshot):
            source.last_used = self.snapshots.clock
            source.uses += 1
        self._pin(cache, source.slot, self._window(source.sliding_blocks, length))

    def _pin(self, cache: HybridCache, slot: int | None, sliding_blocks: list[int]) -> None:
        """Give the cache this slot and these sliding blocks, and release those that it had."""
        self._slots.pin(held_slots(slot))
        self._slots.unpin([*held_slots(cache.slot), *cache.reserved_slots])
        cache.slot, cache.reserved_slots = slot, []
        (self._running.discard if slot is None else self._running.add)(cache)
        if sliding_blocks != cache.sliding_blocks:
            self._sliding.pin(held_blocks(sliding_blocks))
            self._sliding.unpin(held_blocks(cache.sliding_blocks))
            cache.sliding_blocks = sliding_blocks

    def _share(self, cache: HybridCache, length: int) -> HybridCache:
        fork: HybridCache = super().fork(cache, length)
        for position, snapshot in cache.snapshots.items():
            if position <= length and not snapshot.is_brief:
                fork.snapshots[position], snapshot.caches[fork] = snapshot, None
        return fork

    def _keep_if_resumable(self, cache: HybridCache, length: int) -> None:
        if length and self.needs_snapshots and (source := self._source(cache, length)):
            self.snapshots.add(cache, length, source.slot, self._window(source.sliding_blocks, length), is_brief=False)

    def _allocate_slot(self) -> int:
        while not self._slots.free and self.snapshots.evict(lambda snapshot: snapshot.slot not in self._slots.pins):
            pass
        return self._slots.allocate()

    def _spare_own_snapshots(self, cache: HybridCache) -> None:
        """Reserve a new slot, to spare the snapshots in the cache's own. If they are the least useful, evict them."""
        assert cache.slot is not None
        while self._slots.holders[cache.slot] > 1:
            if self._slots.free:
                cache.reserved_slots.append(self._slots.allocate())
                return
            self.snapshots.evict(lambda snapshot: snapshot.slot == cache.slot or snapshot.slot not in self._slots.pins)

    def _reserve_sliding(self, cache: HybridCache, length: int) -> bool:
        blocks, sliding = cache.sliding_blocks, self._sliding
        last, filled = divmod(cache.length, self.block_size)
        missing = max(self.blocks_for(length) - len(blocks), 0)
        if missing + (filled > 0 and sliding.pins[blocks[last]] > 1) > sliding.obtainable:
            return False

        def must_copy() -> bool:
            return filled > 0 and sliding.holders[blocks[last]] > 1

        def helps(snapshot: Snapshot) -> bool:
            shares_last = filled > 0 and snapshot.sliding_blocks[last : last + 1] == [blocks[last]]
            return shares_last or any(block not in sliding.pins for block in held_blocks(snapshot.sliding_blocks))

        while missing + must_copy() > len(sliding.free) and self.snapshots.evict(helps):
            pass
        if must_copy():
            shared, blocks[last] = blocks[last], sliding.allocate()
            sliding.unpin([shared])
            self.copy_sliding_block(shared, blocks[last], filled)
        blocks += [sliding.allocate() for _ in range(missing)]
        return True
