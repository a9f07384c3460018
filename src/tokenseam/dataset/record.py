"""One row of a file, before its columns are given a meaning."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 64_000_000


class Record(NamedTuple):
    line: int
    """The line on which it starts, or its number in a Parquet file."""
    names: Sequence[str]
    values: Sequence[Any]


@lru_cache(256)
def column_key(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    # "Question #" numbers the questions, and does not hold them.
    return re.sub(r"[\W_]", "", re.sub(r"#\s*$", "number", name.casefold()))
