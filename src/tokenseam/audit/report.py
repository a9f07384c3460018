"""Finds and runs the probes, and collects what they yield in a report."""

import importlib
import pkgutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

from tokenseam.audit.probes import Abort, Finding, NothingToCompare, Probe, Severity, Skip, Tokens
from tokenseam.errors import TokenseamError

Group = Literal["model", "against", "server", "dataset"]


class Skipped(NamedTuple):
    code: str
    probe: str
    reason: str


@dataclass
class CheckReport:
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)
    unchecked: set[str] = field(default_factory=set)
    """The codes of comparisons that were asked for and could not be made."""

    @property
    def passed(self) -> list[str]:
        """The codes whose probes all ran and found nothing."""
        others = {each.code for each in self.findings} | {each.code for each in self.skipped}
        return sorted(set(self.tried) - others)

    def fails(self, strict: bool) -> bool:
        severities = {each.severity for each in self.findings}
        return "error" in severities or (strict and ("warning" in severities or bool(self.unchecked)))

    def as_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "findings": list(map(_finding_json, self.findings)),
            "skipped": [each._asdict() for each in self.skipped],
            "unchecked": sorted(self.unchecked),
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


def probes_of(group: Group) -> list[Probe]:
    package = importlib.import_module(f"{__package__}.{group}")
    names = [each.name for each in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")]
    return [each for name in names for each in vars(importlib.import_module(name)).values() if isinstance(each, Probe)]


def all_codes() -> list[str]:
    return sorted({each.code for group in get_args(Group) for each in probes_of(group)})


def run_probes(report: CheckReport, group: Group, *targets: object, skip: Collection[str] = ()) -> CheckReport:
    """Add the group's results to the report, whose findings stay in order of severity."""
    for each in probes_of(group):
        report.tried.append(each.code)
        for result in [Skip("left out by --skip")] if each.code in skip else _results(each, targets):
            if isinstance(result, Finding):
                report.findings.append(replace(result, code=each.code))
            else:
                report.skipped.append(Skipped(each.code, each.name, str(result)))
                if each.is_required and each.code not in skip and not isinstance(result, NothingToCompare):
                    report.unchecked.add(each.code)
    report.findings.sort(key=lambda finding: get_args(Severity).index(finding.severity))
    return report


def _results(each: Probe, targets: tuple[object, ...]) -> Iterator[Finding | Exception]:
    try:
        yield from each.run(*targets)
    except Abort:
        raise
    except (Skip, TokenseamError) as reason:
        yield reason
