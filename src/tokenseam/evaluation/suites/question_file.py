"""Reads a user's multiple-choice questions from CSV, as spreadsheets save it, or from JSON Lines."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from tokenseam.checkpoint.files import read_text
from tokenseam.errors import TokenseamError
from tokenseam.evaluation.suites.answer_key import QuestionRow, find_answers

MAX_BYTES = 64 * 2**20
MAX_ROWS_BEFORE_HEADER = 20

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
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise TokenseamError(f"{path} is a workbook: save its sheet as CSV in UTF-8")
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise TokenseamError(f"{path} is larger than {MAX_BYTES // 2**20} MiB: split it, and give --questions each")
    text = read_text(path)
    unread: dict[str, None] = {}
    try:
        if "\0" in text:
            raise TokenseamError("holds zero bytes, as UTF-16 does: save it as UTF-8")
        rows = []
        is_json = path.suffix.lower() in (".jsonl", ".json", ".ndjson") or text.lstrip().startswith("{")
        for line, columns, cells in _json_records(text) if is_json else _csv_records(text):
            unread |= dict.fromkeys(columns.unread)
            rows.append(_row(line, columns, cells))
        if not rows:
            raise TokenseamError("holds no questions: add a row for each")
        answers = find_answers(rows, answers_as)
    except TokenseamError as error:
        raise TokenseamError(f"{path}{',' if str(error).startswith('line ') else ''} {error}") from error
    if unread:
        log.warning("%s: these columns are not read: %s", path, ", ".join(name[:40] for name in islice(unread, 20)))
    return [Question(row.line, row.question, row.choices, answer) for row, answer in zip(rows, answers, strict=True)]


def _csv_records(text: str) -> Iterator[tuple[int, _Columns, Sequence[Any]]]:
    if not text.strip():
        return
    # Try each separator until one gives a header.
    for delimiter in ",;\t|":
        rows = _csv_rows(text, delimiter, strict=False)
        if found := next((row for row in islice(rows, MAX_ROWS_BEFORE_HEADER) if _is_header(row[1])), None):
            break
    else:
        raise TokenseamError(f"has no header in its first {MAX_ROWS_BEFORE_HEADER} rows: {_HEADER}")
    start, header = found
    columns = _columns(start, header)
    # Refuse questions above the header, which sorting a sheet can cause. A title row is fine.
    needed = (columns.question, columns.answer, *columns.choices[:2])
    for line, cells in takewhile(lambda row: row[0] < start, _csv_rows(text, delimiter, strict=False)):
        if all(at < len(cells) and cells[at].strip() for at in needed):
            raise TokenseamError(
                f"line {line}: this looks like a question, but the header comes later, on line {start}: "
                "move the header to the top, or delete this row"
            )
    for line, cells in _csv_rows(text, delimiter, strict=True, first=start):
        if cells == header:
            continue
        # A cell under no heading usually means that an unquoted separator has shifted the row.
        if any(cell.strip() and not "".join(header[at : at + 1]).strip() for at, cell in enumerate(cells) if at):
            raise TokenseamError(
                f"line {line}: a cell is under no column's name: name it, or put quotes around text with {delimiter!r}"
            )
        if len(cells) <= max(columns.question, columns.answer):
            raise TokenseamError(
                f"line {line}: the row ends before its answer, after {len(cells)} of {len(header)} cells: "
                "fill it in, with empty cells for missing choices, or delete it"
            )
        yield line, columns, cells + [""] * (len(header) - len(cells))


def _csv_rows(text: str, delimiter: str, strict: bool, first: int = 1) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with the line on which it starts."""
    lines = islice(io.StringIO(text), first - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        if strict:
            raise TokenseamError(
                f"line {line}: not valid CSV ({error}): close each quote, and double a quote inside quotes"
            ) from error


def _json_records(text: str) -> Iterator[tuple[int, _Columns, Sequence[Any]]]:
    for line, written in enumerate(text.split("\n"), 1):
        if not written.strip():
            continue
        try:
            # A number stays as it was written, since it may be a choice's text.
            record = json.loads(written, parse_float=str, parse_int=str)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else "it is nested too deeply"
            raise TokenseamError(f"line {line}: not valid JSON ({cause}): write one object on each line") from error
        if not isinstance(record, dict):
            raise TokenseamError(f"line {line}: not a JSON object: write one object on each line")
        yield line, _columns(line, list(record)), list(record.values())


def _key(name: str) -> str:
    # "Question #" numbers the questions, and does not hold them.
    return re.sub(r"[\W_]", "", re.sub(r"#\s*$", "number", name.casefold()))


def _is_header(cells: Sequence[str]) -> bool:
    keys = set(map(_key, cells))
    return len(keys) > 2 and not keys.isdisjoint(_QUESTION)


def _columns(line: int, names: Sequence[str]) -> _Columns:
    keys = list(map(_key, names))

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


def _row(line: int, columns: _Columns, cells: Sequence[Any]) -> QuestionRow:
    given = cells[columns.choices[0]] if columns.is_listed else [cells[at] for at in columns.choices]
    if not isinstance(given, list):
        raise TokenseamError(f"line {line}: the choices are not a list: in CSV, give each a column, A, B and so on")
    question, answer, *choices = (
        _text(line, cell) for cell in (cells[columns.question], cells[columns.answer], *given)
    )
    while choices and not choices[-1]:
        choices.pop()
    faults = {
        "the question is empty: fill it in, or delete the row": not question,
        "there are fewer than two choices: add some": len(choices) < 2,
        "a choice before the last is empty: fill it in, or close the gap": not all(choices),
        "two choices are the same: change one": len(set(choices)) < len(choices),
        "the answer is empty: give its letter, number or text": not answer,
    }
    if fault := next((fault for fault, applies in faults.items() if applies), None):
        raise TokenseamError(f"line {line}: {fault}")
    return QuestionRow(line, question, choices, answer, columns.first_number)


def _text(line: int, cell: Any) -> str:
    if isinstance(cell, list | dict):
        raise TokenseamError(f"line {line}: a question, choice or answer is a list or an object: give text")
    text = "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell)
    if re.search("[\ud800-\udfff]", text):
        raise TokenseamError(f"line {line}: the text holds half of a surrogate pair: give valid Unicode")
    return text.strip()
