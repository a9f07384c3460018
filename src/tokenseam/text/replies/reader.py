"""Reads a text that is still arriving as if it were all there.

Each method is a generator that pauses until it has the characters to decide. So what a caller reads cannot depend on
where the text was split.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

_LONGEST_WORD = 256
_REREADS = 8


def finished(reading: Reading[_Result]) -> _Result:
    """The result of reading a text that has ended."""
    try:
        next(reading)
    except StopIteration as stop:
        result: _Result = stop.value
        return result
    raise AssertionError("the reader waits for more text")


class StreamReader:
    def __init__(self, whole_text: str | None = None, endings: Sequence[str] = ()) -> None:
        self.characters = list(whole_text or "")
        self.has_ended = whole_text is not None
        self.has_met_end = False
        """Whether the end was reached since this was last cleared. It tells a cut text from a wrong one."""
        self.position = 0
        self.endings = endings
        """The spellings of the stop ids, one of which an output option may leave at the end of the text."""
        self._taken = self._reread = 0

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
                self.has_met_end = True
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

    def accept_end(self) -> Reading[bool]:
        """Read to the end, if only whitespace and a stop id's spelling are left."""
        start = self.position
        if not (yield from self.skip_space()):
            return True
        here = self.position
        for ending in self.endings:
            if (yield from self.accept(ending)) and not (yield from self.peek()):
                return True
            self.position = here
        self.position = start
        return False

    def look_ahead(self, reading: Reading[_Result]) -> Reading[_Result]:
        """The reading's result, with nothing read."""
        start = self.position
        result = yield from reading
        self.position = start
        return result

    def go_back(self, start: int) -> None:
        """Return to `start`, unless so much was read twice already that the time would no longer be linear."""
        if self._reread < _REREADS * self.position:
            self._reread += self.position - start
            self.position = start

    def read_until(
        self, starts: str, accept_end: Callable[[], Reading[bool]], write: Callable[[str], None]
    ) -> Reading[bool]:
        """Pass on characters until `accept_end`, which is tried at each of `starts`, succeeds. False if none does."""
        while character := (yield from self.peek()):
            if character in starts:
                start, self.has_met_end = self.position, False
                if (yield from accept_end()):
                    return True
                if self.has_met_end:
                    self.position = len(self.characters)
                    return False
                self.position = start
            self.position += 1
            write(character)
        return False

    def word(self, pattern: str) -> Reading[str]:
        """The next run of characters that each match `pattern`."""
        yield from self.skip_space()
        start = self.position
        while self.position - start < _LONGEST_WORD and re.fullmatch(pattern, (yield from self.peek())):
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
