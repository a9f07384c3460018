"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tokenseam.text.markers import Markers, Part
from tokenseam.text.replies.slots import KEY
from tokenseam.text.watch.json_escapes import ALL_TEXT_IS_JSON

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
SPACES = r"[\s\x1c-\x1f]*"
"""Any run of what Python takes for whitespace."""
# Arguments stay on one line, as templates write them. These also replace any such options in a tool's schema.
_JSON_OPTIONS = {"item_separator": ", ?", "key_separator": ": ?", "json_allow_general_unicode_escapes": True}
_ONE_LINE, _INDENTED = {"whitespace_flexible": False}, {"whitespace_pattern": r"\n[ \t]{0,80}"}


class GrammarWriter:
    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = Markers(markers)
        self._lines: list[str] = []
        self._names: dict[object, str] = {}

    def source(self, start: str, values_are_json: bool = False) -> str:
        source = "\n".join([f"start: {start}", *self._lines])
        return ALL_TEXT_IS_JSON + source if values_are_json and source.isascii() else source

    def rule(self, body: str, options: str = "") -> str:
        return self.shared_rule((body, options), lambda _: body, options)

    def shared_rule(self, key: object, write: Callable[[str], str], options: str = "") -> str:
        """The name of the one rule for `key`. It is named before `write` gives its body, so it may refer to itself."""
        if key not in self._names:
            self._names[key] = name = f"rule_{len(self._names)}"
            self._lines.append(f"{name}{options}: {write(name)}")
        return self._names[key]

    def terminal(self, body: str) -> str:
        key = (body, "terminal")
        if key not in self._names:
            self._names[key] = f"TERMINAL_{len(self._names)}"
            self._lines.append(f"{self._names[key]}: {body}")
        return self._names[key]

    def split(self, text: str, key: str = KEY) -> list[Part]:
        """The `key` takes its place only after the markers are found, so that it can never be part of one."""
        return [part if isinstance(part, int) else part.replace(KEY, key) for part in self._markers.split(text)]

    def fixed(self, text: str, key: str = KEY) -> str:
        """Fixed text, with each marker as its control id and with `key` as the argument's name.

        The lexer never goes back. Each character is therefore a terminal, or a text would hide its own beginning.
        """
        return self.of_parts(self.split(text, key))

    def of_parts(self, parts: Iterable[Part]) -> str:
        symbols = [
            f"<[{part}]>" if isinstance(part, int) else " ".join(map(literal, part)) for part in parts if part != ""
        ]
        return self.rule(" ".join(symbols)) if symbols else NOTHING

    def json(self, schema: Mapping[str, Any], is_indented: bool = False) -> str:
        options = _JSON_OPTIONS | (_INDENTED if is_indented else _ONE_LINE)
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")


def one_of(bodies: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(bodies))})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def escaped(text: str, between: str = "") -> str:
    """A regular expression for `text`, with `between` between its characters."""
    return between.join(f"\\x{ord(each):02x}" if each.isascii() else f"\\U{ord(each):08x}" for each in text)


def loosely(text: str) -> str:
    """A regular expression for `text` with any whitespace inside, as the parser matches markup."""
    return escaped("".join(text.split()), SPACES)


def lacking(pattern: str) -> str:
    return f"~/(?s:.*)({pattern})(?s:.*)/"
