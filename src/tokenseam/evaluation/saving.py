"""Writes files atomically, so that no reader sees half of one."""

import logging
from collections.abc import Iterable
from pathlib import Path

from tokenseam.checkpoint.cache import replacing
from tokenseam.errors import TokenseamError

log = logging.getLogger(__name__)


def save(path: Path, pieces: Iterable[str]) -> None:
    try:
        with (
            replacing(path) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file,
        ):
            file.writelines(pieces)
    except OSError as error:
        raise TokenseamError(f"cannot write {path} ({error.strerror}): make room, or check its folder") from error


def save_cached(path: Path, text: str) -> None:
    """Save a file of the cache. A failure is only a warning, since the file can be made again."""
    try:
        save(path, [text])
    except TokenseamError as error:
        log.warning("%s. Until then, each run makes this file anew.", error)
