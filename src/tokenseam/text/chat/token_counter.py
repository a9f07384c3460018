"""Counts a text's tokens word by word, which is quicker than encoding it, since most words have been seen before."""

import re
from collections.abc import Callable, Iterable

_MAX_WORDS, _MAX_WORD_BYTES = 2**17, 64
_WORD_BEFORE = b"a"
_LAST_WHITESPACE = 0x3000


class TokenCounter(dict[bytes, int]):
    """Holds the number of tokens that a space and a word add to a text."""

    def __init__(self, encode: Callable[[str], list[int]], tokens: Iterable[bytes], markers: Iterable[str]) -> None:
        self._encode = encode
        # A text is cut only at spaces that no token can span. A marker may strip all whitespace after it.
        whitespace = filter(str.isspace, map(chr, range(_LAST_WHITESPACE + 1)))
        joining = {each.encode()[-1] for each in (*whitespace, *markers)}
        joining.update(piece[-1] for token in tokens for piece in token.split(b" ")[:-1] if piece)
        if _WORD_BEFORE[0] in joining:
            joining = set(range(256))
        self._cuts = re.compile(b" (?<=[^%s] )" % re.escape(bytes(sorted(joining))))
        self._before = self._encoded_length(_WORD_BEFORE)

    def count(self, text: str) -> int:
        first, *words = self._cuts.split(text.encode(errors="surrogatepass"))
        return self._encoded_length(first) + sum(map(self.__getitem__, words))

    def __missing__(self, word: bytes) -> int:
        count = self._encoded_length(_WORD_BEFORE + b" " + word) - self._before
        if len(self) >= _MAX_WORDS:
            self.clear()
        if len(word) <= _MAX_WORD_BYTES:
            self[word] = count
        return count

    def _encoded_length(self, text: bytes) -> int:
        return len(self._encode(text.decode(errors="surrogatepass")))
