"""The bookkeeping of a paged cache: fixed-size blocks, shared between sequences and copied on write."""

import heapq
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class PagedCache:
    blocks: list[int] = field(default_factory=list)
    """Those that hold its tokens, then those reserved."""
    length: int = 0


class BlockPool(ABC):
    """The cache half of a runtime. The other half owns the blocks' contents."""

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
        return len(self._free) * self.block_size

    def blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

    def new_cache(self) -> PagedCache:
        return PagedCache()

    def reserve(self, cache: PagedCache, length: int) -> bool:
        last, filled = divmod(cache.length, self.block_size)
        must_copy = filled > 0 and self._holders[cache.blocks[last]] > 1
        missing = max(self.blocks_for(length) - len(cache.blocks), 0)
        if missing + must_copy > len(self._free):
            return False
        if must_copy:
            shared, cache.blocks[last] = cache.blocks[last], self._allocate()
            self._holders[shared] -= 1
            self.copy_block(shared, cache.blocks[last], filled)
        cache.blocks += [self._allocate() for _ in range(missing)]
        return True

    def fork(self, cache: PagedCache, length: int) -> PagedCache:
        blocks = cache.blocks[: self.blocks_for(length)]
        for block in blocks:
            self._holders[block] += 1
        return PagedCache(blocks, length)

    def truncate(self, cache: PagedCache, length: int) -> None:
        cache.length = length
        while len(cache.blocks) > self.blocks_for(length):
            block = cache.blocks.pop()
            self._holders[block] -= 1
            if not self._holders[block]:
                heapq.heappush(self._free, block)

    def release(self, cache: PagedCache) -> None:
        self.truncate(cache, 0)

    def release_all(self) -> None:
        self._holders = [0] * self.block_count
        # The lowest free block is used first, so that memory is touched only as far as it was ever needed.
        self._free = list(range(self.block_count))

    def check_integrity(self, caches: Sequence[PagedCache]) -> None:
        held = Counter(block for cache in caches for block in cache.blocks)
        wrong = [block for block, holders in enumerate(self._holders) if held[block] != holders]
        if wrong:
            raise AssertionError(f"blocks {wrong[:10]} are leaked or used after their release")
        if sorted(self._free) != [block for block in range(self.block_count) if not held[block]]:
            raise AssertionError("the free list is not the blocks that no cache holds")

    def _allocate(self) -> int:
        block = heapq.heappop(self._free)
        self._holders[block] = 1
        return block
