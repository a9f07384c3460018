"""Reads the header of a GGUF file. The `gguf` package's reader takes many seconds over a vocabulary."""

import math
import mmap
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tokenseam.checkpoint.lfs import refuse_lfs_pointer
from tokenseam.errors import TokenseamError, first_line

MAX_ITEMS = 2**24
MAX_FETCHED_BYTES = 2**27
_FIRST_FETCH = 2**21
_ALIGNMENT = 32
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


class Header(NamedTuple):
    metadata: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    """Of each tensor, the innermost dimension first."""


class _Tensor(NamedTuple):
    offset: int
    kind: int
    name: str
    shape: tuple[int, ...]


def read_header(path: Path) -> Header:
    """The text, the sampling defaults and the runtime each ask for it, and share one that none may change."""
    try:
        status = path.stat()
        with _explained(path):
            return _read(path.resolve(), (status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise TokenseamError(f"cannot read {path}: {error.strerror}") from error


def fetch_header(read: Callable[[int], bytes], name: str) -> bytes:
    """The header's bytes. Nothing states its length, so what has been read is doubled until it holds the header."""
    data = b""
    with _explained(name):
        while more := read(len(data) or _FIRST_FETCH):
            data += more
            with suppress(struct.error):
                return data[: _parse(data, name)[2]]
            if len(data) >= MAX_FETCHED_BYTES:
                raise TokenseamError(f"the header of {name} is over {MAX_FETCHED_BYTES:,} bytes: download the file")
        raise ValueError("it ends early")


@contextmanager
def _explained(name: Path | str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError, RecursionError, struct.error) as error:
        reason = first_line(error) if isinstance(error, ValueError) else "its header is cut short or damaged"
        raise TokenseamError(f"{name} is not a whole GGUF file ({reason}): download it again") from error


@lru_cache(maxsize=1)
def _read(path: Path, _version: tuple[int, int]) -> Header:
    refuse_lfs_pointer(path, "the model")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        metadata, tensors, end = _parse(data, path)
        # A download that broke off after the header has a sound vocabulary, and must not pass for a sound model.
        if tensors and (missing := end + _least_bytes(tensors, metadata.get("general.alignment")) - len(data)) > 0:
            raise ValueError(f"at least {missing:,} bytes are missing")
    return Header(metadata, {each.name: each.shape for each in tensors})


def _parse(data: mmap.mmap | bytes, name: Path | str) -> tuple[dict[str, Any], list[_Tensor], int]:
    """The metadata, the tensors and where the header ends. Data that ends before that raises `struct.error`."""
    if data[:4] != b"GGUF":
        raise ValueError("it does not start with GGUF")
    reader = _Reader(data, ">" if data[4:5] == b"\0" else "<")
    version, tensors, entries = reader.numbers("IQQ")
    if version not in (2, 3):
        raise TokenseamError(f"{name} is in GGUF version {version}, and 2 and 3 are read: convert the model again")
    metadata = {reader.strings(1)[0]: reader.values(reader.numbers("I")[0], 1)[0] for _ in range(entries)}
    return metadata, [reader.tensor() for _ in range(tensors)], reader.position


def _least_bytes(tensors: list[_Tensor], alignment: object) -> int:
    """Tensors follow each other, so those of the last one's type show how much room it takes, whatever the type."""
    padding, last = alignment if isinstance(alignment, int) else _ALIGNMENT, max(tensors)
    count = math.prod(last.shape)
    sizes = [
        (after.offset - each.offset - padding) * count // math.prod(each.shape)
        for each, after in pairwise(sorted(tensors))
        if each.kind == last.kind and all(each.shape)
    ]
    return last.offset + max([count // 8, *sizes])


class _Reader:
    def __init__(self, data: mmap.mmap | bytes, order: str) -> None:
        self._data = data
        self._order = order
        self.position = 4

    def numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(self._order + layout, self._data, self.position)
        self.position += struct.calcsize(self._order + layout)
        return values

    def strings(self, count: int) -> list[str]:
        data, end, strings = self._data, self.position, []
        size, read_length = len(data), struct.Struct(f"{self._order}Q").unpack_from
        for _ in range(count):
            start, end = end + 8, end + 8 + read_length(data, end)[0]
            if end > size:
                raise struct.error("it ends early")
            strings.append(data[start:end].decode(errors="replace"))
        self.position = end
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

    def tensor(self) -> _Tensor:
        (name,), (dimensions,) = self.strings(1), self.numbers("I")
        *shape, kind, offset = self.numbers(f"{dimensions}QIQ")
        return _Tensor(offset, kind, name, tuple(shape))
