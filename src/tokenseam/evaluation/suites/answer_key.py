"""Finds which choice each answer in a file means. "2" may be a choice's text, or a position from 0 or from 1."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from tokenseam.errors import TokenseamError

READINGS = {
    "text": "as text",
    "letter": "as a letter",
    "from-1": "counting from 1",
    "from-0": "counting from 0",
}
_NUMBER = re.compile(r"\(?([0-9]{1,6})(?:[.,]0+)?(?:[eE]\+0+)?[.)]?")
_LETTER = re.compile(r"\(?([a-z])[.)]?")


class QuestionRow(NamedTuple):
    line: int
    question: str
    choices: list[str]
    answer: str
    first_number: int | None
    """The number of the first choice, where the file says it."""
    labelled: int | None = None
    """The choice whose own label is the answer, where the file labels its choices."""


def find_answers(rows: Sequence[QuestionRow], answers_as: str | None = None) -> list[int]:
    """Each row's right choice. A reading that fits the whole file wins, and two that disagree are an error."""
    read = iter(_read_answers([row for row in rows if row.labelled is None], answers_as))
    return [next(read) if row.labelled is None else row.labelled for row in rows]


def _read_answers(rows: Sequence[QuestionRow], answers_as: str | None) -> list[int]:
    if answers_as is not None:
        readings = [{name: at for name, at in _readings(row, None).items() if name == answers_as} for row in rows]
    else:
        readings = [_readings(row, row.first_number) for row in rows]
    for row, found in zip(rows, readings, strict=True):
        if not found:
            raise _no_choice(row, answers_as)
    if throughout := set(READINGS).intersection(*readings):
        readings = [{name: at for name, at in found.items() if name in throughout} for found in readings]
    else:
        readings = _mixed(rows, readings)
    for row, found in zip(rows, readings, strict=True):
        if len(set(found.values())) > 1:
            meanings = ", or ".join(f"{row.choices[at][:40]!r} {READINGS[name]}" for name, at in found.items())
            raise TokenseamError(
                f"line {row.line}: the answer {row.answer[:40]!r} may mean {meanings}: "
                f"write the answers as letters, or give --answers-as {' or '.join(found)}"
            )
    return [next(iter(found.values())) for found in readings]


def _mixed(rows: Sequence[QuestionRow], readings: list[dict[str, int]]) -> list[dict[str, int]]:
    """Let each row have its own reading, except that all positions must count from the same number."""
    positions = {"from-0", "from-1"}
    starts = set(positions)
    for row, found in zip(rows, readings, strict=True):
        if found.keys() <= positions:
            # If the choices are numbers, an answer that matches none is more likely a typo than a position.
            if any(map(_NUMBER.match, row.choices)):
                raise _no_choice(row, "text")
            starts &= found.keys()
            if not starts:
                raise TokenseamError(
                    f"line {row.line}: the answer {row.answer!r} counts {READINGS[next(iter(found))][9:]}, and an "
                    "earlier one does not: count one way throughout"
                )
    return [{name: at for name, at in found.items() if name not in positions - starts} for found in readings]


def _readings(row: QuestionRow, first_number: int | None) -> dict[str, int]:
    alike = [at for at, choice in enumerate(row.choices) if _plain(choice) == _plain(row.answer)]
    found = {}
    if row.answer in row.choices or len(alike) == 1:
        found["text"] = row.choices.index(row.answer) if row.answer in row.choices else alike[0]
    if letter := _LETTER.fullmatch(_plain(row.answer)):
        found["letter"] = ord(letter[1]) - ord("a")
    if number := _NUMBER.fullmatch(_plain(row.answer)):
        found |= {f"from-{start}": int(number[1]) - start for start in (1, 0) if first_number in (None, start)}
    return {name: at for name, at in found.items() if 0 <= at < len(row.choices)}


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _no_choice(row: QuestionRow, reading: str | None) -> TokenseamError:
    how = f", read {READINGS[reading]}," if reading else ""
    return TokenseamError(
        f"line {row.line}: the answer {row.answer[:40]!r}{how} is none of the {len(row.choices)} choices: "
        "give one choice's letter, number or text"
    )
