"""Writes replies as JSON."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

_ITEMS_AT_ONCE = 256
_PART_SIZE = 1 << 18

# ASCII, because some clients also break a stream's lines at U+2028 and U+0085.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_in_steps(value: Any) -> Iterator[str]:
    """The same text in short steps. The encoder keeps the interpreter's lock, so one long call stops every thread.

    An iterator is written as a list. A list of one item, such as a chunk's choices, may hide a large one.
    """
    if isinstance(value, dict):
        yield "{"
        for index, (key, each) in enumerate(value.items()):
            yield f"{',' * bool(index)}{to_json(key)}:"
            yield from json_in_steps(each)
        yield "}"
    elif isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield ("," if start else "[") + to_json(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    elif isinstance(value, Iterator) or (isinstance(value, list) and len(value) == 1):
        yield "["
        for index, each in enumerate(value):
            yield "," * bool(index)
            yield from json_in_steps(each)
        yield "]"
    else:
        yield to_json(value)


def in_parts(texts: Iterable[str]) -> list[bytes]:
    """The texts, joined into parts of a good size for one write to a socket."""
    parts, part = [], bytearray()
    for text in texts:
        part += text.encode()
        if len(part) >= _PART_SIZE:
            parts.append(bytes(part))
            part.clear()
    return [*parts, bytes(part)] if part else parts
