"""Helps `datasets` with the files of a task's data set as users save them."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow

from tokenseam.dataset.records import csv_layout
from tokenseam.errors import TokenseamError

log = logging.getLogger(__name__)


def csv_options(path: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """What `load_dataset` must be told of a data set in local CSV files, unless its task says so itself."""
    if not options.keys().isdisjoint(("sep", "delimiter", "skiprows", "header", "names", "column_names")):
        return {}
    files = [each for each in map(Path, _names(options.get("data_files"))) if each.is_file()] if path == "csv" else []
    # A folder's README may declare its own options, and other formats outrank CSV.
    if Path(path).is_dir() and not any(Path(path).glob("README.md")):
        found = [
            each for each in Path(path).rglob("*") if each.suffix.lower() in (".csv", ".parquet", ".json", ".jsonl")
        ]
        files = found if all(each.suffix.lower() == ".csv" for each in found) else []
    layouts = {csv_layout(each) for each in files}
    if len(layouts) > 1:
        raise TokenseamError("its CSV files differ in their separators or title rows, and must be saved alike")
    if not layouts:
        return {}
    delimiter, line = layouts.pop()
    # Left to itself, pandas takes answers such as "None" and "NA" for empty cells.
    return {"sep": delimiter, "skiprows": line - 1, "keep_default_na": False, "na_values": [""]}


def _names(given: Any) -> Iterator[str]:
    if isinstance(given, str):
        yield given
    elif given is not None:
        for each in given.values() if isinstance(given, Mapping) else given:
            yield from _names(each)


def warn_of_nulls(name: str, data_set: Any) -> None:
    """A task's template would write an empty cell into the prompt as `None`."""
    for split, rows in data_set.items() if isinstance(data_set, dict) else [("its", data_set)]:
        for column in rows.column_names:
            cells = rows.data.column(column)
            is_list = pyarrow.types.is_list(cells.type)
            if cells.null_count or (is_list and any(chunk.flatten().null_count for chunk in cells.chunks)):
                values = enumerate(cells.to_pylist(), 1)
                empty = [number for number, cell in values if cell is None or (is_list and None in cell)]
                log.warning(
                    "the data set %s has an empty cell under %r in %d of %s rows, first in row %d. A task may show it "
                    "as None: fill it in, or delete the row.",
                    *(name, column, len(empty), split if split == "its" else f"its {split}", empty[0]),
                )
