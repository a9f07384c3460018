"""Where tokenseam keeps what it can make again, and how it writes a file so that no reader sees half of it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("TOKENSEAM_CACHE"):
        return Path(chosen).expanduser()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tokenseam"
    except RuntimeError:  # A user with no home gets the one that Docker would give, which may be read-only.
        return Path("/.cache/tokenseam")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the path's place. Of several processes that do so at once, the last wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
