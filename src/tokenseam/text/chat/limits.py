"""Limits a template's time and output. The rendering thread checks them, since signals reach only the main thread."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence, Sized
from typing import Any

from tokenseam.errors import TokenseamError

MAX_SECONDS = 5.0
"""The most processor time for one rendering."""
MAX_CHARACTERS = 1_000_000
"""The most characters in the output or any intermediate value, on top of `_GROWTH` times the input's size."""
_GROWTH = 8
_VALUE_SIZE = 8
_MAX_BITS = 4096

_PADS = frozenset(["center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes"])
_INDENTS = ("indent", "expandtabs")
_WIDENS = ("tojson", "translate", "wordwrap", "urlize")
_FORMATS = ("%", "format", "format_map", "strftime")
_GROWING = frozenset([*_PADS, *_INDENTS, *_WIDENS, *_FORMATS, "*", "**", "round", "replace", "join"])
_WIDE_FIELD = re.compile(r"%[-+ #0-9.]*(\*|[0-9]{4})|%\(|\{[^{}]*:[^{}]*(\{|[0-9]{4})")


class LimitError(TokenseamError):
    pass


class GrowingList(list[Any]):
    """A list that may grow after other values have taken it in, and so make them grow too."""

    copies = 1
    """The most times that any one value may hold it."""


class Budget:
    def __init__(self, inputs: object, seconds: float) -> None:
        self._seconds, self._started = seconds, time.thread_time()
        self._look_again = time.monotonic() + seconds
        self._kept = 0
        self._unmeasured = inputs
        self._characters: float = MAX_CHARACTERS

    def tick(self) -> None:
        # The wall clock is far cheaper to read, and processor time cannot run ahead of it.
        if time.monotonic() > self._look_again:
            left = self._seconds - (time.thread_time() - self._started)
            if left <= 0:
                raise LimitError(f"it ran for more than {self._seconds:g} seconds")
            self._look_again = time.monotonic() + left

    def allow(self, size: float) -> None:
        self.tick()
        if size > self._characters and self._unmeasured is not None:
            # Few outputs are this long, so the inputs are measured only now.
            inputs, self._unmeasured, self._characters = self._unmeasured, None, float("inf")
            self._characters = MAX_CHARACTERS + _GROWTH * self.size(inputs)
        if size > self._characters:
            raise LimitError(f"it wrote more than {self._characters:,} characters")

    def size(self, value: object) -> int:
        """About the length of the value as text. A value that appears twice counts twice."""
        if type(value) is str:
            self.allow(total := _VALUE_SIZE + len(value))
            return total
        total, lists = self._measure(value)
        for each, count in lists:
            each.copies = max(each.copies, count)
        return total

    def _measure(self, value: object) -> tuple[int, list[tuple[GrowingList, int]]]:
        """The value's size, and how often it holds each list that may grow."""
        total, waiting = 0, [value]
        lists: dict[int, tuple[GrowingList, int]] = {}
        while waiting:
            value = waiting.pop()
            if type(value) is str:  # Most values are, and they add nothing to walk through.
                total += _VALUE_SIZE + len(value)
                continue
            total += _VALUE_SIZE + (len(value) if isinstance(value, str | bytes | range) else 0)
            if isinstance(value, dict):
                waiting += [*value, *value.values()]
            elif isinstance(value, list | tuple | set | MappingView):
                waiting += value  # type: ignore[arg-type]
                if isinstance(value, GrowingList):
                    lists[id(value)] = value, lists.get(id(value), (value, 0))[1] + 1
            elif isinstance(value, int) and value.bit_length() > _MAX_BITS:
                raise LimitError(f"it computed a number of more than {_MAX_BITS} bits")
            self.allow(total)
        self.allow(total)
        return total, [*lists.values()]

    def keep(self, value: object, holder: GrowingList) -> None:
        """Count a value that is added to a list in place, once for each copy. All such values share one limit."""
        (total, lists), copies = self._measure(value), holder.copies
        for each, count in lists:
            each.copies += count * copies
        self._kept += total * copies
        self.allow(self._kept)

    def join(self, pieces: Iterable[str]) -> str:
        kept, total = [], 0
        for piece in pieces:
            total += len(piece)
            self.allow(total)
            kept.append(piece)
        return "".join(kept)

    def each(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.tick()
            yield item

    def gather(self, items: Iterable[Any]) -> Iterator[Any]:
        """Pass on a lazy filter's items and limit their total size, since the template may keep them all."""
        total = 0
        for item in items:
            total += self.size(item)
            self.allow(total)
            yield item

    def check_result_size(self, operation: str, operands: Sequence[Any], options: Mapping[str, Any]) -> None:
        """Refuse an operation whose result would be too large before it is built, as nothing can interrupt it."""
        if operation not in _GROWING:
            return
        subject, *arguments = *operands, *options.values()
        numbers = [abs(each) for each in (subject, *arguments) if isinstance(each, int)]
        if operation in _PADS:
            self.allow(max(numbers, default=0))
        elif operation == "*" and len(numbers) == 1:
            self.allow(numbers[0] * (self.size([subject, *arguments]) - 3 * _VALUE_SIZE))
        elif operation in ("**", "round") and numbers and numbers[-1] > _MAX_BITS:
            raise LimitError(f"it computed a number of more than {_MAX_BITS} bits")
        elif operation == "replace" and len(arguments) > 1:
            self.allow(str(subject).count(str(arguments[0])) * len(str(arguments[1])))
        elif operation == "join" and arguments:
            self.allow(len(subject) * (len(arguments[0]) if isinstance(arguments[0], Sized) else 1))
        elif operation in _INDENTS:
            self.allow((len(re.findall(r"[^\S ]", str(subject))) + 1) * self._widest(arguments))
        elif operation in _WIDENS and self._widest(arguments) > 32:
            self.allow(self.size(subject) * self._widest(arguments))
        elif operation in _FORMATS and isinstance(subject, str | bytes):
            if _WIDE_FIELD.search(re.sub(r"\(\w*\)", "", str(subject))):
                raise LimitError("it formats a field of unbounded width")
            self.allow(len(re.findall("[%{]", str(subject))) * self.size(arguments))

    def _widest(self, arguments: Sequence[Any]) -> int:
        widths = (abs(each) if isinstance(each, int) else self.size(each) - _VALUE_SIZE for each in arguments)
        return max(widths, default=0)
