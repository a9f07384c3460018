"""The rows of a data set. Whatever form they have, each becomes a chat, a raw text or a list of ids."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenseam.dataset.chats import ROLES, alpaca_messages, chat_messages, decoded, text_of, tool_list
from tokenseam.dataset.csv_records import HeaderRule
from tokenseam.dataset.record import Record, column_key
from tokenseam.dataset.records import naming, place, read_records
from tokenseam.dataset.tokenized import TOKENIZED_COLUMNS, ids_and_labels
from tokenseam.errors import TokenseamError

_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "input")
_ANSWERS = ("completion", "output", "response", "answer")
_READ = {
    *_CHATS,
    *_QUESTIONS,
    *_ANSWERS,
    *TOKENIZED_COLUMNS,
    "text",
    "system",
    "history",
    "tools",
    "chattemplatekwargs",
}
_COLUMNS = "name the columns messages; instruction and output; question and answer; prompt and completion; or text"
_MAX_NAMED = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    line: int
    place: str
    """The file and the line, for a message."""
    fields: Mapping[str, Any]
    """The row as it stands in the file."""
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] | None = None
    prompt: str | None = None
    """Raw text, which no template changes."""
    completion: str | None = None
    text: str | None = None
    input_ids: list[int] | None = None
    """A tokenized row may still hold the messages that it was made from."""
    labels: list[int] | None = None
    lengths: list[int] | None = None
    """The length of each example that is packed into `input_ids`."""

    @property
    def answer(self) -> str | None:
        """The completion, or the content of a last message from the assistant that calls no tool."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or last.get("tool_calls"):
            return self.completion
        return text_of(last)

    def without_answer(self) -> "Row":
        if self.messages and self.messages[-1].get("role") == "assistant":
            return replace(self, messages=self.messages[:-1], input_ids=None, labels=None, lengths=None)
        return replace(self, completion=None)


def read_dataset(path: Path, on_error: Callable[[int, TokenseamError], None] | None = None) -> Iterator[Row]:
    """`on_error` takes the line and the fault of a row that cannot be used. Broken JSON or CSV always ends the rows."""
    unread: set[str] = set()
    roles = set(ROLES)
    first_asked_in: dict[str, int] = {}
    for record in _records(path):
        row = Row(record.line, place(path, record.line), dict(zip(record.names, record.values, strict=True)))
        try:
            row = _filled(row, columns := _columns(record))
        except TokenseamError as error:
            if on_error is None:
                raise TokenseamError(f"{row.place}: {error}") from error
            on_error(row.line, TokenseamError(f"{row.place}: {error}"))
        else:
            _warn_of_unread(path, _unread(row, columns), unread)
            _warn_of_lost_instruction(path, row, columns, first_asked_in)
            _warn_of_roles(row, roles)
            yield row


def _warn_of_roles(row: Row, known: set[str]) -> None:
    for role in (str(each["role"]) for each in row.messages or () if each.get("role")):
        if role not in known and len(known) < _MAX_NAMED:
            known.add(role)
            log.warning(
                "%s: the role %r is unusual, so it is not taken for the user or the assistant", row.place, role[:40]
            )


def _unread(row: Row, columns: dict[str, Any]) -> list[str]:
    """The columns that are passed over, though they may be a part of the row."""
    if row.input_ids is not None or (row.answer is not None and not columns.keys().isdisjoint(_CHATS)):
        return []
    if row.text is not None or not columns.keys().isdisjoint(_CHATS):
        return [name for name in row.fields if column_key(name) in columns.keys() & _ANSWERS]
    # Beside a question, any column may be a part of it, such as its context.
    return [name for name in row.fields if column_key(name) not in (*_READ, "id", "")]


def _warn_of_unread(path: Path, names: Sequence[str], warned: set[str]) -> None:
    if (unread := [name for name in names if name not in warned]) and len(warned) < _MAX_NAMED:
        warned.update(unread)
        log.warning("%s: these columns are not read: %s", path, ", ".join(name[:40] for name in unread[:_MAX_NAMED]))


def _warn_of_lost_instruction(path: Path, row: Row, columns: dict[str, Any], first_lines: dict[str, int]) -> None:
    """`first_lines` says where `instruction`, and where `input` alone, first held the question."""
    key = next(filter(columns.__contains__, _QUESTIONS), None)
    if key in ("instruction", "input") and key not in first_lines:
        first_lines[key] = row.line
        if len(first_lines) == 2:
            where = place(path, first_lines["input"])
            log.warning("%s: the row has no instruction, as others do, so its input is taken for the question", where)


