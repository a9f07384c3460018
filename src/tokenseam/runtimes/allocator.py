"""Hands out the numbers of blocks or state slots, and counts the references to each."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence


class Allocator:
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
