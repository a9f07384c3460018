"""Lays out the report of `check` for a terminal."""

import textwrap
from collections.abc import Iterator
from itertools import zip_longest
from os.path import commonprefix

from tokenseam.audit.differences import counted
from tokenseam.audit.fixing import FixResult
from tokenseam.audit.probes import Evidence, Finding, Tokens
from tokenseam.audit.report import CheckReport

Line = tuple[str, str | None]
"""A line's text and its colour."""

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_WIDTH, _INDENT = 116, 12
_CONTEXT_TOKENS = 2


def report_lines(report: CheckReport, fixed: FixResult | None, can_fix: bool) -> Iterator[Line]:
    for finding in report.findings:
        yield from _finding(finding, can_fix)
    by_reason: dict[str, list[str]] = {}
    for code, name, reason in report.skipped:
        by_reason.setdefault(reason, []).append(f"{code} ({name})")
    for reason, probes in by_reason.items():
        names = probes if len(probes) == 1 else dict.fromkeys(each.partition(" ")[0] for each in probes)
        yield _wrapped("skipped", f"{', '.join(names)}: {reason}"), None
    if report.unchecked:
        codes = ", ".join(sorted(report.unchecked))
        yield _wrapped("unchecked", f"{codes}: asked for and not compared, so --strict fails"), "yellow"
    if report.passed:
        yield _wrapped("passed", ", ".join(report.passed)), "green"
    counts = [counted(sum(each.severity == name for each in report.findings), name) for name in _COLOURS]
    yield f"{', '.join(counts)}, {counted(len(report.skipped), 'probe')} skipped", None
    if fixed:
        yield "", None
        yield from ((line, {"+": "green", "-": "red"}.get(line[:1])) for line in fixed.diff.splitlines())
        yield _wrapped("wrote", fixed.folder), None
        yield _wrapped("mended", ", ".join(fixed.mended) or "nothing"), None
        yield _wrapped("left", ", ".join(fixed.left) or "nothing"), None


def _finding(finding: Finding, can_fix: bool) -> Iterator[Line]:
    yield f"{finding.severity}: {finding.code}", _COLOURS[finding.severity]
    yield textwrap.fill(finding.message, _WIDTH, initial_indent="  ", subsequent_indent="  "), None
    expected, actual = _side_by_side(finding.evidence)
    # These lines are not wrapped, since their spaces are part of the evidence.
    for label, text in (("input", finding.evidence.input), ("expected", expected), ("actual", actual)):
        yield f"  {label:<{_INDENT - 2}}{text}".replace("\n", "\\n").rstrip(), None
    yield _wrapped("  fix", finding.fix + (" --fix does this." if finding.repair and can_fix else "")), None
    yield "", None


def _wrapped(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=label.ljust(_INDENT),
        subsequent_indent=" " * _INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _side_by_side(evidence: Evidence) -> list[str]:
    """The expected and the actual side. Tokens are aligned in columns, from just before the first difference."""
    sides = evidence[1:]
    runs = [side.labels() for side in sides if isinstance(side, Tokens)]
    if len(runs) == 2 and (hidden := len(commonprefix(runs)) - _CONTEXT_TOKENS) > 1:  # noqa: RUF071 (not paths)
        runs = [["…", *run[hidden:]] for run in runs]
    widths = [max(map(len, column)) + 2 for column in zip_longest(*runs, fillvalue="")]
    fitting = max(sum(sum(widths[: index + 1]) < _WIDTH - _INDENT for index in range(min(len(widths), _WIDTH))), 1)
    rows = ("".join(map(str.ljust, run[:fitting], widths)) + "…" * (len(run) > fitting) for run in runs)
    return [side if isinstance(side, str) else next(rows) or "no tokens" for side in sides]
