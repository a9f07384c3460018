"""The bookkeeping for layers that do not keep every token: recurrent states in slots, and sliding windows in blocks.

A cache holds what it needs to go on from its end. To go on from an earlier position it needs a snapshot, which shares
that position's slot and sliding blocks. Snapshots are evicted for room, and what a running cache holds never is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.paged import Allocator, BlockPool, PagedCache

MAX_SNAPSHOTS = 1024
# A state is far less likely to be needed once its sequence keeps another this many tokens further on.
_SUPERSEDING_TOKENS = 16
_SUPERSEDED_PENALTY = 4


@dataclass(slots=True, eq=False)
class HybridCache(PagedCache):
    slot: int | None = None
    """Of the state after its last token."""
    sliding_blocks: list[int] = field(default_factory=list)
    """Indexed like `blocks`, with -1 for those that have left the window."""
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    """By position."""
    reserved_slots: list[int] = field(default_factory=list)
    is_stored: bool = False
    """A stored cache never runs, and has slots and sliding blocks only through its snapshots."""


@dataclass(slots=True, eq=False)
class Snapshot:
    length: int
    slot: int | None
    sliding_blocks: list[int]
    is_brief: bool
    """Whether it serves only its own cache's rewinds."""
    last_used: int
    caches: dict[HybridCache, None]
    uses: int = 0
    is_superseded: bool = False


class StatePlan(NamedTuple):
    start: int | None
    """The slot to read, or None to start from zeros."""
    writes: list[tuple[int, int]]
    """The (row, slot) after which the state is written, by row. Only the last row's slot may be `start`."""


class PinningAllocator(Allocator):
    """Also counts the holders that are running caches, since only snapshots can be made to let go."""

    def __init__(self, count: int, name: str) -> None:
        super().__init__(count, name)
        self.pins: Counter[int] = Counter()

    @property
    def obtainable(self) -> int:
        return len(self.holders) - len(self.pins)

    def allocate(self) -> int:
        number = super().allocate()
        self.pins[number] = 1
        return number

    def pin(self, numbers: Sequence[int]) -> None:
        self.hold(numbers)
        self.pins.update(numbers)

    def unpin(self, numbers: Sequence[int]) -> None:
        self.release(numbers)
        for number in numbers:
            self.pins[number] -= 1
            if not self.pins[number]:
                del self.pins[number]

    def check_holders(self, pinned: list[int], kept: Iterable[int]) -> None:
        self.check_integrity(chain(pinned, kept))
        if self.pins != Counter(pinned):
            raise AssertionError(f"the pinned {self.name} are not those of the running caches")


