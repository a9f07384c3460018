"""Reads a list of words to ban, as people save one from an editor or a spreadsheet."""

import csv
import os
import re
from pathlib import Path
from typing import NamedTuple

from tokenseam.checkpoint.files import read_json, read_text
from tokenseam.errors import TokenseamError

_NOUN = r"(word|phrase|term)s?"
_TITLE = re.compile(rf"(bad|banned|blocked|forbidden)[ _-]?{_NOUN}( list)?:?|{_NOUN}:", re.IGNORECASE)
_COLUMN_NAME = re.compile(_NOUN, re.IGNORECASE)
_COMMENT = re.compile(r"\s*#+(\s|$)|sep=.$|```")
_BULLET = re.compile(r"^\s*[-*•]\s+")
_QUOTED = re.compile(r'"[^"]*"')


class _Row(NamedTuple):
    line: int
    cells: list[str]
    entries: list[str]
    """The cells that are not empty."""


def read_words(path: str | os.PathLike[str]) -> list[str]:
    """One entry a line, one line of separated entries, a table with a column of words, or a JSON list."""
    file = Path(path).expanduser()
    words = _json_words(file) if file.suffix.lower() == ".json" else _listed_words(file)
    if not words:
        raise TokenseamError(f"{file} holds no words: write one word or phrase on each line")
    return words


def _json_words(file: Path) -> list[str]:
    words = read_json(file)
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise TokenseamError(f'{file} must hold a list of strings, such as ["cat", "hot dog"]')
    return [word.strip() for word in words if word.strip()]


def _listed_words(file: Path) -> list[str]:
    text = read_text(file)
    if "\0" in text:
        raise TokenseamError(f"{file} is not UTF-8 text: save it as UTF-8")
    lines = enumerate((line.strip(" ") for line in text.split("\n")), 1)
    rows = [_row(file, number, line) for number, line in lines if not _COMMENT.match(line)]
    rows = [row for row in rows if row.entries]
    if len(rows) > 1 and len(rows[0].entries) == 1 and _TITLE.fullmatch(rows[0].entries[0]):
        del rows[0]
    # "word" heads a spreadsheet's column, but in a plain list it is a word to ban.
    if len(rows) > 1 and file.suffix.lower() in (".csv", ".tsv") and (column := _word_column(file, rows)) is not None:
        return [row.cells[column] for row in rows[1:] if any(row.cells[column : column + 1])]
    for row in rows:
        if len(row.entries) > 1 and len(rows) > 1:
            raise TokenseamError(
                f"{file}, line {row.line}, could be one phrase or the entries {row.entries[0]!r} and "
                f"{row.entries[1]!r}: give each entry its own line, or put the phrase in double quotes"
            )
    return [entry for row in rows for entry in row.entries]


def _word_column(file: Path, rows: list[_Row]) -> int | None:
    """The column that the first row names as the words, where no row is wider than that one."""
    for row in rows[:3]:
        for column, cell in enumerate(row.cells):
            if _COLUMN_NAME.fullmatch(cell) or _TITLE.fullmatch(cell):
                if row is not rows[0]:
                    raise TokenseamError(
                        f"{file}, line {row.line}, could be a heading or the entry {cell!r}: "
                        "delete the title above a heading, or save a plain list as .txt"
                    )
                return column if all(not any(other.cells[len(row.cells) :]) for other in rows) else None
    return None


def _row(file: Path, number: int, line: str) -> _Row:
    line = _BULLET.sub("", line)
    unquoted = _QUOTED.sub("", line)
    separator = next((each for each in "\t;,，、" if each in unquoted), ",")
    try:
        cells = [
            cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
        ]
    except csv.Error as error:
        raise TokenseamError(f"{file}, line {number}: {error}: write each entry whole on its own line") from error
    return _Row(number, cells, [cell for cell in cells if cell])
