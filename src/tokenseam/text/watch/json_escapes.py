"""The two spellings in JSON strings that llguidance lacks, `\\/` and a bare DEL, rewritten as escapes that it takes."""

import re
from functools import lru_cache

from tokenseam.text.table import TokenTable

ALL_TEXT_IS_JSON = "# Outside its JSON strings, this grammar has only ASCII and free text.\n"
"""The first line of a Lark grammar in which an escape may stand for any other character."""

_ESCAPE_OR_DEL = re.compile(rb"\\.|\x7f", re.DOTALL)
_REWRITTEN = {b"\\/": b"\\u002f", b"\x7f": b"\\u007f"}


def ends_in_escape(data: bytes, in_escape: bool) -> bool:
    """Whether a backslash awaits its letter after `data`. `in_escape` says the same of the text before."""
    rest = data.rstrip(b"\\")
    return (len(data) - len(rest) + (in_escape and not rest)) % 2 == 1


def rewritten(data: bytes, in_escape: bool) -> bytes:
    before = b"\\" * in_escape
    return _ESCAPE_OR_DEL.sub(lambda found: _REWRITTEN.get(found[0], found[0]), before + data)[len(before) :]


@lru_cache(maxsize=8)
def rewritten_tokens(table: TokenTable, in_escape: bool) -> dict[int, bytes]:
    """The new bytes of each token that rewriting changes."""
    return {
        token: changed
        for token, data in enumerate(table.token_bytes)
        if (b"/" in data or b"\x7f" in data)
        and token not in table.control_ids
        and (changed := rewritten(data, in_escape)) != data
    }
