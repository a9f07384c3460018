"""Streams a CSV file as spreadsheets save it: with any common separator, title rows and empty rows."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from tokenseam.dataset.record import MAX_ROW_CHARACTERS, Record
from tokenseam.errors import TokenseamError

MAX_ROWS_BEFORE_HEADER = 20
_MAX_LINES_BEFORE_HEADER = 200

_DELIMITERS = ",;\t|"

_Cells = tuple[int, list[str]]


class HeaderRule(NamedTuple):
    """How to know the header of one kind of file."""

    needed_columns: Callable[[int, Sequence[str]], Sequence[int]]
    """Takes a row's line and cells. For a header, it gives the columns that every row needs, and else none."""
    advice: str


def csv_records(lines: Iterator[str], header: HeaderRule) -> Iterator[Record]:
    head = list(islice(lines, _MAX_LINES_BEFORE_HEADER))
    if not "".join(head).strip():
        return
    delimiter, start, needed = _find_header(head, header)
    # A space after the separator is part of a cell, unless the header shows that the file is padded.
    is_padded = f"{delimiter} " in head[start - 1]
    rows = _rows(chain(head[start - 1 :], lines), delimiter, is_padded, start, strict=True)
    _, names = next(rows)
    for line, cells in rows:
        if cells == names:
            continue
        # A cell under no heading usually means that an unquoted separator has shifted the row.
        if any(cell.strip() and not "".join(names[at : at + 1]).strip() for at, cell in enumerate(cells) if at):
            raise TokenseamError(
                f"line {line}: a cell is under no column's name: name it, or put quotes around text with {delimiter!r}"
            )
        if len(cells) <= max(needed):
            raise TokenseamError(
                f"line {line}: the row ends before its {names[max(needed)].strip()[:40]}, after {len(cells)} of "
                f"{len(names)} cells: fill it in, with empty cells where there is nothing, or delete it"
            )
        yield Record(line, names, (cells + [""] * len(names))[: len(names)])


def guess_header(lines: Iterator[str]) -> tuple[str, int]:
    """The separator and the header's line where the columns may have any names."""
    head = list(islice(lines, _MAX_LINES_BEFORE_HEADER))

    def header(delimiter: str) -> tuple[int, int]:
        rows = list(islice(_rows(head, delimiter, True, 1, strict=False), MAX_ROWS_BEFORE_HEADER)) or [(1, [])]
        # Text in a cell may hold another separator, but then the rows have no common width.
        width, count = Counter(len(cells) for _, cells in rows).most_common(1)[0]
        full = (line for line, cells in rows if len(cells) == width and sum(map(bool, cells)) > 1)
        line = next(full, 0)
        return (count if line else 0), line or rows[0][0]

    delimiter = max(_DELIMITERS, key=lambda each: header(each)[0])
    return delimiter, header(delimiter)[1]


def _find_header(head: list[str], header: HeaderRule) -> tuple[str, int, Sequence[int]]:
    """The first separator that gives a header, with the header's line and its needed columns."""
    for delimiter in _DELIMITERS:
        rows = list(islice(_rows(head, delimiter, True, 1, strict=False), MAX_ROWS_BEFORE_HEADER))
        for count, (start, names) in enumerate(rows):
            if not (needed := header.needed_columns(start, names)):
                continue
            # Sorting a sheet can move rows above its header. A title row is fine.
            for line, cells in rows[:count]:
                if len(needed) > 1 and all(at < len(cells) and cells[at].strip() for at in needed):
                    raise TokenseamError(
                        f"line {line}: this looks like a row of data, but the header comes later, on line {start}: "
                        "move the header to the top, or delete this row"
                    )
            return delimiter, start, needed
    raise TokenseamError(f"has no header in its first {MAX_ROWS_BEFORE_HEADER} rows: {header.advice}")


def _rows(lines: Iterable[str], delimiter: str, is_padded: bool, first: int, strict: bool) -> Iterator[_Cells]:
    """The rows that hold something, each with the line on which it starts."""
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=strict), first
    while True:
        # The limit is one setting for the whole process, so it is raised only while a row is read.
        usual = csv.field_size_limit(MAX_ROW_CHARACTERS)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise TokenseamError(
                f"line {line}: not valid CSV ({error}): close each quote, and double a quote inside quotes"
            ) from error
        finally:
            csv.field_size_limit(usual)
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            yield line, cells
        line = first + reader.line_num
