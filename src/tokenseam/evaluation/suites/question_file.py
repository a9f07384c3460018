"""Reads a user's multiple-choice questions from CSV, as spreadsheets save it, or from JSON or Parquet."""

import json
import logging
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tokenseam.dataset.csv_records import HeaderRule
from tokenseam.dataset.record import column_key
from tokenseam.dataset.records import naming, read_records
from tokenseam.errors import TokenseamError
from tokenseam.evaluation.suites.answer_key import QuestionRow, find_answers

MAX_BYTES = 64 * 2**20

_QUESTION = ("question", "questiontext", "prompt")
_ANSWER = ("answer", "correct", "correctanswer", "correctchoice", "correctoption", "answerkey", "answernumber", "label")
_LISTED = ("choices", "options")
_CHOICE = re.compile(r"(?:choice|option|answer)?([a-z]|[0-9]{1,2})")
_HEADER = "name the columns question, A, B and so on, and answer"

log = logging.getLogger(__name__)


class Question(NamedTuple):
    line: int
    question: str
    choices: list[str]
    answer: int


class _Columns(NamedTuple):
    """Which columns hold the question, the answer and the choices."""

    question: int
    answer: int
    choices: list[int]
    first_number: int | None
    """The number of the first choice, where the header numbers them."""
    is_listed: bool
    unread: list[str]


def read_questions(path: Path, answers_as: str | None = None) -> list[Question]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise TokenseamError(f"{path} is larger than {MAX_BYTES // 2**20} MiB: split it, and give --questions each")
    unread: dict[str, None] = {}
    rows = []
    with naming(path):
        for line, names, cells in read_records(path, HeaderRule(_needed_columns, _HEADER), numbers_as_text=True):
            names, cells, labels = _without_nesting(names, cells)
            columns = _columns(line, names)
            unread |= dict.fromkeys(columns.unread)
            rows.append(_row(line, columns, cells, labels))
        if not rows:
            raise TokenseamError("holds no questions: add a row for each")
        answers = find_answers(rows, answers_as)
    if unread:
        log.warning("%s: these columns are not read: %s", path, ", ".join(name[:40] for name in islice(unread, 20)))
    return [Question(row.line, row.question, row.choices, answer) for row, answer in zip(rows, answers, strict=True)]


def _needed_columns(line: int, names: Sequence[str]) -> list[int]:
    keys = set(map(column_key, names))
    if len(keys) <= 2 or keys.isdisjoint(_QUESTION):
        return []
    columns = _columns(line, names)
    return [columns.question, columns.answer, *columns.choices[:2]]


def _without_nesting(names: Sequence[str], cells: Sequence[Any]) -> tuple[Sequence[str], Sequence[Any], list[Any]]:
    """ARC nests its choices in the question, each with a label. The Hub's copy has a list of each."""
    fields = dict(zip(names, cells, strict=True))
    if isinstance(question := fields.get("question"), dict) and "stem" in question:
        fields |= {"question": question["stem"], "choices": question.get("choices")}
    choices = fields.get("choices")
    if isinstance(choices, list) and choices and all(isinstance(each, dict) and "text" in each for each in choices):
        choices = {key: [each.get(key) for each in choices] for key in ("text", "label")}
    if not (isinstance(choices, dict) and "text" in choices):
        return names, cells, []
    fields["choices"], labels = choices["text"], choices.get("label")
    return list(fields), list(fields.values()), labels if isinstance(labels, list) else []


def _columns(line: int, names: Sequence[str]) -> _Columns:
    keys = list(map(column_key, names))

    def only(wanted: Sequence[str]) -> int:
        # The first wanted name wins over the others, as when a file has both `answer` and a topic's `label`.
        found = [at for at, key in enumerate(keys) if key == wanted[0]] or [
            at for at, key in enumerate(keys) if key in wanted
        ]
        if len(found) != 1:
            raise TokenseamError(f"line {line}: {len(found) or 'no'} columns name the {wanted[0]}: {_HEADER}")
        return found[0]

    question, answer = only(_QUESTION), only(_ANSWER)
    is_listed = not set(keys).isdisjoint(_LISTED)
    labelled = sorted((match[1].zfill(2), at) for at, key in enumerate(keys) if (match := _CHOICE.fullmatch(key)))
    labels = [label.lstrip("0") or "0" for label, _ in labelled]
    runs = [
        [chr(ord("a") + n) for n in range(len(labels))],
        *([str(s + n) for n in range(len(labels))] for s in (0, 1)),
    ]
    if not is_listed and (len(labels) < 2 or labels not in runs):
        given = ", ".join(repr(names[at][:40]) for _, at in labelled[:30]) or "missing"
        raise TokenseamError(f"line {line}: the choices' columns are {given}: {_HEADER}")
    choices = [only(_LISTED)] if is_listed else [at for _, at in labelled]
    first_number = int(labels[0]) if not is_listed and labels[0].isdecimal() else None
    read = {question, answer, *choices}
    unread = [name for at, name in enumerate(names) if at not in read and name.strip()]
    return _Columns(question, answer, choices, first_number, is_listed, unread)


def _row(line: int, columns: _Columns, cells: Sequence[Any], labels: list[Any]) -> QuestionRow:
    given = cells[columns.choices[0]] if columns.is_listed else [cells[at] for at in columns.choices]
    if not isinstance(given, list):
        raise TokenseamError(f"line {line}: the choices are not a list: in CSV, give each a column, A, B and so on")
    question, answer, *choices = (
        _text(line, cell) for cell in (cells[columns.question], cells[columns.answer], *given)
    )
    while choices and not choices[-1]:
        choices.pop()
    labelled = labels.index(answer) if answer in labels[: len(choices)] else None
    faults = {
        "the question is empty: fill it in, or delete the row": not question,
        "there are fewer than two choices: add some": len(choices) < 2,
        "a choice before the last is empty: fill it in, or close the gap": not all(choices),
        "two choices are the same: change one": len(set(choices)) < len(choices) and labelled is None,
        "the answer is empty: give its letter, number or text": not answer,
    }
    if fault := next((fault for fault, applies in faults.items() if applies), None):
        raise TokenseamError(f"line {line}: {fault}")
    return QuestionRow(line, question, choices, answer, columns.first_number, labelled)


def _text(line: int, cell: Any) -> str:
    if isinstance(cell, list | dict):
        raise TokenseamError(f"line {line}: a question, choice or answer is a list or an object: give text")
    text = "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell)
    if re.search("[\ud800-\udfff]", text):
        raise TokenseamError(f"line {line}: the text holds half of a surrogate pair: give valid Unicode")
    return text.strip()
