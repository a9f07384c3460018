"""Reads tool calls from a streaming reply. What it has read is dropped once a call starts, and else is the caller's."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenseam.text.chat.probe import TAG, shared_start, units
from tokenseam.text.replies.arguments.interface import OpenCall
from tokenseam.text.replies.arguments.schemas import tool_schema
from tokenseam.text.replies.forms import ID_PATTERN, NAME_PATTERN, CallForm, is_marker
from tokenseam.text.replies.pieces import CallArguments, CallStart, Piece, joined
from tokenseam.text.replies.reader import Reading, StreamReader, finished
from tokenseam.text.replies.slots import Slot

_CUTS_OF_A_WORD = 3


@dataclass(frozen=True)
class ExpectedCalls:
    form: CallForm
    schemas: Mapping[str, Mapping[str, Any]]
    """Each tool's parameters, by its name."""
    parallel: bool
    may_follow_text: bool = True


def whole_calls(text: str, expected: ExpectedCalls, endings: Sequence[str] = ()) -> list[Piece] | None:
    """The calls in a text that holds nothing else, if all are whole."""
    reader, pieces = StreamReader(text, endings), list[Piece]()
    calls = CallReader(reader, pieces, expected)
    while finished(calls.read(expected.form.opening)) and calls.are_whole:
        if finished(reader.accept_end()):
            return joined(pieces)
    return None


