"""Reads an escape such as `\\u00e9` as its character. In an `enum` or under a `pattern`, llguidance takes only that.

Some models write all JSON in ASCII, and would otherwise be led to another value.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from tokenseam.text.table import TokenTable
from tokenseam.text.watch.json_escapes import rewritten

Accepts = Callable[[bytes], bool]

_HEX, _HIGH, _LOW = rb"[0-9a-fA-F]", rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_UNFINISHED = rb"\\(?:u%b{0,3})?" % _HEX
_ESCAPE = re.compile(
    rb"(?P<begun>%b(?:%b)?\Z|%b\Z)|(?P<whole>%b%b|\\u(?!00[0-7]|[dD][89a-fA-F])%b{4})|\\."
    % (_HIGH, _UNFINISHED, _UNFINISHED, _HIGH, _LOW, _HEX),
    re.DOTALL,
)
_ESCAPE_LENGTH = 6
_FIRST_BYTES = [bytes([byte]) for byte in range(0xC2, 0xF5)]
"""Those with which UTF-8 begins a character above ASCII."""
_HIGHS, _LOWS, _FIRST_OF_PAIRS = range(0xD800, 0xDC00), range(0xDC00, 0xE000), 0x10000


def decoded(data: bytes) -> tuple[bytes, bytes]:
    """The text with its escapes above ASCII as characters, and the unfinished escape that ends it."""
    parts, done = [], 0
    for found in _ESCAPE.finditer(data):
        if found["begun"]:
            data, begun = data[: found.start()], found[0]
            break
        if found["whole"]:
            parts += [data[done : found.start()], json.loads(b'"%b"' % found[0]).encode()]
            done = found.end()
    else:
        begun = b""
    return rewritten(b"".join(parts) + data[done:], False), begun


def tokens_that_fit(table: TokenTable, begun: bytes, accepts: Accepts, allowed: NDArray[np.bool_]) -> list[int]:
    """The tokens beyond `allowed` that may follow `begun`. `accepts` judges a text in that escape's place."""
    accepts = cache(accepts)
    if begun:
        groups = _going_on(table, len(begun) % _ESCAPE_LENGTH).items()
        left = [tokens for head, tokens in groups if not allowed[tokens].all() and _fits(begun + head, accepts)]
    else:
        tokens, leads = _beginning(table)
        left = [tokens[allowed[leads] | (leads == tokens)]]
    untried = (token for tokens in left for token in tokens[~allowed[tokens]].tolist())
    return [token for token in untried if _fits(begun + table.bytes_of(token), accepts)]


@lru_cache(maxsize=4)
def _beginning(table: TokenTable) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The tokens that may begin an escape. Each has the token that spells its text before that, or else itself."""
    ids = {data: token for token, data in enumerate(table.token_bytes) if token not in table.control_ids}
    leads = {
        token: ids.get(data.partition(b"\\")[0] or data, token)
        for data, token in ids.items()
        if b"\\u" in data or data.endswith(b"\\")
    }
    return np.array([*leads], np.intp), np.array([*leads.values()], np.intp)


@lru_cache(maxsize=4 * _ESCAPE_LENGTH)
def _going_on(table: TokenTable, written: int) -> dict[bytes, NDArray[np.intp]]:
    """The tokens that may follow so many bytes of an escape, by their text up to the first byte after it."""
    missing = [rb"\\", b"u", *[_HEX] * 4][written:]
    pattern = re.compile(b"".join(rb"(?:%b|\Z)" % each for each in missing) + b".?", re.DOTALL)
    groups: dict[bytes, list[int]] = {}
    for token, data in enumerate(table.token_bytes):
        if data and token not in table.control_ids and (head := pattern.match(data)):
            groups.setdefault(head[0], []).append(token)
    return {head: np.array(tokens, np.intp) for head, tokens in groups.items()}


def _fits(data: bytes, accepts: Accepts) -> bool:
    text, begun = decoded(data)
    if not accepts(text):
        return False
    if not begun or accepts(text + begun):
        return True
    if len(begun) <= len(b"\\u"):
        return any(accepts(text + each) for each in _FIRST_BYTES)
    return any(_any_accepted(each, lambda start: accepts(text + start)) for each in _code_points(begun))


def _code_points(begun: bytes) -> Iterator[range]:
    """Those above ASCII that the unfinished escape may come to stand for."""

    def units(digits: bytes, within: range) -> range:
        first, last = (int(digits.ljust(4, filler), 16) for filler in (b"0", b"f"))
        return range(max(first, within.start), min(last + 1, within.stop))

    def paired(high: int, low: int) -> int:
        return _FIRST_OF_PAIRS + (high - _HIGHS.start) * len(_LOWS) + low - _LOWS.start

    yield units(begun[2:6], range(0x80, _HIGHS.start))
    yield units(begun[2:6], range(_LOWS.stop, _FIRST_OF_PAIRS))
    if (highs := units(begun[2:6], _HIGHS)) and (lows := units(begun[8:], _LOWS)):
        yield range(paired(highs[0], lows[0]), paired(highs[-1], lows[-1]) + 1)


def _any_accepted(code_points: range, accepts: Accepts) -> bool:
    """UTF-8 keeps their order, so a range is ruled out by the bytes that its first and last character share."""
    if not code_points:
        return False
    first, last = chr(code_points[0]).encode(), chr(code_points[-1]).encode()
    if not accepts(first[: len(commonprefix([first, last]))]):  # noqa: RUF071 (these are not paths)
        return False
    # Splitting at a round number gives halves that share more bytes.
    shift = (code_points[0] ^ code_points[-1]).bit_length() - 1
    middle = 0 if first == last else (code_points[-1] >> shift << shift) - code_points[0]
    return not middle or _any_accepted(code_points[:middle], accepts) or _any_accepted(code_points[middle:], accepts)
