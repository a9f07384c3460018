"""Reads the header of a GGUF file. The `gguf` package's reader takes many seconds over a vocabulary."""

import mmap
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tokenseam.errors import TokenseamError, first_line

MAX_ITEMS = 2**24
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


class Header(NamedTuple):
    metadata: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    """Of each tensor, the innermost dimension first."""


def read_header(path: Path) -> Header:
    """The text, the sampling defaults and the runtime each ask for it, and share one that none may change."""
    try:
        status = path.stat()
        return _read(path.resolve(), (status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise TokenseamError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, OverflowError, RecursionError, struct.error) as error:
        reason = first_line(error) if isinstance(error, ValueError) else "its header is cut short or damaged"
        raise TokenseamError(f"{path} is not a whole GGUF file ({reason}): download it again") from error


@lru_cache(maxsize=1)
def _read(path: Path, _version: tuple[int, int]) -> Header:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:23] == b"version https://git-lfs":
            raise TokenseamError(f"{path} is a Git LFS pointer, not the model: run git lfs pull")
        if data[:4] != b"GGUF":
            raise ValueError("it does not start with GGUF")
        reader = _Reader(data, ">" if data[4:5] == b"\0" else "<")
        version, tensors, entries = reader.numbers("IQQ")
        if version not in (2, 3):
            raise TokenseamError(f"{path} is in GGUF version {version}, and 2 and 3 are read: convert the model again")
        metadata = {reader.strings(1)[0]: reader.values(reader.numbers("I")[0], 1)[0] for _ in range(entries)}
        return Header(metadata, dict(reader.tensor() for _ in range(tensors)))


class _Reader:
    def __init__(self, data: mmap.mmap, order: str) -> None:
        self._data = data
        self._order = order
        self._position = 4

    def numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(self._order + layout, self._data, self._position)
        self._position += struct.calcsize(self._order + layout)
        return values

    def strings(self, count: int) -> list[str]:
        data, end, strings = self._data, self._position, []
        size, read_length = len(data), struct.Struct(f"{self._order}Q").unpack_from
        for _ in range(count):
            start, end = end + 8, end + 8 + read_length(data, end)[0]
            if end > size:
                raise ValueError("it ends early")
            strings.append(data[start:end].decode(errors="replace"))
        self._position = end
        return strings

    def values(self, kind: int, count: int) -> list[Any]:
        if count > MAX_ITEMS:
            raise ValueError(f"a list in it has over {MAX_ITEMS:,} items")
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            return [self.values(*self.numbers("IQ")) for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"a value in it has the unknown type {kind}")
        return list(self.numbers(f"{count}{_NUMBERS[kind]}"))

    def tensor(self) -> tuple[str, tuple[int, ...]]:
        (name,), (dimensions,) = self.strings(1), self.numbers("I")
        # Its type and its offset follow.
        return name, self.numbers(f"{dimensions}QIQ")[:-2]
