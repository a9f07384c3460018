"""Counts a text's tokens word by word, which is quicker than encoding it, since most words have been seen before."""

import re
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, filterfalse, pairwise

_MAX_WORDS, _MAX_BYTES = 2**18, 2**22
_WORD_BEFORE = b"a"
_LAST_WHITESPACE = 0x3000


class TokenCounter:
    def __init__(self, encode: Callable[[str], list[int]], tokens: Sequence[bytes], markers: Iterable[str]) -> None:
        self._encode, self._tokens = encode, tokens
        # A text is cut only at spaces that no token can span. A marker may strip all whitespace after it.
        whitespace = filter(str.isspace, map(chr, range(_LAST_WHITESPACE + 1)))
        joining = {each.encode()[-1] for each in (*whitespace, *markers)}
        joining.update(piece[-1] for token in tokens for piece in token.split(b" ")[:-1] if piece)
        if _WORD_BEFORE[0] in joining:
            joining = set(range(256))
        self._cuts = re.compile(b" (?<=[^%s] )" % re.escape(bytes(sorted(joining))))
        self._ids_before = len(self._ids(_WORD_BEFORE))
        self._counts: dict[bytes, int] = {}
        """How many tokens a space and each word add to a text."""
        self._bytes_held = 0

    def count(self, text: str) -> int:
        first, *words = self._cuts.split(text.encode(errors="surrogatepass"))
        if len(self._counts) > _MAX_WORDS or self._bytes_held > _MAX_BYTES:
            self._counts, self._bytes_held = {}, 0
        counts = self._counts  # Another thread may replace it.
        if new := list(dict.fromkeys(filterfalse(counts.__contains__, words))):
            counts.update(zip(new, self._counted(new), strict=True))
            self._bytes_held += sum(map(len, new))
        return len(self._ids(first)) + sum(map(counts.__getitem__, words))

    def _counted(self, words: list[bytes]) -> list[int]:
        """One call encodes all the words, unless their tokens spell something else, as after a normalizer."""
        ids = self._ids_after_a_word(text := b" ".join(words))
        spelled = list(map(self._tokens.__getitem__, ids))
        if b"".join(spelled) != b" " + text:
            return [len(self._ids_after_a_word(word)) for word in words]
        token_ends = list(accumulate(map(len, spelled)))
        totals = [bisect(token_ends, end) for end in accumulate(len(word) + 1 for word in words)]
        return [after - before for before, after in pairwise([0, *totals])]

    def _ids_after_a_word(self, text: bytes) -> list[int]:
        return self._ids(_WORD_BEFORE + b" " + text)[self._ids_before :]

    def _ids(self, text: bytes) -> list[int]:
        return self._encode(text.decode(errors="surrogatepass"))
