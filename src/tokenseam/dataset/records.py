"""Streams the records of a JSON Lines, JSON, CSV or Parquet file. All files of rows are read through it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from tokenseam.dataset.csv_records import HeaderRule, csv_records, guess_header
from tokenseam.dataset.json_records import json_records
from tokenseam.dataset.record import MAX_ROW_CHARACTERS, Record
from tokenseam.errors import TokenseamError, first_line

_CHUNK = 2**16
_PARQUET_ROWS = 256
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")


def read_records(path: Path, header: HeaderRule, numbers_as_text: bool = False) -> Iterator[Record]:
    """The records that hold something. An error starts with its line, and `naming` adds the file's name."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise TokenseamError("is a workbook: save its sheet as CSV in UTF-8")
    if suffix in (".gz", ".zip", ".zst", ".bz2", ".xz"):
        raise TokenseamError("is compressed: unpack it")
    try:
        if suffix == ".parquet":
            yield from _parquet_records(path)
            return
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            chunks = _chunks(file)
            start = next(chunks, "")
            chunks = chain([start], chunks)
            if suffix in (".jsonl", ".json", ".ndjson") or re.match(r"\s*(\[\s*)?\{", start):
                yield from json_records(chunks, numbers_as_text)
            else:
                yield from csv_records(_lines(chunks), header)
    except OSError as error:
        raise TokenseamError(f"cannot be read: {error.strerror or first_line(error)}") from error


def csv_layout(path: Path) -> tuple[str, int]:
    """A CSV file's separator and its header's line, for a library that reads the file itself."""
    with naming(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        return guess_header(_lines(_chunks(file)))


def place(path: Path, line: int) -> str:
    return f"{path}, {'row' if path.suffix.lower() == '.parquet' else 'line'} {line}"


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the file's name before any error."""
    try:
        yield
    except TokenseamError as error:
        raise TokenseamError(f"{path}{',' if str(error).startswith('line ') else ''} {error}") from error


def _chunks(file: TextIO) -> Iterator[str]:
    line = 1
    for chunk in iter(partial(file.read, _CHUNK), ""):
        if "\0" in chunk:
            raise TokenseamError("holds zero bytes, as UTF-16 does: save it as UTF-8")
        if not chunk.isascii() and (found := _NOT_UTF_8.search(chunk)):
            line += chunk.count("\n", 0, found.start())
            raise TokenseamError(f'is not UTF-8 (line {line}): save it as UTF-8, which Excel calls "CSV UTF-8"')
        line += chunk.count("\n")
        yield chunk


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    pieces: list[str] = []
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        for piece in ended:
            yield "".join([*pieces, piece, "\n"])
            pieces = []
        pieces.append(rest)
        if len(pieces) * _CHUNK > MAX_ROW_CHARACTERS:
            raise TokenseamError(f"has a line of more than {MAX_ROW_CHARACTERS:,} characters: shorten it")
    yield "".join(pieces)


def _parquet_records(path: Path) -> Iterator[Record]:
    if not find_spec("pyarrow"):
        raise TokenseamError("is a Parquet file, which needs pyarrow: pip install pyarrow")
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as file:
            batches = ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False).iter_batches(_PARQUET_ROWS)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield Record(number, list(row), list(map(_without_nulls, row.values())))
    except pyarrow.ArrowException as error:
        raise TokenseamError(f"is not valid Parquet ({first_line(error)}): write it again") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives all objects of a column the same keys, so each call has every other call's arguments, as null."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list) and any(isinstance(each, dict) for each in value[:1]):
        return list(map(_without_nulls, value))
    return value
