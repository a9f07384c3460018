"""A probe is a function under `@probe` that yields its findings, in any module of model/, against/ or server/."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tokenseam.errors import TokenseamError
from tokenseam.text.table import text_or_bytes

Severity = Literal["error", "warning", "note"]
"""An error means wrong tokens now, a warning that a common engine gets them wrong, and a note is information."""


class Tokens(NamedTuple):
    ids: Sequence[int]
    spellings: Sequence[bytes]

    def labels(self) -> list[str]:
        """Each id with its text, or with its bytes if they are part of a character."""
        return [f"{token} {text_or_bytes(data)!r}" for token, data in zip(*self, strict=True)]


class Evidence(NamedTuple):
    """An input, and its expected and actual results: tokens, or a description where there are no ids."""

    input: str
    expected: Tokens | str
    actual: Tokens | str


@dataclass
class RepairedFiles:
    """The configs and templates that `--fix` will write. A finding's `repair` edits them."""

    generation_config: dict[str, Any]
    tokenizer_config: dict[str, Any]
    templates: dict[str, str]


Repair = Callable[[RepairedFiles], None]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    message: str
    evidence: Evidence
    fix: str
    repair: Repair | None = None
    code: str = ""
    """Filled in from the probe."""


class Skip(Exception):
    """Says why a probe cannot run. A probe that can still do the rest of its work yields it instead of raising."""


class NothingToCompare(Skip):
    """What the probe would compare does not exist, so no fault can hide behind the skip."""


class Abort(TokenseamError):
    """Ends the whole check, where any other `TokenseamError` only skips the probe that meets it."""


Findings = Iterator[Finding | Skip]


@dataclass(frozen=True)
class Probe:
    code: str
    name: str
    run: Callable[..., Findings]
    is_required: bool
    """Whether it makes a comparison that an option asks for, so that `--strict` fails if it cannot run."""


def probe(code: str, name: str, *, required: bool = False) -> Callable[[Callable[..., Findings]], Probe]:
    """Declare a probe. Several may share a code, and the name says what goes unchecked if it is skipped."""
    return lambda run: Probe(code, name, run, required)
