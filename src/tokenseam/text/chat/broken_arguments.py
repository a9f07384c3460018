"""Makes an object of arguments that a model cut short or got wrong, since templates take no other."""

import json
import re
from contextlib import suppress
from typing import Any

KEY = "invalid_json"
_STRING_OR_MARK = re.compile(r'"(?:[^"\\]|\\.)*+(?P<closed>")?|[{}\[\],]', re.DOTALL)
_CUT_ESCAPE = re.compile(r"(\\u[dD][89abAB][0-9a-fA-F]{2})?(\\(u[0-9a-fA-F]{0,3})?)?\Z")
_LONGEST_ESCAPE = 12


def completed(text: str) -> dict[str, Any]:
    """The object that `text` begins, less a last entry that has no value yet; else `text` itself under `KEY`."""
    closers: list[str] = []
    last_entry, is_in_string = 0, False
    for found in _STRING_OR_MARK.finditer(text):
        mark = found[0][0]
        is_in_string = mark == '"' and not found["closed"]
        if mark in "{[":
            closers.append("}" if mark == "{" else "]")
        elif mark in "}]":
            del closers[-1:]
        if mark in "{[,":
            last_entry = found.start() if mark == "," else found.end()
    endings = [text, text[:last_entry]]
    if is_in_string:
        cut = _CUT_ESCAPE.search(text, max(0, len(text) - _LONGEST_ESCAPE))
        endings = [text[: cut.start() if cut else None] + '"', text + '"', text[:last_entry]]
    for ending in endings if closers else ():
        with suppress(ValueError, RecursionError):
            return dict(json.loads(ending + "".join(reversed(closers))))
    return {KEY: text}
