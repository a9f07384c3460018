"""Reads what a GGUF model holds and where, and no weight. The `gguf` package takes many seconds over a vocabulary."""

import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_names import shards
from tokenseam.checkpoint.gguf_parser import EndsEarlyError, Parsed, TensorRow, parse_header
from tokenseam.checkpoint.gguf_types import TENSOR_TYPES
from tokenseam.checkpoint.lfs import refuse_lfs_pointer
from tokenseam.errors import TokenseamError, first_line

_FIRST_FETCH = 2**21
_ALIGNMENT = 32


class TensorInfo(NamedTuple):
    type: str
    """Such as `Q4_K`. A type that is newer than `TENSOR_TYPES` goes by its number, as in `type 99`."""
    shape: tuple[int, ...]
    """The innermost dimension first."""
    path: Path
    offset: int
    """From the start of the file."""
    size: int | None
    """In bytes, where the type is known. They lie within the file, and no other tensor shares them."""


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    is_big_endian: bool


def read_gguf(checkpoint: Checkpoint, file: str) -> Header:
    """A whole model: the metadata of its first shard, and the tensors of all."""
    paths = [checkpoint.path(shard) for shard in shards(file)]
    first, tensors = read_header(paths[0]), dict[str, TensorInfo]()
    for number, path in enumerate(paths):
        # The first shard has the vocabulary, and keeps its place in the cache.
        header = _read(path) if number else first
        place = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if place != (number, len(paths)):
            held = (
                f"shard {place[0] + 1} of {place[1]}" if all(type(each) is int for each in place) else "another shard"
            )
            raise TokenseamError(f"{path} holds {held}, which its name does not say: restore the names of the shards")
        if tensors.keys() & header.tensors.keys() or header.is_big_endian != first.is_big_endian:
            raise TokenseamError(f"{path} does not belong with the shards before it: download them all again")
        tensors |= header.tensors
    if len(paths) > 1 and (stated := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise TokenseamError(
            f"the shards of {paths[0]} hold {len(tensors)} tensors, and not {stated!r:.20}: download them all again"
        )
    return first._replace(tensors=tensors)


def read_header(path: Path) -> Header:
    """One file's. The text, the sampling defaults and the runtime share one, which none may change."""
    with _explained(path):
        status = path.stat()
    return _cached(path.absolute(), (status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size))


def fetch_header(read: Callable[[int], bytes], name: str) -> bytes:
    """The header's bytes. Nothing states its length, so what has been read is doubled until it holds the header."""
    data = b""
    with _faults_explained(name):
        while more := read(len(data) or _FIRST_FETCH):
            data += more
            with suppress(EndsEarlyError):
                return data[: parse_header(data, name).size]
        raise ValueError("it ends early")


@contextmanager
def _faults_explained(name: Path | str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise TokenseamError(f"{name} is not a whole GGUF file ({first_line(error)}): download it again") from error


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        with _faults_explained(path):
            yield
    except OSError as error:
        raise TokenseamError(f"cannot read {path}: {error.strerror}") from error


@lru_cache(maxsize=1)
def _cached(path: Path, _version: tuple[int, ...]) -> Header:
    return _read(path)


def _read(path: Path) -> Header:
    with _explained(path):
        refuse_lfs_pointer(path, "the model")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            parsed = parse_header(data, str(path))
            return Header(parsed.metadata, _placed(parsed, path, len(data)), parsed.is_big_endian)


def _placed(parsed: Parsed, path: Path, file_size: int) -> dict[str, TensorInfo]:
    alignment = parsed.metadata.get("general.alignment", _ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"its alignment of {alignment!r:.20} is no power of two")
    start = parsed.size + -parsed.size % alignment
    sizes = {name: _size(name, row) for name, row in parsed.rows.items()}
    rates, end = _least_rates(parsed.rows, alignment), 0
    # An empty tensor has the offset of the one after it.
    for name, row in sorted(parsed.rows.items(), key=lambda item: (item[1].offset, all(item[1].shape))):
        if row.offset % alignment or row.offset < end:
            raise ValueError(f"the tensor {name[:60]!r} {'overlaps another' if row.offset < end else 'is not aligned'}")
        size, (some_bytes, some_values) = sizes[name], rates.get(row.kind, (1, 8))
        end = row.offset + (math.prod(row.shape) * some_bytes // some_values if size is None else size)
    # A download that broke off after the header has a sound vocabulary, and must not pass for a sound model.
    if parsed.rows and start + end > file_size:
        raise ValueError(f"at least {start + end - file_size:,} bytes are missing")
    return {
        name: TensorInfo(_type_name(row.kind), row.shape, path, start + row.offset, sizes[name])
        for name, row in parsed.rows.items()
    }


def _type_name(kind: int) -> str:
    return TENSOR_TYPES[kind].name if kind in TENSOR_TYPES else f"type {kind}"


def _size(name: str, row: TensorRow) -> int | None:
    if math.prod(filter(None, row.shape)) >= 2**63:
        raise ValueError(f"the tensor {name[:60]!r} claims more values than a file can hold")
    if row.kind not in TENSOR_TYPES:
        return None
    kind, width = TENSOR_TYPES[row.kind], math.prod(row.shape[:1])
    if width % kind.block_values:
        raise ValueError(f"the tensor {name[:60]!r} has rows of {width:,}, which are no whole blocks of {kind.name}")
    return math.prod(row.shape) // kind.block_values * kind.block_bytes


def _least_rates(rows: Mapping[str, TensorRow], alignment: int) -> dict[int, tuple[int, int]]:
    """So many bytes for so many values, for the unknown types. The room up to the next tensor shows it."""
    rates: dict[int, tuple[int, int]] = {}
    for row, after in pairwise(sorted(rows.values())):
        room, values = after.offset - row.offset - alignment, math.prod(row.shape)
        some_bytes, some_values = rates.get(row.kind, (1, 8))
        if row.kind not in TENSOR_TYPES and values and room * some_values > some_bytes * values:
            rates[row.kind] = room, values
    return rates
