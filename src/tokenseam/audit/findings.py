"""What a probe finds, and the report that holds it all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tokenseam.text.table import text_or_bytes

Severity = Literal["error", "warning", "note"]
"""Wrong tokens now; a common engine will get them wrong; worth knowing."""


class Tokens(NamedTuple):
    ids: Sequence[int]
    spellings: Sequence[bytes]

    def labels(self) -> list[str]:
        """Each id with its text, or with its bytes if they are part of a character."""
        return [f"{token} {text_or_bytes(data)!r}" for token, data in zip(*self, strict=True)]


class Evidence(NamedTuple):
    """A side is told in words where it has no ids."""

    input: str
    expected: Tokens | str
    actual: Tokens | str


@dataclass
class Draft:
    """What `--fix` is going to write."""

    generation_config: dict[str, Any]
    tokenizer_config: dict[str, Any]
    templates: dict[str, str]


Mend = Callable[[Draft], None]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    message: str
    evidence: Evidence
    fix: str
    mend: Mend | None = None
    code: str = ""
    """Filled in from the probe."""


class Skipped(NamedTuple):
    code: str
    probe: str
    reason: str


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)

    @property
    def passed(self) -> list[str]:
        """The codes whose probes all ran and found nothing."""
        others = {each.code for each in self.findings} | {each.code for each in self.skipped}
        return sorted(set(self.tried) - others)

    def fails(self, strict: bool) -> bool:
        return any(each.severity == "error" or (strict and each.severity == "warning") for each in self.findings)

    def as_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "findings": list(map(_finding_json, self.findings)),
            "skipped": [each._asdict() for each in self.skipped],
            "passed": self.passed,
        }


def _finding_json(finding: Finding) -> dict[str, Any]:
    def side(value: Tokens | str) -> dict[str, Any]:
        if isinstance(value, str):
            return {"text": value}
        return {"token_ids": value.ids, "tokens": [each.decode(errors="backslashreplace") for each in value.spellings]}

    given, expected, actual = finding.evidence
    return {
        "code": finding.code,
        "severity": finding.severity,
        "message": finding.message,
        "evidence": {"input": given, "expected": side(expected), "actual": side(actual)},
        "fix": finding.fix,
    }
