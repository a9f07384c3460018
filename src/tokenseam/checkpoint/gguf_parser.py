"""Parses the bytes of a GGUF header. Every count in it is held to a limit before anything is made for it."""

import mmap
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from tokenseam.errors import TokenseamError

MAX_HEADER_BYTES = 2**27
# Gemma 4's vocabulary, among the largest, has 1.3 million.
MAX_ITEMS = 2**23
MAX_ENTRIES = 2**16
MAX_DIMENSIONS = 4
_MAX_DEPTH = 8
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9

_Value = TypeVar("_Value")


class EndsEarlyError(ValueError):
    """More data may mend it."""


class TensorRow(NamedTuple):
    """A row of the table of tensors, as it is stored."""

    offset: int
    kind: int
    shape: tuple[int, ...]


class Parsed(NamedTuple):
    metadata: dict[str, Any]
    rows: dict[str, TensorRow]
    size: int
    is_big_endian: bool


def parse_header(data: mmap.mmap | bytes, name: str) -> Parsed:
    """A fault raises ValueError, with words that fit in a message's parentheses."""
    if data[:4] != b"GGUF":
        raise ValueError("it does not start with GGUF")
    is_big_endian = data[4:5] == b"\0"
    reader = _Reader(data, ">" if is_big_endian else "<")
    version, tensors, entries = reader.numbers("IQQ")
    if version not in (2, 3):
        raise TokenseamError(f"{name} is in GGUF version {version}, and 2 and 3 are read: convert the model again")
    if max(tensors, entries) > MAX_ENTRIES:
        raise ValueError(f"it claims over {MAX_ENTRIES:,} {'tensors' if tensors > entries else 'entries of metadata'}")
    metadata = _by_name("key", (reader.entry() for _ in range(entries)))
    rows = _by_name("tensor", (reader.row() for _ in range(tensors)))
    return Parsed(metadata, rows, reader.position, is_big_endian)


def _by_name(what: str, pairs: Iterable[tuple[str, _Value]]) -> dict[str, _Value]:
    found: dict[str, _Value] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"it has the {what} {name[:60]!r} twice")
        found[name] = value
    return found


class _Reader:
    def __init__(self, data: mmap.mmap | bytes, order: str) -> None:
        self._data = data
        self._order = order
        self._limit = min(len(data), MAX_HEADER_BYTES)
        self._items = self._lists = 0
        self.position = 4

    def entry(self) -> tuple[str, Any]:
        return self._strings(1)[0], self._values(self.numbers("I")[0], 1, 0)[0]

    def row(self) -> tuple[str, TensorRow]:
        (name,), (dimensions,) = self._strings(1), self.numbers("I")
        if dimensions > MAX_DIMENSIONS:
            raise ValueError(f"the tensor {name[:60]!r} claims {dimensions:,} dimensions")
        *shape, kind, offset = self.numbers(f"{dimensions}QIQ")
        return name, TensorRow(offset, kind, tuple(shape))

    def numbers(self, layout: str) -> tuple[Any, ...]:
        start = self.position
        self.position += struct.calcsize(self._order + layout)
        if self.position > self._limit:
            raise self._overrun(self.position)
        return struct.unpack_from(self._order + layout, self._data, start)

    def _strings(self, count: int) -> list[str]:
        data, end, limit, strings = self._data, self.position, self._limit, list[str]()
        read_length = struct.Struct(f"{self._order}Q").unpack_from
        for _ in range(count):
            start = end + 8
            end = start + read_length(data, end)[0] if start <= limit else start
            if end > limit:
                raise self._overrun(end)
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def _values(self, kind: int, count: int, depth: int) -> list[Any]:
        self._items += count
        if self._items > MAX_ITEMS:
            raise ValueError(f"its lists have over {MAX_ITEMS:,} items")
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            self._lists += count
            if self._lists > MAX_ENTRIES or depth >= _MAX_DEPTH:
                raise ValueError(f"it has over {MAX_ENTRIES:,} lists, or lists over {_MAX_DEPTH} deep")
            headings = (self.numbers("IQ") for _ in range(count))
            return [self._values(inner, length, depth + 1) for inner, length in headings]
        if kind not in _NUMBERS:
            raise ValueError(f"a value in it has the unknown type {kind}")
        return list(self.numbers(f"{count}{_NUMBERS[kind]}"))

    def _overrun(self, end: int) -> ValueError:
        if end > MAX_HEADER_BYTES:
            return ValueError(f"its header claims over {MAX_HEADER_BYTES:,} bytes")
        return EndsEarlyError("its header is cut short or damaged")
