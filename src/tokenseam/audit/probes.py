"""A probe is a function under `@probe` that yields its findings, in any module of model/, against/ or server/."""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

from tokenseam.audit.findings import CheckReport, Finding, Severity, Skipped
from tokenseam.errors import TokenseamError

Group = Literal["model", "against", "server"]


class Skip(Exception):
    """Says why a probe cannot run. A probe that can still do the rest of its work yields it instead of raising."""


class Abort(TokenseamError):
    """Ends the whole check, where any other `TokenseamError` only skips the probe that meets it."""


Findings = Iterator[Finding | Skip]


@dataclass(frozen=True)
class Probe:
    code: str
    name: str
    run: Callable[..., Findings]


def probe(code: str, name: str) -> Callable[[Callable[..., Findings]], Probe]:
    """Declare a probe. Several may share a code, and the name says what goes unchecked if it is skipped."""
    return lambda run: Probe(code, name, run)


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
    report.findings.sort(key=lambda finding: get_args(Severity).index(finding.severity))
    return report


def _results(each: Probe, targets: tuple[object, ...]) -> Iterator[Finding | Exception]:
    try:
        yield from each.run(*targets)
    except Abort:
        raise
    except (Skip, TokenseamError) as reason:
        yield reason
