"""Finds markers in a text. A marker is a token that is matched whole by its spelling, such as `<|im_end|>`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from os.path import commonprefix

Part = str | int
"""A stretch of text, or the id of a marker that stands between two."""


class Markers:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = {spelling: token for spelling, token in ids.items() if spelling}
        self.pattern = re.compile(f"({any_of(self.ids)})")

    def find(self, text: str) -> list[int]:
        return [self.ids[spelling] for spelling in self.pattern.findall(text)]

    def split(self, text: str) -> list[Part]:
        pieces = self.pattern.split(text)
        return [self.ids[piece] if index % 2 else piece for index, piece in enumerate(pieces) if piece]

    def split_parts(self, parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            yield from self.split(part) if isinstance(part, str) else [part]

    def without(self, ids: frozenset[int]) -> "Markers":
        return Markers({spelling: token for spelling, token in self.ids.items() if token not in ids})


def any_of(spellings: Iterable[str]) -> str:
    """A pattern for the longest of the spellings. It is a trie, so a thousand reserved tokens cost as much as one."""
    ordered = sorted(spellings)
    if not ordered:
        return "(?!)"
    shared = commonprefix(ordered)  # noqa: RUF071 (these are not paths)
    tails = [spelling[len(shared) :] for spelling in ordered if spelling != shared]
    if not tails:
        return re.escape(shared)
    branches = "|".join(any_of(group) for _, group in groupby(tails, key=lambda tail: tail[0]))
    return f"{re.escape(shared)}(?:{branches}){'?' if shared in ordered else ''}"
