"""Reads a text that is still arriving as if it were all there.

Each method is a generator that pauses until it has the characters to decide. So what a caller reads cannot depend on
where the text was split.
"""

import json
import re
from collections.abc import Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]


class StreamReader:
    def __init__(self) -> None:
        self.characters: list[str] = []
        self.has_ended = False
        self.position = 0
        self._taken = 0

    def take(self) -> str:
        """What has been read since the last call."""
        start, self._taken = self._taken, self.position
        return self.since(start)

    def since(self, start: int) -> str:
        return "".join(self.characters[start : self.position])

    def peek(self) -> Reading[str]:
        """The next character; empty at the end."""
        while self.position == len(self.characters):
            if self.has_ended:
                return ""
            yield
        return self.characters[self.position]

    def skip_space(self) -> Reading[str]:
        """Like `peek`, after any whitespace."""
        while (character := (yield from self.peek())).isspace():
            self.position += 1
        return character

    def accept(self, text: str) -> Reading[bool]:
        """Read `text` if it comes next, else nothing."""
        start = self.position
        for character in text:
            if (yield from self.peek()) != character:
                self.position = start
                return False
            self.position += 1
        return True

    def accept_loosely(self, text: str) -> Reading[bool]:
        """Like `accept`, whatever the whitespace."""
        start = self.position
        for character in "".join(text.split()):
            if (yield from self.skip_space()) != character:
                self.position = start
                return False
            self.position += 1
        return True

    def word(self, pattern: str) -> Reading[str]:
        """The next run of characters that each match `pattern`."""
        yield from self.skip_space()
        start = self.position
        while re.fullmatch(pattern, (yield from self.peek())):
            self.position += 1
        return self.since(start)

    def json_string(self) -> Reading[str | None]:
        if not (yield from self.accept_loosely('"')):
            return None
        start, is_escaped = self.position - 1, False
        while character := (yield from self.peek()):
            self.position += 1
            if character == '"' and not is_escaped:
                break
            is_escaped = character == "\\" and not is_escaped
        try:
            value: str = json.loads(self.since(start))
            value.encode()  # An escape can spell half of a surrogate pair.
        except ValueError:
            return None
        return value
