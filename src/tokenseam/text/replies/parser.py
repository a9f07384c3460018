"""Sorts one reply into reasoning, content and tool calls while it streams.

Only markup that was matched whole, and whitespace next to it, is dropped. All else comes out in some piece. A failed
call is never read twice, so the time is linear.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from tokenseam.text.replies.call_form import ID_PATTERN, NAME_PATTERN, TYPE_KEY, CallForm, Slot
from tokenseam.text.replies.pieces import CallArguments, CallStart, Content, Piece, Thought, joined
from tokenseam.text.replies.reader import Reading, StreamReader
from tokenseam.text.reply import Reasoning


@dataclass(frozen=True)
class ExpectedCalls:
    form: CallForm
    names: Collection[str]
    parallel: bool


class ReplyParser:
    def __init__(self, reasoning: Reasoning | None, calls: ExpectedCalls | None, continues: bool = False) -> None:
        self._reader = StreamReader()
        self._pieces: list[Piece] = []
        self._reading = _read_reply(self._reader, self._pieces, reasoning, calls, continues)

    def feed(self, text: str) -> list[Piece]:
        self._reader.characters += text
        next(self._reading, None)
        pieces = joined(self._pieces)
        self._pieces.clear()
        return pieces

    def finish(self) -> list[Piece]:
        self._reader.has_ended = True
        return self.feed("")


def _read_reply(
    reader: StreamReader, pieces: list[Piece], reasoning: Reasoning | None, calls: ExpectedCalls | None, continues: bool
) -> Reading[None]:
    if reasoning:
        yield from _read_reasoning(reader, pieces, reasoning, continues)
    if calls:
        yield from _CallReader(reader, pieces, calls).read()
    while (yield from reader.peek()):
        reader.position = len(reader.characters)
        pieces.append(Content(reader.take()))


def _read_reasoning(reader: StreamReader, pieces: list[Piece], reasoning: Reasoning, continues: bool) -> Reading[None]:
    if not reasoning.opened_by_prompt:
        yield from reader.skip_space()
        if not (yield from reader.accept(reasoning.opener)):
            reader.position = 0
            return
    if not (continues and reasoning.opened_by_prompt):
        yield from reader.skip_space()
        reader.take()
    while character := (yield from reader.skip_space()):
        if character == reasoning.closer[0] and (yield from reader.accept(reasoning.closer)):
            yield from reader.skip_space()
            reader.take()
            return
        reader.position += 1
        pieces.append(Thought(reader.take()))
    if rest := reader.take():
        pieces.append(Thought(rest))


class _CallReader:
    """Reads tool calls. Text read but not yet taken is dropped if it starts a call, and otherwise becomes content."""

    def __init__(self, reader: StreamReader, pieces: list[Piece], expected: ExpectedCalls) -> None:
        self._reader, self._pieces, self._form, self._expected = reader, pieces, expected.form, expected
        self._count = 0
        self._ids: set[str] = set()

    def read(self) -> Reading[None]:
        """Reads for as long as a call can follow."""
        reader, is_marked = self._reader, bool(self._form.opening.strip())
        follows_call = False
        while (yield from reader.skip_space()):
            start = reader.position
            may_call = self._expected.parallel or not self._count
            is_opened = may_call and (yield from reader.accept_loosely(self._form.opening))
            follows_call = is_opened and (yield from self._read_calls())
            if follows_call:
                continue
            if reader.position == start:
                reader.position += 1
            self._pieces.append(Content(reader.take()))
            if not is_marked:
                return
        if (space := reader.take()) and not follows_call:
            self._pieces.append(Content(space))

    def _read_calls(self) -> Reading[bool]:
        """Whether the text after an opening was all calls."""
        reader, form = self._reader, self._form
        # Where each call has an opening of its own, `read` finds the next.
        is_list = "".join((form.between or "").split()) not in ("", "".join((form.closing + form.opening).split()))
        while (yield from self._read_object_call() if form.keys else self._read_marked_call()):
            reader.take()
            if not (is_list and self._expected.parallel and (yield from reader.accept_loosely(form.between or ""))):
                yield from reader.accept_loosely(form.closing)
                reader.take()
                return True
        return False

    def _read_marked_call(self) -> Reading[bool]:
        reader = self._reader
        values: dict[str | Slot, str] = {}
        *head, last_text, _ = ("", *self._form.call)
        for text, slot in zip(head[::2], head[1::2], strict=True):
            if (yield from reader.accept_loosely(str(text))):
                values[slot] = yield from reader.word(NAME_PATTERN)
        name = values.get(Slot.NAME, "")
        if not (self._is_name(name) and (yield from reader.accept_loosely(str(last_text)))):
            return False
        if (yield from reader.skip_space()) != "{":
            return False
        self._start(name, values.get(Slot.ID))
        yield from self._read_arguments(streams=True)
        return True

    def _read_object_call(self) -> Reading[bool]:
        reader, keys = self._reader, self._form.keys
        values: dict[Slot | None, str] = {}
        has_started = False
        separator = "{"
        while (yield from reader.accept_loosely(separator)):
            separator = ","
            key = (yield from reader.json_string()) or ""
            slot = keys.get(key)
            if not (slot or key == TYPE_KEY) or slot in values or not (yield from reader.accept_loosely(":")):
                return False
            if slot is Slot.ARGUMENTS and (yield from reader.skip_space()) == "{":
                if has_started := Slot.NAME in values:
                    self._start(values[Slot.NAME], values.get(Slot.ID))
                value = yield from self._read_arguments(streams=has_started)
            elif (string := (yield from reader.json_string())) is None:
                return False
            else:
                value = string
            if (slot is Slot.NAME and not self._is_name(value)) or (slot is None and value != "function"):
                return False
            values[slot] = value
        is_closed = bool(values) and (yield from reader.accept_loosely("}"))
        if has_started or not (is_closed and Slot.NAME in values):
            return has_started
        self._start(values[Slot.NAME], values.get(Slot.ID))
        self._pieces.append(CallArguments(self._count - 1, values.get(Slot.ARGUMENTS) or "{}"))
        return True

    def _read_arguments(self, streams: bool) -> Reading[str]:
        """Reads a JSON object, or as much as there is before the end or a marker."""
        reader, start = self._reader, self._reader.position
        markers = [text.strip() for text in (self._form.closing, self._form.opening) if re.search(r"\w", text)]
        depth, in_string, is_escaped = 0, False, False
        while character := (yield from reader.peek()):
            here = reader.position
            for marker in () if in_string else markers:
                if character == marker[0] and (yield from reader.accept_loosely(marker)):
                    reader.position = here
                    return reader.since(start)
            reader.position += 1
            if streams:
                self._pieces.append(CallArguments(self._count - 1, reader.take()))
            if character == '"' and not is_escaped:
                in_string = not in_string
            elif not in_string:
                depth += (character == "{") - (character == "}")
            is_escaped = in_string and character == "\\" and not is_escaped
            if not depth:
                break
        return reader.since(start)

    def _is_name(self, name: str) -> bool:
        """Whether this can be a tool's name. Bare JSON must name a known tool, or it counts as plain content."""
        return bool(re.fullmatch(NAME_PATTERN, name)) if self._form.opening.strip() else name in self._expected.names

    def _start(self, name: str, call_id: str | None) -> None:
        if call_id and call_id not in self._ids and re.fullmatch(ID_PATTERN, call_id):
            self._ids.add(call_id)
        else:
            call_id = None
        self._reader.take()
        self._pieces.append(CallStart(self._count, name, call_id))
        self._count += 1
