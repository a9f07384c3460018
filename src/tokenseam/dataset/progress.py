"""A progress bar over the rows of a file, shown on a terminal only."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tqdm import tqdm

from tokenseam.dataset.rows import Row


def with_progress(rows: Iterable[Row], path: Path, action: str) -> Iterator[Row]:
    with tqdm(desc=action, unit=" rows", leave=False, disable=None) as bar, _cleared_for_warnings(bar.clear):
        lines = 0
        for count, row in enumerate(rows, 1):
            if count == 1 and not bar.disable:
                lines = _line_count(path)
            # A row may take several lines, so the total is estimated from the share of the lines that is done.
            bar.total = max(count, round(count * lines / row.line)) if lines > 1 else None
            bar.update()
            yield row


def _cleared_for_warnings(clear: Callable[[], None]) -> ExitStack:
    """A warning would otherwise go on from the end of the bar's line."""

    def clear_first(record: logging.LogRecord) -> bool:
        clear()
        return True

    stack = ExitStack()
    for handler in logging.getLogger("tokenseam").handlers:
        handler.addFilter(clear_first)
        stack.callback(handler.removeFilter, clear_first)
    return stack


def _line_count(path: Path) -> int:
    """0 for a pipe, which can be read only once."""
    if not path.is_file():
        return 0
    if path.suffix.lower() == ".parquet":
        from pyarrow.parquet import read_metadata

        return int(read_metadata(path).num_rows)
    with path.open("rb") as file:
        return sum(chunk.count(b"\n") for chunk in iter(partial(file.read, 2**20), b""))