class HybridPool(BlockPool):
    """A runtime's `forward` calls `plan_states`, runs the model, and calls `advance`.

    A token in a sliding layer sees `sliding_window` tokens, itself included. A runtime that `splits_chunks` pays
    a pass for each state that it keeps. It keeps only the one before a chunk with guesses, and accepted ones run again.
    """

    _clock: int
    """The usefulness of the last snapshot that was evicted."""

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
        self.resumes_anywhere = not state_slots and not sliding_block_count
        # A fork needs one to read and one to write, and afterwards the other half is left for snapshots.
        for count in filter(None, (state_slots, sliding_block_count)):
            self.max_sequences = min(self.max_sequences, max(count // 2, 1))
        if state_slots and not splits_chunks:
            self.max_guesses = max(state_slots // 3, 1)
        super().__init__(block_count, block_size)

    def copy_sliding_block(self, source: int, target: int, tokens: int) -> None:
        raise NotImplementedError

    def slot_resumes_at(self, slot: int, slot_length: int, length: int) -> bool:
        """Whether a slot that has seen `slot_length` tokens can go on after the first `length` of them."""
        return length == slot_length

    def guess_positions(self, chunk: Chunk) -> Sequence[int]:
        """Where the state must be kept for a chunk's guesses."""
        end = chunk.cache.length + len(chunk.ids)
        return [chunk.cache.length] if chunk.guesses and self._splits_chunks else range(end - chunk.guesses, end)

    def wanted_positions(self, chunk: Chunk) -> list[int]:
        """Where else it is worth keeping, the most useful first."""
        return [*sorted(chunk.keep, reverse=True), *chunk.keep_recent]

    def new_cache(self) -> HybridCache:
        return HybridCache()

    def resumable(self, cache: HybridCache, length: int) -> int:
        if self.resumes_anywhere or self._source(cache, length):
            return length
        earlier = (each for each in cache.snapshots.values() if each.length < length)
        return max((each.length for each in earlier if self._resumes_at(each, each.length)), default=0)

    def kept_positions(self, cache: HybridCache) -> list[int]:
        return [position for position, snapshot in cache.snapshots.items() if not snapshot.is_brief]

    def fork(self, cache: HybridCache, length: int) -> HybridCache:
        if self.resumes_anywhere or not length:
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
        if not self.resumes_anywhere:
            if cache.is_stored:
                self._keep_if_resumable(cache, length)
            else:
                self._resume(cache, self._require_source(cache, length) if length else HybridCache(), length)
            for position in [position for position in cache.snapshots if position > length]:
                self._forget(cache, position)
        super().truncate(cache, length)

    def reserve_chunk(self, chunk: Chunk) -> bool:
        cache: HybridCache = chunk.cache
        for position, snapshot in list(cache.snapshots.items()):
            if snapshot.is_brief and position not in chunk.keep_recent:
                self._forget(cache, position)
        guessed = self.guess_positions(chunk)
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
        """Also completes each cache's `sliding_blocks`. Without state slots, a plan has no writes."""
        if not self.resumes_anywhere:
            while len(self._snapshots) > MAX_SNAPSHOTS:
                self.evict_snapshot()
            if not all(self.reserve_chunk(chunk) for chunk in chunks):
                raise ValueError("a step has more sequences than there are state slots or sliding blocks for")
        return [self._plan(chunk) if self.state_slots else StatePlan(None, []) for chunk in chunks]

    def advance(self, chunks: Sequence[Chunk], plans: Sequence[StatePlan]) -> None:
        for chunk, plan in zip(chunks, plans, strict=True):
            end = chunk.cache.length + len(chunk.ids)
            if not self.resumes_anywhere:
                self._advance(chunk, plan, end)
            chunk.cache.length = end

    def slot_lengths(self) -> dict[int, int]:
        """For each slot that holds a state, the most tokens of it that a cache or a snapshot needs."""
        lengths: dict[int, int] = {}
        holders: list[HybridCache | Snapshot] = [*self._running, *self._snapshots]
        for holder in holders:
            if holder.slot is not None:
                lengths[holder.slot] = max(holder.length, lengths.get(holder.slot, 0))
        return lengths

    def evict_snapshot(self, helps: Callable[[Snapshot], bool] = lambda _: True) -> bool:
        """Evict the least useful of those whose eviction `helps`, or answer False if there is none."""
        victim = min(filter(helps, self._snapshots), key=_usefulness, default=None)
        if victim is None:
            return False
        self._clock = max(self._clock, _usefulness(victim))
        for cache in list(victim.caches):
            self._forget(cache, victim.length)
        return True

    def release_all(self) -> None:
        super().release_all()
        self._slots = PinningAllocator(self.state_slots, "state slots")
        self._sliding = PinningAllocator(self.sliding_block_count, "sliding blocks")
        self._snapshots: dict[Snapshot, None] = {}
        self._running: set[HybridCache] = set()
        """The caches that hold a slot."""
        self._clock = 0

    def check_integrity(self, caches: Sequence[HybridCache]) -> None:
        super().check_integrity(caches)
        links = {(cache, snapshot) for cache in caches for snapshot in cache.snapshots.values()}
        known = {(cache, snapshot) for snapshot in self._snapshots for cache in snapshot.caches}
        if links != known or not all(snapshot.caches for snapshot in self._snapshots):
            raise AssertionError("snapshots are leaked or used after their eviction")
        if any(snapshot.length > cache.length for cache, snapshot in links):
            raise AssertionError("a cache has a snapshot beyond its end")
        self._slots.check_holders(
            [slot for cache in caches for slot in [*_slots(cache.slot), *cache.reserved_slots]],
            (slot for snapshot in self._snapshots for slot in _slots(snapshot.slot)),
        )
        self._sliding.check_holders(
            [block for cache in caches for block in _held(cache.sliding_blocks)],
            (block for snapshot in self._snapshots for block in _held(snapshot.sliding_blocks)),
        )

    def _plan(self, chunk: Chunk) -> StatePlan:
        cache: HybridCache = chunk.cache
        start, end = cache.length, cache.length + len(chunk.ids)
        guessed = [position for position in self.guess_positions(chunk) if position > start]
        # Where no slot was reserved for the end, the cache's own is overwritten.
        slots = dict(zip([*guessed, end], [*cache.reserved_slots, *_slots(cache.slot)], strict=False))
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
        for position in [*self.wanted_positions(chunk), *self.guess_positions(chunk)]:
            if max(start, 1) <= position <= end and (position in slots or not self.state_slots):
                self._keep(cache, position, slots.get(position), cache.sliding_blocks, position not in chunk.keep)
        if kept := [position for position in chunk.keep if start < position <= end and position in cache.snapshots]:
            for snapshot in cache.snapshots.values():
                snapshot.is_superseded |= snapshot.length < max(kept) - _SUPERSEDING_TOKENS
        self._pin(cache, slots.get(end), self._window(cache.sliding_blocks, end))

    def _first_sliding_block(self, length: int) -> int:
        return max(length + 1 - self.sliding_window, 0) // self.block_size

    def _window(self, blocks: list[int], length: int) -> list[int]:
        """Only those that the token after `length` others sees."""
        first = self._first_sliding_block(length) if blocks else 0
        return [-1] * first + blocks[first : self.blocks_for(length)]

    def _source(self, cache: HybridCache, length: int) -> HybridCache | Snapshot | None:
        """What has the state and the sliding blocks with which the cache can go on from `length`."""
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
            source.last_used = self._clock
            source.uses += 1
        self._pin(cache, source.slot, self._window(source.sliding_blocks, length))

    def _pin(self, cache: HybridCache, slot: int | None, sliding_blocks: list[int]) -> None:
        """Replace all that the cache runs on."""
        self._slots.pin(_slots(slot))
        self._slots.unpin([*_slots(cache.slot), *cache.reserved_slots])
        cache.slot, cache.reserved_slots = slot, []
        (self._running.discard if slot is None else self._running.add)(cache)
        if sliding_blocks != cache.sliding_blocks:
            self._sliding.pin(_held(sliding_blocks))
            self._sliding.unpin(_held(cache.sliding_blocks))
            cache.sliding_blocks = sliding_blocks

    def _share(self, cache: HybridCache, length: int) -> HybridCache:
        fork: HybridCache = super().fork(cache, length)
        for position, snapshot in cache.snapshots.items():
            if position <= length and not snapshot.is_brief:
                fork.snapshots[position], snapshot.caches[fork] = snapshot, None
        return fork

    def _keep_if_resumable(self, cache: HybridCache, length: int) -> None:
        if length and not self.resumes_anywhere and (source := self._source(cache, length)):
            self._keep(cache, length, source.slot, source.sliding_blocks, is_brief=False)

    def _keep(self, cache: HybridCache, length: int, slot: int | None, blocks: list[int], is_brief: bool) -> None:
        if length in cache.snapshots:
            cache.snapshots[length].is_brief &= is_brief
            return
        snapshot = Snapshot(length, slot, self._window(blocks, length), is_brief, self._clock, {cache: None})
        cache.snapshots[length], self._snapshots[snapshot] = snapshot, None
        self._slots.hold(_slots(slot))
        self._sliding.hold(_held(snapshot.sliding_blocks))

    def _forget(self, cache: HybridCache, position: int) -> None:
        snapshot = cache.snapshots.pop(position)
        del snapshot.caches[cache]
        if not snapshot.caches:
            del self._snapshots[snapshot]
            self._slots.release(_slots(snapshot.slot))
            self._sliding.release(_held(snapshot.sliding_blocks))

    def _allocate_slot(self) -> int:
        while not self._slots.free and self.evict_snapshot(lambda snapshot: snapshot.slot not in self._slots.pins):
            pass
        return self._slots.allocate()

    def _spare_own_snapshots(self, cache: HybridCache) -> None:
        """Reserve another slot than the cache's own, unless the snapshots that share it are the least useful."""
        assert cache.slot is not None
        while self._slots.holders[cache.slot] > 1:
            if self._slots.free:
                cache.reserved_slots.append(self._slots.allocate())
                return
            self.evict_snapshot(lambda snapshot: snapshot.slot == cache.slot or snapshot.slot not in self._slots.pins)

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
            return shares_last or any(block not in sliding.pins for block in _held(snapshot.sliding_blocks))

        while missing + must_copy() > len(sliding.free) and self.evict_snapshot(helps):
            pass
        if must_copy():
            shared, blocks[last] = blocks[last], sliding.allocate()
            sliding.unpin([shared])
            self.copy_sliding_block(shared, blocks[last], filled)
        blocks += [sliding.allocate() for _ in range(missing)]
        return True


def _usefulness(snapshot: Snapshot) -> int:
    """As in GreedyDual: when it was last used, plus a credit that grows with the tokens that it saves replaying."""
    positions = next(iter(snapshot.caches)).snapshots
    earlier = max((position for position in positions if position < snapshot.length), default=0)
    # A chat leaves each turn's state behind, and a prefix that several have used will be used again.
    penalty = _SUPERSEDED_PENALTY if snapshot.is_superseded and snapshot.uses < 2 else 0
    return snapshot.last_used + max((snapshot.length - earlier).bit_length() - penalty, 0)


def _slots(slot: int | None) -> list[int]:
    return [] if slot is None else [slot]


def _held(sliding_blocks: list[int]) -> list[int]:
    return sliding_blocks[sliding_blocks.count(-1) :]
