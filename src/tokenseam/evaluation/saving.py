"""Writes files atomically, so that no reader sees half of one."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from tokenseam.errors import TokenseamError

log = logging.getLogger(__name__)


def save(path: Path, pieces: Iterable[str]) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            try:
                file.writelines(pieces)
                file.close()
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise TokenseamError(f"cannot write {path} ({error.strerror}): make room, or check its folder") from error


def save_cached(path: Path, text: str) -> None:
    """Save a file of the cache. A failure is only a warning, since the file can be made again."""
    try:
        save(path, [text])
    except TokenseamError as error:
        log.warning("%s. Until then, each run makes this file anew.", error)
