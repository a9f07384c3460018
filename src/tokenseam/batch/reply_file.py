"""The JSON Lines file of replies, which is also all that a later run needs to resume.

A row is appended as soon as it finishes, so a kill loses no finished row to a slow one before it. When the run ends,
the lines are put in the order of the input.
"""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from tokenseam.checkpoint.cache import replacing
from tokenseam.errors import TokenseamError

VERSION = 1
WAY_OUT = "give --output another file, or delete this one to start afresh"
_LINE_START = b'{"version": '


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class ReplyFile:
    def __init__(self, path: Path, file: BinaryIO, index: sqlite3.Connection) -> None:
        self.path = path
        self.settings: dict[str, Any] | None = None
        """Those with which its replies were made. None while it has none."""
        self._file = file
        self._index = index
        self._lines = 0
        self._is_in_order = True
        # `input` is the digest of the row that was answered, and NULL for a row that failed.
        index.execute("CREATE TABLE rows (row INTEGER PRIMARY KEY, start INTEGER, input TEXT, is_cut INTEGER)")
        self._end = self._read()

    def answered_input(self, row: int) -> str | None:
        """The digest of the input that has a reply at this row, if any has."""
        found = self._index.execute("SELECT input FROM rows WHERE row = ?", [row]).fetchone()
        return found[0] if found else None

    def count_answered(self, from_row: int = 0) -> int:
        return int(self._index.execute("SELECT count(input) FROM rows WHERE row >= ?", [from_row]).fetchone()[0])

    def count_cut(self) -> int:
        return int(self._index.execute("SELECT count(*) FROM rows WHERE is_cut").fetchone()[0])

    def append(self, record: Mapping[str, Any]) -> None:
        # Bytes become lists of numbers. The error handler writes half a surrogate pair as its JSON escape.
        text = json.dumps({"version": VERSION, **record}, ensure_ascii=False, default=list) + "\n"
        line = text.encode(errors="backslashreplace")
        if self._file.seek(0, os.SEEK_END) > self._end:
            self._file.truncate(self._end)
        self._file.write(line)
        self._file.flush()
        self._note(record, self._end)
        self._end += len(line)

    def finish(self, rows: int) -> None:
        """Leave one line for each of the input's rows, in order. A row's last line replaces its earlier errors."""
        if self._is_in_order and self._lines == rows:
            self._file.truncate(self._end)
            return
        with replacing(self.path.resolve()) as partial, partial.open("wb") as ordered:
            for (start,) in self._index.execute("SELECT start FROM rows WHERE row < ? ORDER BY row", [rows]):
                self._file.seek(start)
                ordered.write(self._file.readline())
            partial.chmod(self.path.stat().st_mode)
            self._file.close()

    def _read(self) -> int:
        """Index the lines, and return where the whole ones end. A kill may have left a part of one more."""
        self._file.seek(0)
        end = 0
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                break
            try:
                record = json.loads(line)
                if record["version"] > VERSION:
                    raise TokenseamError(
                        f"{self.path} has format version {record['version']}, and this tokenseam reads up to "
                        f"{VERSION}: upgrade tokenseam, or give --output another file"
                    )
                self._note(record, end)
            except (ValueError, LookupError, TypeError) as error:
                raise TokenseamError(f"{self.path}, line {number} is not a reply from generate: {WAY_OUT}") from error
            end += len(line)
        return end

    def _note(self, record: Mapping[str, Any], start: int) -> None:
        answered, is_cut = None, False
        if "error" not in record:
            answered = digest(record["input"])
            is_cut = any(output["finish_reason"] == "length" for output in record["outputs"])
            self.settings = self.settings or dict(record["settings"])
            if record["settings"] != self.settings:
                raise TokenseamError(f"{self.path} holds replies that were made with different settings: {WAY_OUT}")
        row = int(record["row"])
        self._index.execute("INSERT OR REPLACE INTO rows VALUES (?, ?, ?, ?)", [row, start, answered, is_cut])
        self._is_in_order &= row == self._lines
        self._lines += 1


@contextmanager
def open_replies(path: Path) -> Iterator[ReplyFile]:
    """Open or make the file, and lock it against other runs. Nothing in it changes until a row is appended."""
    if path.exists() and not path.is_file():
        raise TokenseamError(f"{path} is not a plain file, so no run could resume from it: give --output a file")
    lock = Path(f"{path.resolve()}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            FileLock(lock, timeout=0),
            path.open("a+b") as file,
            # A database without a name is a temporary file, so the index takes little memory however long it is.
            closing(sqlite3.connect("")) as index,
        ):
            try:
                yield ReplyFile(path, file, index)
            finally:
                file.close()
                if not path.stat().st_size:
                    path.unlink()
                lock.unlink(missing_ok=True)
    except Timeout as error:
        raise TokenseamError(f"another run is writing to {path}: wait, or give --output another file") from error
    except OSError as error:
        raise TokenseamError(f"cannot write {path} ({error.strerror}): make room, or check its folder") from error
