"""Streams JSON objects, whether they follow one another, as in JSON Lines, or are the items of one array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenseam.dataset.record import MAX_ROW_CHARACTERS, Record
from tokenseam.errors import TokenseamError

_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")  # Files that were joined keep a byte-order mark each.
_LONGEST_CUT_TOKEN = 16


def json_records(chunks: Iterator[str], numbers_as_text: bool) -> Iterator[Record]:
    decoder = json.JSONDecoder(parse_float=str, parse_int=str) if numbers_as_text else json.JSONDecoder()
    text = _JsonText(chunks)
    if not text.skips("["):
        while text.next_character():
            yield text.record(decoder)
        return
    while not text.skips("]"):
        yield text.record(decoder)
        if not text.skips(",") and text.next_character() != "]":
            raise TokenseamError(f"line {text.line}: not valid JSON (the array lacks a comma or its end): correct it")
    if text.next_character():
        raise TokenseamError(f'line {text.line}: more follows the array: make each row an object, as {{"messages": …}}')


class _JsonText:
    """The unread text, of which only about one record is held at a time."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._position = chunks, "", 0
        self.line = 1

    def next_character(self) -> str:
        """Pass over whitespace. Nothing at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def skips(self, character: str) -> bool:
        is_next = self.next_character() == character
        self._position += is_next
        return is_next

    def record(self, decoder: json.JSONDecoder) -> Record:
        self.next_character()
        line, value = self.line, self._value(decoder)
        if not isinstance(value, dict):
            raise TokenseamError(f"line {line}: not a JSON object: write each row as one")
        return Record(line, list(value), list(value.values()))

    def _value(self, decoder: json.JSONDecoder) -> Any:
        while True:
            try:
                value, end = decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_CUT_TOKEN > len(self._text)
                if is_cut and self._read_more():
                    continue
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                raise TokenseamError(f"line {self.line}: not valid JSON ({cause}): correct this row") from error
            except (ValueError, RecursionError) as error:
                cause = "it is nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
                raise TokenseamError(f"line {self.line}: not valid JSON ({cause}): correct this row") from error
            self._advance(end)
            return value

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Double the unread text, so that a long record is parsed only a few times."""
        unread, pieces, size = self._text[self._position :], [], 0
        if len(unread) > MAX_ROW_CHARACTERS:
            raise TokenseamError(f"line {self.line}: the row has over {MAX_ROW_CHARACTERS:,} characters: shorten it")
        while size <= len(unread) and (chunk := next(self._chunks, "")):
            pieces.append(chunk)
            size += len(chunk)
        self._text, self._position = unread + "".join(pieces), 0
        return bool(pieces)
