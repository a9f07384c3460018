"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Iterable

from tokenseam.text.watch.phrases import Phrases


class StopStrings:
    def __init__(self, stops: Iterable[str]) -> None:
        self._phrases = Phrases(stops)
        self._first_characters = frozenset(stop[0] for stop in self._phrases.whole)
        self._lengths_by_last_character: dict[str, list[int]] = {}
        for last, length in sorted({(stop[-1], len(stop)) for stop in self._phrases.whole}, reverse=True):
            self._lengths_by_last_character.setdefault(last, []).append(length)

    def __contains__(self, text: str) -> bool:
        return text in self._phrases.whole

    def scan(self, partial: str, text: str, exempt: int) -> tuple[str, tuple[str, int] | None]:
        """Read `text`, which follows `partial`, the longest ending so far that begins a stop string.

        Returns the new such ending, and the match, if any, with how far into `text` it ends. A match that ends within
        the first `exempt` characters does not count. The first to end wins, then the longest, so that the cut does
        not depend on how the text was tokenized.
        """
        if not partial and self._first_characters.isdisjoint(text):
            return "", None
        for end, character in enumerate(text, 1):
            partial += character
            while partial and not self._phrases.any_begins_with(partial):
                partial = partial[1:]
            if partial and end > exempt:
                for length in self._lengths_by_last_character.get(character, ()):
                    if length <= len(partial) and partial[-length:] in self._phrases.whole:
                        return "", (partial[-length:], end)
        return partial, None
