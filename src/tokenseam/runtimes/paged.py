"""The bookkeeping of a paged cache: fixed-size blocks, shared between sequences and copied on write."""

import heapq
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tokenseam.runtimes.interface import Cache, Runtime
from tokenseam.runtimes.logprobs import log_normalizer


class Allocator:
    """Hands out the numbers of blocks or state slots, and counts the references to each."""

    def __init__(self, count: int, name: str) -> None:
        self.name = name
        self.holders = [0] * count
        # The lowest is used first, so that memory is touched only as far as it was ever needed.
        self.free = list(range(count))

    def allocate(self) -> int:
        number = heapq.heappop(self.free)
        self.holders[number] = 1
        return number

    def hold(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.holders[number] += 1

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.holders[number] -= 1
            if not self.holders[number]:
                heapq.heappush(self.free, number)

    def check_integrity(self, numbers: Iterable[int]) -> None:
        held = Counter(numbers)
        wrong = [number for number, holders in enumerate(self.holders) if held[number] != holders]
        if wrong:
            raise AssertionError(f"{self.name} {wrong[:10]} are leaked or used after their release")
        if sorted(self.free) != [number for number, holders in enumerate(self.holders) if not holders]:
            raise AssertionError(f"the free list is not the {self.name} that nothing holds")


@dataclass(slots=True, eq=False)
class PagedCache:
    blocks: list[int] = field(default_factory=list)
    """The blocks that hold its tokens, then the reserved ones."""
    length: int = 0


class PagedRuntime(Runtime):
    """Manages which blocks each cache holds. A subclass stores their contents and runs the model."""

    log_normalizer = staticmethod(log_normalizer)

    def __init__(self, block_count: int, block_size: int) -> None:
        self.block_count = block_count
        self.block_size = block_size
        self.release_all()

    @abstractmethod
    def copy_block(self, source: int, target: int, tokens: int) -> None: ...

    @property
    def capacity(self) -> int:
        return self.block_count * self.block_size

    @property
    def free_tokens(self) -> int:
        return len(self._blocks.free) * self.block_size

    def blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

    def new_cache(self) -> Cache:
        return PagedCache()

    def tokens_needed(self, lengths: Iterable[tuple[Cache, int]]) -> int:
        shared: set[int] = set()
        own = 0
        for cache, length in lengths:
            # Full blocks may be shared. A cache needs the rest to itself, since it writes to them.
            full = cache.length // self.block_size
            shared.update(cache.blocks[:full])
            own += self.blocks_for(length) - full
        return (len(shared) + own) * self.block_size

    def reserve(self, cache: Cache, length: int) -> bool:
        last, filled = divmod(cache.length, self.block_size)
        must_copy = filled > 0 and self._blocks.holders[cache.blocks[last]] > 1
        missing = max(self.blocks_for(length) - len(cache.blocks), 0)
        if missing + must_copy > len(self._blocks.free):
            return False
        if must_copy:
            shared, cache.blocks[last] = cache.blocks[last], self._blocks.allocate()
            self._blocks.release([shared])
            self.copy_block(shared, cache.blocks[last], filled)
        cache.blocks += [self._blocks.allocate() for _ in range(missing)]
        return True

    def fork(self, cache: Cache, length: int) -> Cache:
        fork = self.new_cache()
        fork.blocks, fork.length = cache.blocks[: self.blocks_for(length)], length
        self._blocks.hold(fork.blocks)
        return fork

    def truncate(self, cache: Cache, length: int) -> None:
        cache.length = length
        self._blocks.release(cache.blocks[self.blocks_for(length) :])
        del cache.blocks[self.blocks_for(length) :]

    def release(self, cache: Cache) -> None:
        self.truncate(cache, 0)

    def release_all(self) -> None:
        self._blocks = Allocator(self.block_count, "blocks")

    def check_integrity(self, caches: Sequence[Cache]) -> None:
        self._blocks.check_integrity(block for cache in caches for block in cache.blocks)
