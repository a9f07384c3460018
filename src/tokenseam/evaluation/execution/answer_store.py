"""Stores each answer as it finishes, so that a run that was killed can resume.

An answer's key is a hash of all that decided it: the weights, how they were run, the ids and the options. So nothing
needs invalidating: a changed run has other keys.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import fields
from datetime import date
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.checkpoint.lora import ADAPTER_CONFIG
from tokenseam.errors import TokenseamError
from tokenseam.evaluation.execution.work import Answer, EncodedRequest
from tokenseam.params import Location, SamplingParams

FILE = "requests.sqlite"
_VERSION = 1
# These files do not count as a model's, since a run's output may be written into the model's folder.
_NOT_OF_A_MODEL = (f"{FILE}*", "results.json", "*.jsonl", "*.html", "*.log", "*.lock", "*.partial", "*.logits")
# Options that came after the first stored keys. They enter a key only when set, so that those keys stay valid.
_LATER_OPTIONS = ("token_healing", "cache_salt", "logprob_token_ids")


class AnswerStore:
    """The answers of one model, run in one way."""

    def __init__(self, database: sqlite3.Connection, identity: Mapping[str, Any]) -> None:
        self._database = database
        self._identity = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())

    @property
    def identity(self) -> bytes:
        return self._identity.digest()

    def find(self, work: EncodedRequest | bytes) -> Answer | None:
        row = self._database.execute("SELECT answer FROM answers WHERE key = ?", [self._key(work)]).fetchone()
        with _damage_reported():
            return list(json.loads(row[0])) if row else None

    def keep(self, work: EncodedRequest | bytes, answer: Answer) -> None:
        self._database.execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", [self._key(work), json.dumps(answer)])

    def _key(self, work: EncodedRequest | bytes) -> bytes:
        """Bytes are a hash of a data set's document."""
        if isinstance(work, bytes):
            return hashlib.sha256(self.identity + work).digest()
        parts = (work.context, *work.choices)
        digest = self._identity.copy()
        digest.update(f"[{[len(ids) for ids in parts]}, {_options_text(work.params)}]".encode())
        for ids in parts:
            digest.update(ids)
        return digest.digest()


@contextmanager
def _damage_reported() -> Iterator[None]:
    """SQLite has no checksums, so damage inside a value shows only when the value is parsed."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise sqlite3.DatabaseError("a stored value is damaged") from error


def _options_text(params: SamplingParams | None) -> str:
    if params is None:
        return "None"
    values = [(each, getattr(params, each.name)) for each in fields(params)]
    kept = [
        f"{each.name}={value!r}" for each, value in values if each.name not in _LATER_OPTIONS or value != each.default
    ]
    return f"SamplingParams({', '.join(kept)})"


@contextmanager
def open_database(folder: Path) -> Iterator[sqlite3.Connection]:
    """Open the folder's database of answers, and lock it against other runs."""
    path = folder / FILE
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TokenseamError(f"cannot make the folder {folder} ({error.strerror}): give --output another") from error
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            # With an exclusive lock, SQLite's write-ahead log needs no shared memory, which network folders lack. With
            # synchronous=NORMAL, a commit does not wait for the disk.
            database.executescript("PRAGMA locking_mode=EXCLUSIVE; PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")
            if (found := database.execute("PRAGMA user_version").fetchone()[0]) > _VERSION:
                raise TokenseamError(
                    f"{path} has format version {found}, and this tokenseam reads up to {_VERSION}: "
                    "upgrade tokenseam, or give --output another folder"
                )
            if path.stat().st_size % database.execute("PRAGMA page_size").fetchone()[0]:
                raise sqlite3.DatabaseError("it is cut short")  # SQLite would read the missing bytes as zeros.
            database.executescript(
                f"PRAGMA user_version={_VERSION};"
                "CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, answer TEXT) WITHOUT ROWID;"
                "CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT)"
            )
            yield database
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise TokenseamError(f"another run is writing to {folder}: wait, or give --output another") from error
        raise TokenseamError(f"cannot use {path} ({error}): check the disk, or delete it to start afresh") from error


def first_date(database: sqlite3.Connection, today: date) -> date:
    """The day on which the folder was first used, so that a run that resumes on a later day has the same prompts."""
    database.execute("INSERT OR IGNORE INTO settings VALUES ('date', ?)", [today.isoformat()])
    with _damage_reported():
        return date.fromisoformat(database.execute("SELECT value FROM settings WHERE name = 'date'").fetchone()[0])


def mark_if_new(database: sqlite3.Connection) -> None:
    """Record that the folder was begun by a release that has the native backend."""
    database.execute("INSERT OR IGNORE INTO settings SELECT 'native', 'known' WHERE NOT EXISTS (SELECT * FROM answers)")


def predates_native(database: sqlite3.Connection) -> bool:
    """Whether the first release began the folder, whose `auto` must then still mean what it meant there."""
    return not database.execute("SELECT * FROM settings WHERE name = 'native'").fetchone()


def weights_stamp(model: str, revision: str | None, base: Location | None = None) -> list[Any]:
    """A value that changes whenever a model's files do, or those of an adapter's base."""
    checkpoint = find_checkpoint(model, revision)
    if checkpoint.commit:
        stamp: list[Any] = [model, checkpoint.commit]
    else:
        paths = [checkpoint.locate(file) for file in sorted(checkpoint.files)]
        stamp = [_file_stamp(path) for path in paths if path.exists() and not _is_output(path)]
    adapter = checkpoint.config(ADAPTER_CONFIG)
    if base is not None:
        stamp.append(weights_stamp(str(base), None))
    elif named := adapter.get("base_model_name_or_path"):
        stamp.append(weights_stamp(named, str(adapter["revision"]) if adapter.get("revision") else None))
    return stamp


def _is_output(path: Path) -> bool:
    return any(fnmatch(path.name, pattern) for pattern in _NOT_OF_A_MODEL)


def _file_stamp(path: Path) -> list[Any]:
    # The ctime is included, since fine-tunes of one model have the same sizes and a copy can keep its mtime.
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