def _records(path: Path) -> Iterator[Record]:
    with naming(path):
        records = read_records(path, HeaderRule(_needed_columns, _COLUMNS))
        if (first := next(records, None)) is None:
            raise TokenseamError("holds no rows: add some")
        yield first
        yield from records


def _needed_columns(line: int, names: Sequence[str]) -> list[int]:
    keys = list(map(column_key, names))
    if {*_CHATS, *_QUESTIONS, "inputids", "text"}.isdisjoint(keys):
        return []
    return [at for at, key in enumerate(keys) if key in (*_CHATS, *_QUESTIONS, *_ANSWERS, "inputids", "text")]


def _columns(record: Record) -> dict[str, Any]:
    """The values that a data set's form can use, by their columns' keys. A null is as good as no column."""
    columns: dict[str, Any] = {}
    for name, value in zip(record.names, record.values, strict=True):
        key = column_key(name)
        # Without its instruction, a row's input would pass for the question.
        if key == "instruction" and value is None and "input" in map(column_key, record.names):
            value = ""
        if key in _READ and value is not None:
            if key in columns:
                raise TokenseamError(f"two columns are named {name.strip()!r}: rename or delete one")
            columns[key] = value
    return columns


def _filled(row: Row, columns: dict[str, Any]) -> Row:
    if "inputids" in columns:
        ids, labels, lengths = ids_and_labels(columns)
        row = replace(row, input_ids=ids, labels=labels, lengths=lengths)
    if (messages := _messages(columns)) is not None:
        if (system := _text(columns, "system")) and messages[0].get("role") != "system":
            messages = [{"role": "system", "content": system}, *messages]
        variables = decoded(columns.get("chattemplatekwargs"), "chat_template_kwargs")
        return replace(row, messages=messages, tools=tool_list(columns.get("tools")), template_kwargs=variables)
    if row.input_ids is not None:
        return row
    if "prompt" in columns:
        return replace(row, prompt=_required(columns, "prompt"), completion=_text(columns, "completion"))
    if "text" in columns:
        return replace(row, text=_required(columns, "text"))
    given = [name[:30] for name, value in row.fields.items() if value is not None][:10]
    raise TokenseamError(f"its columns ({', '.join(given)}) are not a data set's: {_COLUMNS}")


def _messages(columns: dict[str, Any]) -> list[dict[str, Any]] | None:
    if key := next((key for key in _CHATS if key in columns), None):
        return chat_messages(columns[key], key)
    if _is_listed(columns.get("prompt")):
        # Only the completion is learned, as in TRL.
        asked = chat_messages(columns["prompt"], "prompt")
        asked = [each | {"weight": 0} if each.get("role") == "assistant" else each for each in asked]
        return asked + (chat_messages(columns["completion"], "completion") if columns.get("completion") else [])
    questions, answers = ([key for key in keys if key in columns] for keys in (_QUESTIONS, _ANSWERS))
    if not questions:
        return None
    question = questions[0]
    for what, keys in (("question", [key for key in questions if key != "input"]), ("answer", answers)):
        if len(keys) > 1:
            raise TokenseamError(f"both {keys[0]} and {keys[1]} could be the {what}: rename or delete one")
    if question == "prompt" and answers in ([], ["completion"]) and not (columns.get("system") or columns.get("input")):
        return None
    asked_in = [_required(columns, question), _text(columns, "input") if question != "input" else None]
    answer = _text(columns, answers[0]) if answers else None
    return alpaca_messages("\n\n".join(filter(None, asked_in)), answer, columns.get("history"))


def _is_listed(prompt: Any) -> bool:
    return isinstance(prompt, list) or (isinstance(prompt, str) and prompt.startswith(('[{"role"', '[{"content"')))


def _text(columns: dict[str, Any], key: str) -> str | None:
    value = columns.get(key)
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str | None):
        raise TokenseamError(f"the {key} is a {type(value).__name__}: give text")
    return value


def _required(columns: dict[str, Any], key: str) -> str:
    if not (text := _text(columns, key)) or text.isspace():
        raise TokenseamError(f"the {key} is empty: fill it in, or delete the row")
    return text
