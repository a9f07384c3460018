"""Keeps a baseline's next-token distributions in a file, and computes another model's KL divergence from them.

The file has a header, and then an entry for each document in order. An entry has a row for each learned token, which
holds the distance of every logit from the largest in 16 bits. Numbers are little-endian.
"""

import hashlib
import math
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenseam.errors import TokenseamError
from tokenseam.runtimes.interface import Logits, Logprob
from tokenseam.text.table import TokenTable

VERSION = 1
_MAGIC = b"tokenseam logits"
_HEADER = struct.Struct("<16sII32s32s")
"""The magic, the version, the logits in a row, and hashes of the vocabulary and of the run."""
_ENTRY = struct.Struct("<QQ16s16s")
"""The document's number, its rows, and hashes of its learned ids and of all that was run."""
_ROW = struct.Struct("<IIf")
"""A CRC-32 of the rest of the row, the likeliest id, and the learned token's log-probability."""

# A step of 1/2048 reaches down to e^-32 of the likeliest token's probability. The last code stands for probability 0.
_STEPS = 2048
_LAST = 0xFFFF
_WEIGHTS = np.append(np.exp(np.arange(_LAST) / -_STEPS), 0).astype(np.float32)
# Equal rows diverge by less than this, even after rounding.
_NEAR_ZERO = 1e-5


class Entry(NamedTuple):
    number: int
    rows: int
    learned: bytes
    whole: bytes
    offset: int = 0
    """Where its first row is."""


class BaselineRow(NamedTuple):
    best: int
    logprob: float
    codes: NDArray[np.uint16]


def vocabulary_digest(table: TokenTable) -> bytes:
    """It leaves out unused ids, with which a conversion may pad the vocabulary."""
    pieces = [struct.pack("<II", at, len(token)) + token for at, token in enumerate(table.token_bytes) if token]
    return hashlib.sha256(b"".join(pieces)).digest()


def file_size(width: int, documents: int, rows: int) -> int:
    return _HEADER.size + documents * _ENTRY.size + rows * (_ROW.size + 2 * width)


def packed_row(scored: Logprob) -> bytes:
    assert scored.logits is not None
    body = _ROW.pack(0, scored.top[0][0], scored.value)[4:] + _codes(scored.logits - scored.logits.max()).tobytes()
    return zlib.crc32(body).to_bytes(4, "little") + body


def kl_divergence(codes: NDArray[np.uint16], logits: Logits) -> float:
    """KL(baseline ‖ model). Where one has more logits for unused ids, both are taken over those that they share."""
    width = min(len(codes), len(logits))
    codes, shifted = codes[:width], logits[:width] - logits[:width].max()
    weights = _WEIGHTS.take(codes)
    total = float(weights.sum())
    # Each term is a difference of log-probabilities, which is small, so that float32 loses little in the sum.
    gaps = codes * np.float32(-1 / _STEPS)
    gaps -= shifted
    gaps += np.float32(math.log(float(np.exp(shifted).sum()) / total))
    with np.errstate(invalid="ignore"):
        gaps *= weights
    if math.isnan(value := float(gaps.sum()) / total):  # An id that both rule out gives 0 × ∞.
        value = float(gaps[weights > 0].sum()) / total
    return 0.0 if value <= 0 or (value < _NEAR_ZERO and np.array_equal(codes, _codes(shifted))) else value


def _codes(shifted: Logits) -> NDArray[np.uint16]:
    steps: Logits = np.maximum(shifted, np.float32(-_LAST / _STEPS))
    steps *= np.float32(-_STEPS)
    return np.asarray(np.rint(steps, out=steps), "<u2")


class DistributionFile:
    """Entries are found and added in the order of their documents."""

    width: int
    vocabulary: bytes
    identity: bytes

    def __init__(self, file: IO[bytes], path: Path) -> None:
        """`path` is the file's, or that of the folder that holds it under no name."""
        self._file, self._path = file, path
        self._next = _HEADER.size

    @property
    def _row_bytes(self) -> int:
        return _ROW.size + 2 * self.width

    def begin_writing(self, width: int, vocabulary: bytes, identity: bytes) -> None:
        """Keep what the same run wrote before."""
        self.width, self.vocabulary, self.identity = width, vocabulary, identity
        header = _HEADER.pack(_MAGIC, VERSION, width, vocabulary, identity)
        if self._read(0, _HEADER.size) != header:
            with self._explained():
                self._file.truncate(0)
            self._append([header])

    def begin_reading(self) -> None:
        header = self._read(0, _HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise self._damaged()
        _, version, self.width, self.vocabulary, self.identity = _HEADER.unpack(header)
        if version > VERSION:
            raise TokenseamError(
                f"{self._path} has format version {version}, and this tokenseam reads up to {VERSION}: upgrade it"
            )
        self._next = _HEADER.size

    def digest(self, documents: int) -> str:
        """A hash that stands for the model and for the ids of the first documents."""
        self.begin_reading()
        digest = hashlib.sha256(self.identity)
        for number in range(documents):
            digest.update(self.next_entry(number).whole)
        return digest.hexdigest()

    def next_entry(self, number: int) -> Entry:
        if (entry := self._peek()) is None or entry.number != number:
            raise self._damaged()
        self._next = entry.offset + entry.rows * self._row_bytes
        return entry

    def keep_entry(self, wanted: Entry | None) -> bool:
        """Pass over the next entry if it is this one. Otherwise drop it and all later ones, to write them anew."""
        if self._next and (entry := self._peek()) and entry._replace(offset=0) == wanted:
            return bool(self.next_entry(entry.number))
        if self._next:
            with self._explained():
                self._file.truncate(self._next)
            self._next = 0
        return False

    def add_entry(self, entry: Entry) -> None:
        self._append([_ENTRY.pack(*entry[:-1])])

    def add_rows(self, rows: Iterable[bytes]) -> None:
        self._append(rows)

    def read_rows(self, entry: Entry, start: int, count: int) -> list[memoryview]:
        size = self._row_bytes
        data = memoryview(self._read(entry.offset + start * size, count * size))
        return [data[at : at + size] for at in range(0, count * size, size)]

    def unpacked(self, row: memoryview) -> BaselineRow:
        if len(row) < self._row_bytes or _ROW.unpack_from(row)[0] != zlib.crc32(row[4:]):
            raise self._damaged()
        _, best, logprob = _ROW.unpack_from(row)
        return BaselineRow(best, logprob, np.frombuffer(row, "<u2", offset=_ROW.size))

    def _peek(self) -> Entry | None:
        """The next entry, if all its rows were written."""
        if len(data := self._read(self._next, _ENTRY.size)) < _ENTRY.size:
            return None
        entry = Entry._make((*_ENTRY.unpack(data), self._next + _ENTRY.size))
        return entry if entry.offset + entry.rows * self._row_bytes <= self._size() else None

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _read(self, offset: int, size: int) -> bytes:
        with self._explained():
            self._file.seek(offset)
            return self._file.read(size)

    def _append(self, pieces: Iterable[bytes]) -> None:
        with self._explained():
            self._file.seek(0, os.SEEK_END)
            self._file.writelines(pieces)
            self._file.flush()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TokenseamError(
                f"cannot use {self._path} ({error.strerror}): check the disk, or add --no-kl"
            ) from error

    def _damaged(self) -> TokenseamError:
        return TokenseamError(f"{self._path} is cut short or damaged: delete it, and run the baseline again")
