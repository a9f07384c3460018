"""What each request gave the model and got back. The ids are kept on disk, so that memory does not grow with them."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tokenseam.evaluation.execution.work import Ids


class DocumentKey(NamedTuple):
    task: str
    document: int | None


class RequestRecord(NamedTuple):
    """One request, as the model saw it."""

    parts: list[tuple[Ids, Ids]]
    """A context, and what was scored or generated after it. A rolling request and a data set's row have several."""
    logprob: float | None
    """None for a generation."""
    text: str | None = None
    finish_reason: str | None = None


class Records(Mapping[DocumentKey, list[RequestRecord]]):
    """Each document's requests, in the order in which they were added."""

    def __init__(self) -> None:
        self._numbers: dict[DocumentKey, list[int | None]] = {}
        # With no name, SQLite makes a private file once its cache is full, and deletes it on closing.
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute("CREATE TABLE records (record BLOB)")

    def add(self, source: DocumentKey, record: RequestRecord) -> None:
        added = self._database.execute("INSERT INTO records VALUES (?)", [pickle.dumps(record)])
        self._numbers.setdefault(source, []).append(added.lastrowid)

    def __getitem__(self, source: DocumentKey) -> list[RequestRecord]:
        query = "SELECT record FROM records WHERE rowid = ?"
        return [pickle.loads(self._database.execute(query, [each]).fetchone()[0]) for each in self._numbers[source]]

    def __iter__(self) -> Iterator[DocumentKey]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)
