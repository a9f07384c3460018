"""Makes results fit to publish: JSON's own types, and no path that shows where they were made or by whom."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """Convert to JSON's types. Infinity, NaN and a task's functions become strings."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(item) for item in value]
    return value if isinstance(value, float) and math.isfinite(value) else str(value)


def without_paths(value: Any) -> Any:
    """A plain copy, in which a path is cut to its last name, and the user's folders are taken out of other text."""
    if isinstance(value := plain(value), dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    if not isinstance(value, str):
        return value
    if _leads_outside(value):
        return "/".join(_names(value)[-1:])
    value = re.sub(r"(?<=://)[^/@\s]+@", "", value)  # A URL may hold a user's name and password.
    # A function's source, or its repr, may name a file.
    for folder, short in ((Path.cwd(), "."), (_home(), "~")):
        if len(folder.parts) > 1:
            value = re.sub(rf"(?<![\w.]){re.escape(str(folder))}(?![\w-])", short, value)
    return value


def public_names(models: Sequence[str]) -> list[str]:
    """Like `without_paths`, but each path keeps as many of its last names as tell it from the others."""
    paths = {model: _names(model) for model in models if _leads_outside(model)}

    def shortest(model: str) -> str:
        own = paths[model]
        others = [names for other in models if (names := paths.get(other) or other.split("/")) != own]
        count = next((n for n in range(1, len(own)) if all(names[-n:] != own[-n:] for names in others)), len(own))
        return "/".join(own[-count:])

    return [shortest(model) if model in paths else model for model in models]


def _leads_outside(text: str) -> bool:
    """Whether it is a path that begins above the working folder. "/no_think" is none."""
    path = _expanded(text)
    if len(path.parts) < 2 or "\n" in text or not (path.is_absolute() or path.parts[0] == os.pardir):
        return False
    # A path in an earlier run's results may be another machine's.
    return os.path.lexists(Path(*path.parts[:2])) or (len(path.parts) > 2 and " " not in "".join(path.parts[:2]))


def _names(path: str) -> list[str]:
    """A path's parts below the root, with ~ for the home folder, whose name is the user's."""
    whole, home = Path(os.path.normpath(_expanded(path).absolute())), _home()
    return ["~", *whole.relative_to(home).parts] if whole.is_relative_to(home) else list(whole.parts[1:])


def _expanded(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111  # Path.expanduser fails on text such as "~5 words".


def _home() -> Path:
    return _expanded("~")
