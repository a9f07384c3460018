"""Changes the process's global state for the length of a block, for libraries that have no other setting."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

_LOCK = threading.Lock()
# A stack for each variable, so that where blocks overlap on several threads, the last to end restores the user's value.
_EARLIER_VALUES: defaultdict[str, list[str | None]] = defaultdict(list)


@contextmanager
def patched_environment(variables: Mapping[str, str]) -> Iterator[None]:
    with _LOCK:
        for name, value in variables.items():
            _EARLIER_VALUES[name].append(os.environ.get(name))
            os.environ[name] = value
    try:
        yield
    finally:
        with _LOCK:
            for name in variables:
                _set(name, _EARLIER_VALUES[name].pop())


@contextmanager
def restored_environment() -> Iterator[None]:
    """Undo what libraries write to the environment inside the block, as several do when they are imported."""
    with _LOCK:
        before = dict(os.environ)
    try:
        yield
    finally:
        with _LOCK:
            for name in {name for name, _ in before.items() ^ dict(os.environ).items()} - _EARLIER_VALUES.keys():
                _set(name, before.get(name))


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextmanager
def patched_attributes(owner: object, **values: object) -> Iterator[None]:
    """Replace attributes of a module or a class. One that it lacks is an error."""
    with ExitStack() as undo:
        for name, value in values.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def patched_log_level(name: str, level: int) -> Iterator[None]:
    logger = logging.getLogger(name)
    with ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(level)
        yield
