"""Reads a list of words to ban, as people save one from an editor or a spreadsheet."""

import csv
import logging
import os
import re
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from tokenseam.checkpoint.files import given_path, read_json, read_text
from tokenseam.errors import TokenseamError
from tokenseam.text.watch.word_warnings import entry_warnings, shown, splitting_warnings

log = logging.getLogger(__name__)

_ENTRIES_SHOWN = 5
_SEPARATORS = "\t;,\uff0c\uff1b\u3001"  # The last three are the commas and semicolon of Chinese and Japanese.
_NOUN = r"(word|phrase|term)s?"
_TITLE = re.compile(rf"(bad|banned|blocked|forbidden)[ _-]?{_NOUN}( list)?:?|{_NOUN}:", re.IGNORECASE)
_COLUMN_NAME = re.compile(_NOUN, re.IGNORECASE)
_COMMENT = re.compile(r"\s*#+(\s|$)|sep=.$|```")
_EMPTY_ROW = re.compile(rf'([\s{_SEPARATORS}]|""(?!"))*')
_BULLET = re.compile(r"^\s*([-*•]\s+(\[[ xX]\]\s+)?|\d+[.)]\s+)")
_QUOTED = re.compile(r'"[^"]*"')
# Pasting and joining files leave these behind. No-break spaces become spaces, and the invisible characters are removed.
_INVISIBLE = str.maketrans("\xa0\u202f", "  ", "\ufeff\u200b\u200e\u200f\xad")
_CURLY_QUOTES = str.maketrans("“”", '""')
# Lines that would never match as written: JSON, RTF, a drawn table, a trailing comment, and quoted or bold words.
_MARKUP = re.compile(r"""^([\[{]\s*["'\\]|\|\s)|\w\s*\|\s*\w|\s#\s|^(['\u2018`]|\*\*).*\w(['\u2019`]|\*\*),?$""")


class _Line(NamedTuple):
    number: int
    text: str


class WordList(NamedTuple):
    entries: list[str]
    warnings: list[str]
    """Name the entries that were probably meant otherwise. They are banned all the same."""


def read_words(path: str | os.PathLike[str]) -> list[str]:
    """The entries of a text file, a table or a JSON list. What was read is logged, since a wrong ban shows nowhere."""
    file = given_path(path, "word list")
    if file.suffix.lower() == ".json":
        entries, warnings = _word_list(_json_words(file))
    elif "\0" in (text := read_text(file)):
        raise TokenseamError(f"{file} is not UTF-8 text: save it as UTF-8")
    else:
        entries, warnings = parse_words(text, str(file), may_be_table=file.suffix.lower() in (".csv", ".tsv"))
    if not entries:
        raise TokenseamError(f"{file} holds no words: write one word or phrase on each line")
    count = "1 entry" if len(entries) == 1 else f"{len(entries):,} entries"
    first = ", ".join(map(shown, entries[:_ENTRIES_SHOWN])) + (", ..." if len(entries) > _ENTRIES_SHOWN else "")
    log.info("banning %s from %s: %s", count, file, first)
    for warning in warnings:
        log.warning("%s: %s", file, warning)
    return entries


def parse_words(text: str, source: str, may_be_table: bool = False) -> WordList:
    """One entry a line, one line of separated entries, or a table's column of words. Errors name the `source`."""
    lines = [_Line(number, line.strip(" ")) for number, line in enumerate(text.splitlines(), 1)]
    lines = [line for line in lines if not _EMPTY_ROW.fullmatch(line.text) and not _COMMENT.match(line.text)]
    if len(lines) > 1 and _TITLE.fullmatch(lines[0].text.strip(' "' + _SEPARATORS)):
        del lines[0]
    # "word" heads a spreadsheet's column, but in a plain list it is a word to ban.
    if may_be_table and (column := _word_column(source, lines)) is not None:
        return _word_list(_table_words(source, lines, column))
    cells = [entry for line in lines for entry in _entries(source, line, is_alone=len(lines) == 1)]
    entries, warnings = _word_list(cells, {quoted[1:-1] for line in lines for quoted in _QUOTED.findall(line.text)})
    if len(lines) == 1 and len(entries) > 1:
        warnings += splitting_warnings(_QUOTED.sub('""', lines[0].text))
    return WordList(entries, warnings)


def _word_list(cells: list[str], quoted: Container[str] = ()) -> WordList:
    """An entry in quotes is meant as it is, so it gets no warning."""
    entries = [entry for cell in cells if (entry := cell.translate(_INVISIBLE).strip())]
    return WordList(entries, entry_warnings([entry for entry in entries if entry not in quoted]))


def _json_words(file: Path) -> list[str]:
    words = read_json(file)
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise TokenseamError(f'{file} must hold a list of strings, such as ["cat", "hot dog"]')
    return words


def _word_column(source: str, lines: list[_Line]) -> int | None:
    """The column that the first line names as the words."""
    for line in lines[:3]:
        for column, cell in enumerate(_cells(source, line, _separators(line)[0])):
            if _COLUMN_NAME.fullmatch(cell) or _TITLE.fullmatch(cell):
                if line is not lines[0]:
                    raise TokenseamError(
                        f"{source}, line {line.number}, could be a heading or the entry {cell!r}: "
                        "delete the title above a heading, or save a plain list as .txt"
                    )
                return column
    return None


def _table_words(source: str, lines: list[_Line], column: int) -> list[str]:
    """One column of a table. Every row is split by the heading's separator, since a cell may hold any other."""
    separator = _separators(lines[0])[0]
    heading, *rows = (_cells(source, line, separator) for line in lines)
    for line, cells in zip(lines[1:], rows, strict=True):
        if any(cells[len(heading) :]):
            raise TokenseamError(
                f"{source}, line {line.number}, has more cells than the heading: "
                f"put a cell that holds {separator!r} in double quotes"
            )
    return [cells[column] for cells in rows if column < len(cells)]


def _entries(source: str, line: _Line, is_alone: bool) -> list[str]:
    text = _BULLET.sub("", line.text)
    line = _Line(line.number, text.translate(_CURLY_QUOTES) if text.startswith("“") else text)
    if _MARKUP.search(_QUOTED.sub('""', line.text)):
        raise TokenseamError(
            f"{source}, line {line.number}, looks like markup or code: "
            "write one bare word or phrase on each line, or put an entry in double quotes to ban it as it is"
        )
    separator, *others = _separators(line)
    entries = list(filter(None, _cells(source, line, separator)))
    if len(entries) > 1 and (others or not is_alone):
        raise TokenseamError(
            f"{source}, line {line.number}, could be one phrase or the entries {entries[0]!r} and {entries[1]!r}: "
            "give each entry its own line, or put the phrase in double quotes"
        )
    return entries


def _separators(line: _Line) -> list[str]:
    unquoted = _QUOTED.sub("", line.text)
    return [each for each in _SEPARATORS if each in unquoted] or [","]


def _cells(source: str, line: _Line, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line.text], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise TokenseamError(
            f"{source}, line {line.number}: {error}: write each entry whole on its own line"
        ) from error
    return [cell.strip() for cell in cells]
