"""Reads a list of words to ban, as people save one from an editor or a spreadsheet."""

import csv
import os
import re
from pathlib import Path

from tokenseam.checkpoint.files import read_json, read_text
from tokenseam.errors import TokenseamError

_NOUN = r"(word|phrase|term)s?"
_TITLE = re.compile(rf"(bad|banned|blocked|forbidden)[ _-]?{_NOUN}( list)?:?|{_NOUN}:", re.IGNORECASE)
_COLUMN_NAME = re.compile(_NOUN, re.IGNORECASE)
_COMMENT = re.compile(r"#+(\s|$)|sep=.$")
_BULLET = re.compile(r"^[-*•]\s+")
_QUOTED = re.compile(r'"[^"]*"')


def read_words(path: str | os.PathLike[str]) -> list[str]:
    """One entry a line, one line of separated entries, or a JSON list in a .json file."""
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
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1)]
    rows = [(number, cells) for number, line in lines if not _COMMENT.match(line) and (cells := _cells(line))]
    # "word" heads a spreadsheet's column, but in a plain list it is a word to ban.
    titles = (_TITLE, _COLUMN_NAME) if file.suffix.lower() in (".csv", ".tsv") else (_TITLE,)
    for title in titles:
        if len(rows) > 1 and len(rows[0][1]) == 1 and title.fullmatch(rows[0][1][0]):
            del rows[0]
    for number, cells in rows:
        if len(cells) > 1 and len(rows) > 1:
            raise TokenseamError(
                f"{file}, line {number}, could be one phrase or the entries {cells[0]!r} and {cells[1]!r}: "
                "give each entry its own line, or put the phrase in double quotes"
            )
    return [cell for _, cells in rows for cell in cells]


def _cells(line: str) -> list[str]:
    line = _BULLET.sub("", line)
    unquoted = _QUOTED.sub("", line)
    separator = next((each for each in "\t;,，、" if each in unquoted), ",")
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]
