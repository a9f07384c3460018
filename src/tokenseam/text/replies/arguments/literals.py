"""Reads a value in a notation that is like JSON but for its quotes and constants, and writes it as JSON."""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tokenseam.text.replies.arguments.schemas import Schema
from tokenseam.text.replies.reader import Reading, StreamReader, finished

KEY_CHARACTER = r"""[^\s<>"'=:,(){}\[\]]"""
AFTER_STRING = ",:]}"
CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPES = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/", strict=True))
_DIGITS_OF_ESCAPE = {"x": 2, "u": 4, "U": 8}
_MAX_DEPTH = 64

Write = Callable[[str], None]


@dataclass(frozen=True)
class Notation:
    quotes: tuple[str, ...]
    has_escapes: bool
    """If not, a string ends at a quote that is followed by what may follow a string."""
    has_bare_keys: bool = False


PYTHON = Notation(('"', "'"), has_escapes=True)
"""It reads JSON too."""


def in_string(text: str) -> str:
    """The text as it stands between JSON's quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def as_json(text: str, schema: Schema, literal: str | None = None) -> str:
    """The value that unquoted `text` stands for under the schema. `literal` is its JSON, if it was read already."""
    if literal is None:
        reader, parts = StreamReader(text), list[str]()
        if finished(read_literal(reader, PYTHON, parts.append)) and finished(reader.accept_end()):
            literal = "".join(parts)
    is_listed = any(text in option.get("enum", ()) for option in schema.options)
    if literal and not is_listed and ("string" not in schema.types or _types_of(literal) & schema.types):
        return literal
    return f'"{in_string(text)}"'


def _types_of(literal: str) -> set[str]:
    kinds = {'"': "", "[": "array", "{": "object", "t": "boolean", "f": "boolean", "n": "null"}
    return {kinds.get(literal[0], "number"), "integer" if literal.lstrip("-").isdigit() else ""}


def read_literal(reader: StreamReader, notation: Notation, write: Write, depth: int = 0) -> Reading[bool]:
    """Whether a whole value came next."""
    character = yield from reader.skip_space()
    if quote := (yield from accept_quote(reader, notation)):
        return (yield from read_string(reader, notation, quote, write, partial(_may_end_string, reader)))
    if character in ("[", "{"):
        return depth < _MAX_DEPTH and (yield from _read_items(reader, notation, write, depth + 1))
    start = reader.position
    word = yield from reader.word(r"[\w.+-]")
    if word in CONSTANTS or _NUMBER.fullmatch(word):
        write(CONSTANTS.get(word, word))
        return True
    reader.position = start
    return False


def accept_quote(reader: StreamReader, notation: Notation) -> Reading[str]:
    for quote in notation.quotes:
        if (yield from reader.accept(quote)):
            return quote
    return ""


def read_string(
    reader: StreamReader, notation: Notation, quote: str, write: Write, may_end: Callable[[], Reading[bool]]
) -> Reading[bool]:
    """Reads on from the opening quote. Without escapes, `may_end` says whether what follows a quote ends the string."""

    def accept_closing() -> Reading[bool]:
        return (yield from reader.accept(quote)) and (yield from reader.look_ahead(may_end()))

    write('"')
    if notation.has_escapes:
        is_whole = yield from _read_escaped(reader, quote, write)
    else:
        is_whole = yield from reader.read_until(quote[0], accept_closing, lambda text: write(in_string(text)))
    if is_whole:
        write('"')
    return is_whole


def _may_end_string(reader: StreamReader) -> Reading[bool]:
    return (yield from reader.skip_space()) in AFTER_STRING


def _read_escaped(reader: StreamReader, quote: str, write: Write) -> Reading[bool]:
    while character := (yield from reader.peek()):
        if (yield from reader.accept(quote)):
            return True
        reader.position += 1
        write((yield from _read_escape(reader)) if character == "\\" else in_string(character))
    return False


def _read_escape(reader: StreamReader) -> Reading[str]:
    """The JSON for what follows a backslash. As in Python, an unknown escape keeps the backslash."""
    start, letter = reader.position, (yield from reader.peek())
    if letter in _ESCAPES:
        reader.position += 1
        return in_string(_ESCAPES[letter])
    if count := _DIGITS_OF_ESCAPE.get(letter):
        reader.position += 1
        while reader.position <= start + count and re.fullmatch("[0-9a-fA-F]", (yield from reader.peek())):
            reader.position += 1
        if len(digits := reader.since(start + 1)) == count and int(digits, 16) <= sys.maxunicode:
            return json.dumps(chr(int(digits, 16)))[1:-1]
    if not (yield from reader.peek()):
        return ""
    reader.position = start
    return "\\\\"


def _read_items(reader: StreamReader, notation: Notation, write: Write, depth: int) -> Reading[bool]:
    opener = yield from reader.peek()
    closer, separator = "]" if opener == "[" else "}", ""
    reader.position += 1
    write(opener)
    while not (yield from reader.accept_loosely(closer)):
        write(separator)
        if opener == "{" and not (yield from _read_key(reader, notation, write)):
            return False
        if not (yield from read_literal(reader, notation, write, depth)):
            return False
        if not (yield from reader.accept_loosely(",")) and (yield from reader.skip_space()) != closer:
            return False
        separator = ", "
    write(closer)
    return True


def _read_key(reader: StreamReader, notation: Notation, write: Write) -> Reading[bool]:
    yield from reader.skip_space()
    if quote := (yield from accept_quote(reader, notation)):
        is_read = yield from read_string(reader, notation, quote, write, partial(_may_end_string, reader))
    elif is_read := notation.has_bare_keys and bool(key := (yield from reader.word(f"{KEY_CHARACTER}| "))):
        write(f'"{in_string(key.strip())}"')
    if is_read and (yield from reader.accept_loosely(":")):
        write(": ")
        return True
    return False
