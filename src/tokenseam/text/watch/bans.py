"""Finds banned words and phrases in text that arrives in pieces.

Positions count characters from the start of the output, so the prompt's are negative.
"""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from tokenseam.errors import TokenseamError
from tokenseam.text.watch.phrases import Phrases

MAX_PHRASE_LENGTH = 256

# The right single quote and Unicode's hyphens match their ASCII forms, since writers use either.
_PLAIN_PUNCTUATION = str.maketrans("\u2019\u2010\u2011", "'--")

_LETTER, _MARK, _SPACE, _OTHER = range(4)
# Line breaking's "complex context" class is Thai, Lao, Khmer, Myanmar and their relatives.
_UNSPACED = (
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{sc=Bopomofo}\p{sc=Yi}"
    r"\p{sc=Tibetan}\p{sc=Javanese}\p{sc=Balinese}\p{lb=SA}]"
)


@lru_cache(maxsize=1 << 14)
def _kind_of(character: str) -> int:
    """A character's class for word boundaries. Only scripts that are written with spaces form words."""
    if character.isspace():
        return _SPACE
    if character.isascii():
        return _LETTER if character.isalnum() else _OTHER
    import regex

    if regex.match(r"(?!\p{Variation_Selector})\p{M}", character):
        return _MARK
    return _LETTER if character.isalnum() and not regex.match(_UNSPACED, character) else _OTHER


class TextSpan(NamedTuple):
    start: int
    end: int


class BanScan(NamedTuple):
    """The search's state after the text so far."""

    partials: tuple[tuple[int, str], ...] = ()
    """The start and text of each suffix that begins a phrase, earliest first."""
    last_kind: int = _OTHER
    at_end: TextSpan | None = None
    """A match that counts unless the word goes on."""
    match: TextSpan | None = None
    """The first match that counts. Nothing after it is read."""

    def at_word_start(self) -> "BanScan":
        """The same state, but a match may begin at the next character even if that follows a letter."""
        return self._replace(last_kind=_OTHER) if self.last_kind == _LETTER else self


class Bans:
    def __init__(self, phrases: Iterable[str], ignore_case: bool, match_inside: bool) -> None:
        self._ignore_case, self._match_inside = ignore_case, match_inside
        spellings = set()
        for phrase in phrases:
            if len(phrase) > MAX_PHRASE_LENGTH:
                raise TokenseamError(
                    f"the bad_words entry that begins {phrase[:20]!r} is longer than {MAX_PHRASE_LENGTH} characters: "
                    "ban a part of it"
                )
            spaced = " ".join(phrase.split()).translate(_PLAIN_PUNCTUATION)
            spellings.add(spaced)
            if not spaced.isascii():
                # An accent may be a part of its letter or a character of its own.
                spellings |= {unicodedata.normalize("NFC", spaced), unicodedata.normalize("NFD", spaced)}
        self._phrases = Phrases(map(str.casefold, spellings) if ignore_case else spellings)
        self.longest = max(map(len, self._phrases.whole))

    def after_prompt(self, ending: str) -> BanScan:
        """The state after the prompt. A match may begin in it, and the output's start is a word boundary too."""
        scan = self.feed(BanScan(), ending, -len(ending))
        return BanScan(scan.partials, scan.last_kind).at_word_start()

    def feed(self, scan: BanScan, text: str, position: int) -> BanScan:
        """Read `text`, which starts at `position`."""
        if scan.match:
            return scan
        partials, last_kind, at_end, _ = scan
        for start, written in enumerate(text.translate(_PLAIN_PUNCTUATION), position):
            for character in written.casefold() if self._ignore_case else written:
                kind = _kind_of(character)
                if kind == _MARK:
                    kind = _LETTER if last_kind == _LETTER else _OTHER
                elif kind == _SPACE:
                    if last_kind == _SPACE:
                        continue
                    character = " "
                if at_end and kind != _LETTER:
                    return BanScan(match=at_end)
                if self._match_inside or kind != _LETTER or last_kind != _LETTER:
                    partials += ((start, ""),)
                last_kind = kind
                if partials:
                    partials, at_end = self._extend(partials, character, start + 1)
                    if at_end and (self._match_inside or kind != _LETTER):
                        return BanScan(match=at_end)
        return BanScan(partials, last_kind, at_end)

    def _extend(
        self, partials: tuple[tuple[int, str], ...], character: str, end: int
    ) -> tuple[tuple[tuple[int, str], ...], TextSpan | None]:
        """The partial matches that `character` continues, and the longest that it completes within the output."""
        alive, complete = [], None
        for start, text in partials:
            text += character
            if self._phrases.any_begins_with(text):
                alive.append((start, text))
                if not complete and end > 0 and text in self._phrases.whole:
                    complete = TextSpan(start, end)
        return tuple(alive), complete
