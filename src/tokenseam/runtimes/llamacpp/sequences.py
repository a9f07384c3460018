"""Lends llama.cpp's few sequences to the engine's many caches.

A sequence is known by the ids that it has run, and outlives its cache until its number or its cells are needed. A
cache without one starts from the sequence that can give it most, and replays the rest. The same serves where a sequence
cannot be cut: in a recurrent model, and behind a sliding window.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenseam.runtimes.interface import Logits
from tokenseam.runtimes.llamacpp.context import Context, Ids, Run
from tokenseam.runtimes.paged import PagedCache


class NoRoomError(Exception):
    """The sequences in use do not fit together. Fewer of them will."""


@dataclass(slots=True, eq=False)
class Slot:
    number: int
    ids: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    owner: PagedCache | None = None


class Sequences:
    def __init__(self, context: Context) -> None:
        self._context = context
        # Elsewhere, a sequence that grows can no longer give the start that it was.
        self._keeps_past = not context.is_recurrent and not context.sliding_window
        self.replayed_tokens = 0
        self.clear()

    def clear(self) -> None:
        self._context.clear()
        self._free = list(reversed(range(self._context.sequences)))
        self._owned: dict[PagedCache, Slot] = {}
        self._slots: OrderedDict[Slot, None] = OrderedDict()
        """The least recently used first."""

    def own(self, cache: PagedCache) -> Slot | None:
        """The sequence that the cache last ran in, if it can go on from there."""
        slot = self._owned.get(cache)
        if slot is None or not self._can_give(slot, cache.length):
            return None
        if cache.length < len(slot.ids):
            self._context.cut(slot.number, cache.length)
            slot.ids = slot.ids[: cache.length]
        return slot

    def lend(self, cache: PagedCache, past: Ids, in_use: Collection[Slot]) -> Slot:
        """A sequence of exactly `past`."""
        self.disown(cache)
        slot, length = self._best_start(past)
        if slot is None or length < len(past):
            slot = self._copy(slot, length, in_use)
            for start in range(length, len(past), self._context.batch_size):
                ids = past[start : start + self._context.batch_size]
                self.extend([(slot, ids, ())], in_use)
                self.replayed_tokens += len(ids)
        if slot.owner or len(slot.ids) > len(past) or (len(past) and not self._keeps_past):
            slot = self._copy(slot, len(past), in_use)
        slot.owner, self._owned[cache] = cache, slot
        return slot

    def disown(self, cache: PagedCache) -> None:
        if slot := self._owned.pop(cache, None):
            slot.owner = None

    def extend(self, growths: Sequence[tuple[Slot, Ids, Sequence[int]]], in_use: Collection[Slot] = ()) -> Logits:
        """Run new ids in each slot, and answer the logits of the given rows."""
        runs = [Run(slot.number, len(slot.ids), ids, rows) for slot, ids, rows in growths]
        spared = {*in_use, *(slot for slot, _, _ in growths)}
        while (logits := self._context.decode(runs)) is None:
            self._evict(spared)
        for slot, ids, _ in growths:
            slot.ids = np.concatenate([slot.ids, ids])
            self._slots.move_to_end(slot)
        return logits

    def check_integrity(self, caches: Collection[PagedCache]) -> None:
        if not self._owned.keys() <= set(caches):
            raise AssertionError("a cache that is gone still owns a sequence")
        lengths = dict.fromkeys(self._free, 0) | {slot.number: len(slot.ids) for slot in self._slots}
        if lengths != {number: self._context.span(number).stop for number in range(self._context.sequences)}:
            raise AssertionError("llama.cpp's sequences are not the ones that were lent")

    def _best_start(self, past: Ids) -> tuple[Slot | None, int]:
        best, most = None, 0
        for slot in reversed(self._slots):
            if most == len(past):
                break
            end = min(len(slot.ids), len(past))
            if end > most and slot.ids[most] == past[most]:
                differs = slot.ids[:end] != past[:end]
                length = int(differs.argmax()) if differs.any() else end
                if length > most and self._can_give(slot, length):
                    best, most = slot, length
        return best, most

    def _can_give(self, slot: Slot, length: int) -> bool:
        if length == len(slot.ids):
            return True
        needed = max(length + 1 - self._context.sliding_window, 0) if self._context.sliding_window else 0
        return not self._context.is_recurrent and self._context.span(slot.number).start <= needed

    def _copy(self, source: Slot | None, length: int, in_use: Collection[Slot]) -> Slot:
        if not self._free:
            self._evict({*in_use, source})
        slot = Slot(self._free.pop())
        if source:
            self._context.copy(source.number, slot.number, length if length < len(source.ids) else None)
            slot.ids = source.ids[:length]
            self._slots.move_to_end(source)
        self._slots[slot] = None
        return slot

    def _evict(self, spared: Collection[Slot | None]) -> None:
        """Those that a cache is running in go last."""
        candidates = [slot for slot in self._slots if slot not in spared]
        if not candidates:
            raise NoRoomError
        slot = next((slot for slot in candidates if slot.owner is None), candidates[0])
        if slot.owner:
            self.disown(slot.owner)
        self._context.cut(slot.number, 0)
        del self._slots[slot]
        self._free.append(slot.number)
