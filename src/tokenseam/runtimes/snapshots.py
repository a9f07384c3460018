"""Saved states of recurrent and sliding-window layers, from which a cache can resume, and their eviction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tokenseam.runtimes.paged import Allocator, PagedCache

# A state is far less likely to be needed once its sequence saves another this many tokens further on.
_SUPERSEDING_TOKENS = 16
_SUPERSEDED_PENALTY = 4


@dataclass(slots=True, eq=False)
class HybridCache(PagedCache):
    slot: int | None = None
    """The slot that holds the state after its last token."""
    sliding_blocks: list[int] = field(default_factory=list)
    """Indexed like `blocks`, with -1 for those that have left the window."""
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    """By position."""
    reserved_slots: list[int] = field(default_factory=list)
    is_stored: bool = False
    """A stored cache never runs, and has slots and sliding blocks only through its snapshots."""

    def supersede(self, positions: list[int]) -> None:
        newest = max((position for position in positions if position in self.snapshots), default=0)
        for snapshot in self.snapshots.values():
            snapshot.is_superseded |= snapshot.length < newest - _SUPERSEDING_TOKENS


@dataclass(slots=True, eq=False)
class Snapshot:
    length: int
    slot: int | None
    sliding_blocks: list[int]
    is_brief: bool
    """Whether it serves only its own cache's rewinds, so that forks do not inherit it."""
    last_used: int
    caches: dict[HybridCache, None]
    uses: int = 0
    is_superseded: bool = False


class PinningAllocator(Allocator):
    """A running cache pins what it holds. What only snapshots hold can be freed by evicting them."""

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
        self.check_integrity([*pinned, *kept])
        if self.pins != Counter(pinned):
            raise AssertionError(f"the pinned {self.name} are not those of the running caches")


class SnapshotStore:
    """All snapshots of a runtime, and the state slots and sliding blocks that they share with running caches."""

    def __init__(self, slot_count: int, sliding_block_count: int) -> None:
        self.slots = PinningAllocator(slot_count, "state slots")
        self.sliding = PinningAllocator(sliding_block_count, "sliding blocks")
        self.all: dict[Snapshot, None] = {}
        self.clock = 0
        """The usefulness of the last snapshot that was evicted."""

    def add(self, cache: HybridCache, length: int, slot: int | None, sliding_blocks: list[int], is_brief: bool) -> None:
        if length in cache.snapshots:
            cache.snapshots[length].is_brief &= is_brief
            return
        snapshot = Snapshot(length, slot, sliding_blocks, is_brief, self.clock, {cache: None})
        cache.snapshots[length], self.all[snapshot] = snapshot, None
        self.slots.hold(held_slots(slot))
        self.sliding.hold(held_blocks(sliding_blocks))

    def remove(self, cache: HybridCache, position: int) -> None:
        snapshot = cache.snapshots.pop(position)
        del snapshot.caches[cache]
        if not snapshot.caches:
            del self.all[snapshot]
            self.slots.release(held_slots(snapshot.slot))
            self.sliding.release(held_blocks(snapshot.sliding_blocks))

    def evict(self, helps: Callable[[Snapshot], bool] = lambda _: True) -> bool:
        """Evict the least useful snapshot whose eviction `helps`, or return False if there is none."""
        victim = min(filter(helps, self.all), key=_usefulness, default=None)
        if victim is None:
            return False
        self.clock = max(self.clock, _usefulness(victim))
        for cache in list(victim.caches):
            self.remove(cache, victim.length)
        return True

    def check_integrity(self, caches: Sequence[HybridCache]) -> None:
        links = {(cache, snapshot) for cache in caches for snapshot in cache.snapshots.values()}
        known = {(cache, snapshot) for snapshot in self.all for cache in snapshot.caches}
        if links != known or not all(snapshot.caches for snapshot in self.all):
            raise AssertionError("snapshots are leaked or used after their eviction")
        if any(snapshot.length > cache.length for cache, snapshot in links):
            raise AssertionError("a cache has a snapshot beyond its end")
        self.slots.check_holders(
            [slot for cache in caches for slot in [*held_slots(cache.slot), *cache.reserved_slots]],
            (slot for snapshot in self.all for slot in held_slots(snapshot.slot)),
        )
        self.sliding.check_holders(
            [block for cache in caches for block in held_blocks(cache.sliding_blocks)],
            (block for snapshot in self.all for block in held_blocks(snapshot.sliding_blocks)),
        )


def _usefulness(snapshot: Snapshot) -> int:
    """As in GreedyDual: when it was last used, plus a credit that grows with the tokens that it saves replaying."""
    positions = next(iter(snapshot.caches)).snapshots
    earlier = max((position for position in positions if position < snapshot.length), default=0)
    # An earlier turn of a chat is seldom resumed, unless several requests have already shared it.
    penalty = _SUPERSEDED_PENALTY if snapshot.is_superseded and snapshot.uses < 2 else 0
    return snapshot.last_used + max((snapshot.length - earlier).bit_length() - penalty, 0)


def held_slots(slot: int | None) -> list[int]:
    return [] if slot is None else [slot]


def held_blocks(sliding_blocks: list[int]) -> list[int]:
    return sliding_blocks[sliding_blocks.count(-1) :]
