"""A set of strings that can also be searched by prefix."""

from bisect import bisect_left
from collections.abc import Iterable


class Phrases:
    """A sorted list in place of a trie: 10,000 phrases are ready in milliseconds, and a look-up is one bisection."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self.whole = frozenset(phrases)
        self._sorted = sorted(self.whole)

    def any_begins_with(self, text: str) -> bool:
        place = bisect_left(self._sorted, text)
        return place < len(self._sorted) and self._sorted[place].startswith(text)
