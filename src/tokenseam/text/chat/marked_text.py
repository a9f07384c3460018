"""A rendered chat as one string that still tells the template's markers from the text that only spells one."""

import re
from collections.abc import Iterable

from tokenseam.text.markers import Markers, Part

ESCAPE = "\ud800"
"""Stands before a marker that is only text. No chat holds it, as it is not valid Unicode."""


class TextMarker:
    def __init__(self, control: Markers) -> None:
        self.ids = control.ids
        self.spellings = {token: spelling for spelling, token in control.ids.items()}
        self.pattern = re.compile(f"(?<!{ESCAPE}){control.pattern.pattern}")
        """Matches the markers that count."""
        self._before_marker = re.compile(f"(?={control.pattern.pattern})")

    def escape(self, text: str) -> str:
        return self._before_marker.sub(ESCAPE, text)

    def join(self, parts: Iterable[Part]) -> str:
        return "".join(self.escape(part) if isinstance(part, str) else self.spellings[part] for part in parts)

    def split(self, text: str) -> list[Part]:
        pieces = enumerate(self.pattern.split(text))
        return [self.ids[piece] if index % 2 else unescaped(piece) for index, piece in pieces if piece]


def unescaped(text: str) -> str:
    return text.replace(ESCAPE, "")