class CallReader:
    def __init__(self, reader: StreamReader, pieces: list[Piece], expected: ExpectedCalls) -> None:
        self._reader, self._pieces, self._form, self._expected = reader, pieces, expected.form, expected
        self.are_whole = True
        self._count = 0
        self._ids: set[str] = set()
        self._takes_any_name = True
        form = expected.form
        self._markers = TAG.findall(form.closing + form.opening)
        self._ending = form.closing if form.between is None else shared_start(form.closing, form.between)
        self._closing_units = [unit for unit in units(form.closing) if unit.strip()]
        self._head = form.call[: form.call.index(Slot.ARGUMENTS)]
        self._tail = form.call[len(self._head) + 1 :]

    @property
    def may_call(self) -> bool:
        return self._expected.parallel or not self._count

    def begins(self, opening: str) -> Reading[bool]:
        """Whether a call seems to start here. The caller puts the reader back."""
        if not (yield from self._reader.accept_loosely(opening)):
            return False
        return (yield from self._reader.accept_loosely("{") if self._form.keys else self._read_head(self._head, {}))

    def read(self, opening: str) -> Reading[bool]:
        """Read an opening, the calls that it opens and their closing. False if no call starts."""
        reader, form = self._reader, self._form
        self._takes_any_name = is_marker(opening)
        if not (self.may_call and (yield from reader.accept_loosely(opening)) and (yield from self._read_call())):
            return False
        while form.between is not None and self.may_call:
            start = reader.position
            if not ((yield from reader.accept_loosely(form.between)) and (yield from self._read_call())):
                reader.position = start
                break
        yield from self._accept_closing()
        reader.take()
        return True

    def read_addressed(self, header: str) -> Reading[bool]:
        """Read the arguments of a message whose header names a tool, wherever in the header that is."""
        found = re.search(f"{re.escape(self._form.opening.strip())}({NAME_PATTERN})", header)
        if not (found and self.may_call and (yield from self._are_arguments_next(found[1]))):
            return False
        yield from self._read_started(found[1], None)
        yield from self._accept_closing()
        self._reader.take()
        return True

    def _accept_closing(self) -> Reading[bool]:
        """Read as much of the closing as is there, since models leave parts out. False if there is none of it."""
        start = self._reader.position
        for unit in self._closing_units:
            yield from self._reader.accept_loosely(unit)
        return self._reader.position > start

    def _read_call(self) -> Reading[bool]:
        is_call = yield from self._read_object_call() if self._form.keys else self._read_marked_call()
        if is_call:
            self._reader.take()
        return is_call

    def _read_marked_call(self) -> Reading[bool]:
        reader, start = self._reader, self._reader.position
        values: dict[Slot, str] = {}
        if not (yield from self._read_head(self._head, values)):
            reader.position = start
            return False
        yield from self._read_started(values[Slot.NAME], values.get(Slot.ID))
        for part in self._tail:
            if not (yield from reader.word(NAME_PATTERN) if isinstance(part, Slot) else reader.accept_loosely(part)):
                break
        return True

    def _read_head(self, parts: Sequence[str | Slot], values: dict[Slot, str]) -> Reading[bool]:
        """Read the `parts` that stand before the arguments, and put the slots' texts in `values`."""
        reader = self._reader
        if not parts:
            name = values.get(Slot.NAME, "")
            return self._is_name(name) and (yield from self._are_arguments_next(name))
        part, *rest = parts
        if isinstance(part, str):
            if (yield from reader.accept_loosely(part)):
                return (yield from self._read_head(rest, values))
            return rest[:1] == [Slot.ID] and (yield from self._read_head(rest[1:], values))
        word = yield from reader.word(NAME_PATTERN)
        start = reader.position - len(word)
        # The text after a slot may start with a character that a name can hold, as in `weather:0`.
        cuts = [index for index, character in enumerate(word) if index and not is_marker(character)]
        for length in (len(word), *reversed(cuts[-_CUTS_OF_A_WORD:])):
            reader.position, values[part] = start + length, word[:length]
            if (yield from self._read_head(rest, values)):
                return True
        return False

    def _read_object_call(self) -> Reading[bool]:
        reader, form = self._reader, self._form
        values: dict[Slot | str, str] = {}
        has_started = False
        separator = "{"
        while (yield from reader.accept_loosely(separator)):
            separator, start = ",", reader.position - 1
            slot = form.keys.get((yield from reader.json_string()) or "")
            is_known = slot is not None and slot not in values and (yield from reader.accept_loosely(":"))
            value: str | None = None
            if is_known and slot is Slot.ARGUMENTS and (yield from self._are_arguments_next("")):
                parts: list[str] = []
                if has_started := Slot.NAME in values:
                    yield from self._read_started(values[Slot.NAME], values.get(Slot.ID))
                else:
                    self.are_whole &= yield from form.arguments.read(self._open_call("", parts.append))
                value = "".join(parts)
            elif is_known and (string := (yield from reader.json_string())) is not None:
                value = string if self._fits(slot, string) else None
            if slot is None or value is None:
                reader.position = start if has_started else reader.position
                return has_started
            values[slot] = value
        is_closed = bool(values) and (yield from reader.accept_loosely("}"))
        if has_started or not (is_closed and Slot.NAME in values):
            return has_started
        self._start(values[Slot.NAME], values.get(Slot.ID))
        self._write(values.get(Slot.ARGUMENTS) or "{}")
        return True

    def _fits(self, slot: Slot | str | None, string: str) -> bool:
        if slot is Slot.NAME:
            return self._is_name(string)
        if slot is Slot.ARGUMENTS:
            return string.lstrip()[:1] in ("", "{")
        return isinstance(slot, Slot) or string == slot

    def _is_name(self, name: str) -> bool:
        return bool(re.fullmatch(NAME_PATTERN, name)) if self._takes_any_name else name in self._expected.schemas

    def _are_arguments_next(self, name: str) -> Reading[bool]:
        return (yield from self._reader.look_ahead(self._form.arguments.begins(self._open_call(name, self._write))))

    def _read_started(self, name: str, call_id: str | None) -> Reading[None]:
        self._start(name, call_id)
        self.are_whole &= yield from self._form.arguments.read(self._open_call(name, self._write))

    def _open_call(self, name: str, write: Callable[[str], None]) -> OpenCall:
        reader, schema = self._reader, tool_schema(self._expected.schemas.get(name, {}))
        return OpenCall(reader, schema, write, lambda: reader.look_ahead(self._accept_end_of_call()), self._markers)

    def _accept_end_of_call(self) -> Reading[bool]:
        """Whether what follows a call's arguments comes next. Mere punctuation counts only before the next call."""
        reader, form, start = self._reader, self._form, self._reader.position
        for text in self._tail[:1] or (self._ending, form.closing, form.between or ""):
            if isinstance(text, str) and (self._tail or is_marker(text)) and (yield from reader.accept_loosely(text)):
                return True
        if form.between and (yield from reader.accept_loosely(form.between)):
            if (yield from reader.word(NAME_PATTERN)) in self._expected.schemas:
                return True
            reader.position = start
        return ((yield from self._accept_closing()) or not self._closing_units) and (yield from reader.accept_end())

    def _start(self, name: str, call_id: str | None) -> None:
        if call_id and call_id not in self._ids and re.fullmatch(ID_PATTERN, call_id):
            self._ids.add(call_id)
        else:
            call_id = None
        self._reader.take()
        self._pieces.append(CallStart(self._count, name, call_id))
        self._count += 1

    def _write(self, text: str) -> None:
        if text:
            self._pieces.append(CallArguments(self._count - 1, text))
