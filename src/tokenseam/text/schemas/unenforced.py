"""Tells whoever gave a schema which of its parts cannot be enforced."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

from tokenseam.errors import TokenseamError

log = logging.getLogger(__name__)

_NAMED_IN_A_MESSAGE = 5
_collected: ContextVar[list[str]] = ContextVar("collected")


def report_unenforced(owner: str, parts: Sequence[str], strict: bool) -> None:
    """Refuse the parts under `strict`, and otherwise warn of them. `owner` names the schema."""
    if not (distinct := list(dict.fromkeys(parts))):
        return
    others = len(distinct) - _NAMED_IN_A_MESSAGE
    listed = ", ".join(distinct[:_NAMED_IN_A_MESSAGE]) + (f" and {others:,} more" if others > 0 else "")
    fact = f"{owner} has {listed}, which cannot be enforced"
    if strict:
        raise TokenseamError(f"{fact}: remove that, or turn strict off")
    warning = f"{fact}, so the output may not keep to that."
    _collected.get([]).append(warning)
    _warn_once(warning)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Gives a list that gains every warning of this context. The log has each only once, whoever caused it."""
    warnings: list[str] = []
    token = _collected.set(warnings)
    try:
        yield warnings
    finally:
        _collected.reset(token)


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    log.warning("%s", message)
