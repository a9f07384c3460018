"""Where tokenseam keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("TOKENSEAM_CACHE"):
        return Path(chosen).expanduser()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tokenseam"
    except RuntimeError:  # A user with no home gets the one that Docker would give, which may be read-only.
        return Path("/.cache/tokenseam")
