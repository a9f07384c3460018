"""Writes a `ChatFormat` in Go's template language. The model's text goes only into string literals."""

import re
from collections.abc import Iterator
from datetime import date
from itertools import groupby

from tokenseam.audit.modelfile.chat_format import BLANKS, EDGE, ChatFormat, Date, Pieces, SystemText

_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", "\\": r"\\"}
# Ollama gives the date as YYYY-MM-DD.
_DATE_FIELDS = {"%Y": "0 4", "%m": "5 7", "%d": "8 10"}


def go_template(format: ChatFormat) -> str:
    return "\n".join(_lines(format))


def literal(text: str) -> str:
    """A Go string in printable ASCII. It holds no quote, which could end the Modelfile's own string around it."""
    escaped = re.sub(r"[^ !#-\[\]-~]", lambda found: _ESCAPES.get(found[0]) or _code_point(found[0]), text)
    return f'"{escaped}"'


def _code_point(character: str) -> str:
    return f"\\u{ord(character):04x}" if ord(character) <= 0xFFFF else f"\\U{ord(character):08x}"


def _lines(format: ChatFormat) -> Iterator[str]:
    if format.trimmed:
        yield from _trim()
    forms = "".join(piece.form for pieces in format.texts.values() for piece in pieces if isinstance(piece, Date))
    for directive in ("%b", "%B"):
        if directive in forms:
            yield from _month_names(directive)
    yield '{{- $before := "" }}{{ $system := "" }}{{ $hasSystem := false }}'
    yield "{{- range $index, $_ := .Messages }}"
    yield '{{- if and (eq $index 0) (eq .Role "system") }}'
    yield "{{- $system = .Content }}{{ $hasSystem = true }}{{ continue }}{{ end }}"
    if not any(place[:2] == (EDGE, "assistant") for place in format.texts):
        yield "{{- /* Ollama cuts a long chat at any message, and this format cannot start with an answer. */}}"
        yield '{{- if and (eq $before "") (eq .Role "assistant") }}{{ continue }}{{ end }}'
    yield "{{- if .ToolCalls }}" + _failure("tool calls") + "{{ end }}"
    yield "{{- $isLast := eq (len (slice $.Messages $index)) 1 }}"
    yield from _branches(format, at_end=False)
    trimmed = " ".join(map(literal, sorted(format.trimmed)))
    yield (
        "{{- if eq .Role " + trimmed + ' }}{{ template "trim" .Content }}{{ else }}{{ .Content }}{{ end }}'
        if trimmed
        else "{{- .Content }}"
    )
    yield "{{- $before = .Role }}"
    yield "{{- end }}"
    yield from _branches(format, at_end=True)


def _branches(format: ChatFormat, at_end: bool) -> Iterator[str]:
    """One branch for each text. A condition is left out where both of its cases have the same text."""
    places = sorted(place for place in format.texts if (place.role == EDGE) == at_end)
    branches: dict[str, Pieces] = {}
    for (before, role), group in groupby(places, key=lambda place: place[:2]):
        alike = {place: format.texts[place] for place in group}
        needs_system = alike != {each._replace(has_system=not each.has_system): alike[each] for each in alike}
        needs_last = alike != {each._replace(is_last=not each.is_last): alike[each] for each in alike}
        for place, pieces in alike.items():
            tests = [f"(eq $before {literal(before)})", *([] if at_end else [f"(eq .Role {literal(role)})"])]
            if needs_system:
                tests.append("$hasSystem" if place.has_system else "(not $hasSystem)")
            if needs_last and not at_end:
                tests.append("$isLast" if place.is_last else "(not $isLast)")
            branches[f"and {' '.join(tests)}" if len(tests) > 1 else tests[0]] = pieces
    for index, (test, pieces) in enumerate(branches.items()):
        yield f"{{{{- {'else if' if index else 'if'} {test} }}}}" + "".join(_piece(format, each) for each in pieces)
    yield "{{- else }}" + _failure("these roles in this order") + "{{ end }}"


def _piece(format: ChatFormat, piece: str | Date | SystemText) -> str:
    if isinstance(piece, str):
        return f"{{{{ {literal(piece)} }}}}"
    if isinstance(piece, SystemText):
        return '{{ template "trim" $system }}' if "system" in format.trimmed else "{{ $system }}"
    day = "yesterdayDate" if piece.days_ago else "currentDate"

    def field(found: re.Match[str]) -> str:
        if found[0] in _DATE_FIELDS:
            return f"{{{{ slice {day} {_DATE_FIELDS[found[0]]} }}}}"
        return f"{{{{ template {literal(found[0])} slice {day} {_DATE_FIELDS['%m']} }}}}"

    return re.sub("%.", field, piece.form)


def _failure(what: str) -> str:
    """Go has no way to raise an error, but the name of a missing template reaches the client in one."""
    return f'{{{{ template "this chat format cannot write {what}" . }}}}'


def _trim() -> Iterator[str]:
    """Ollama's templates have neither a trim nor subtraction. `len (slice . 1)` is the index of the last byte."""
    blanks = " ".join(map(literal, BLANKS))
    yield '{{- define "trim" }}{{ if not . }}'
    yield "{{- else if eq (slice . 0 1) " + blanks + ' }}{{ template "trim" slice . 1 }}'
    yield (
        "{{- else if eq (slice . (len (slice . 1))) " + blanks + ' }}{{ template "trim" slice . 0 (len (slice . 1)) }}'
    )
    yield "{{- else }}{{ . }}{{ end }}{{ end }}"


def _month_names(directive: str) -> Iterator[str]:
    yield f"{{{{- define {literal(directive)} }}}}"
    for month in range(1, 13):
        yield f'{{{{- if eq . "{month:02}" }}}}{date(2000, month, 1):{directive}}{{{{ end }}}}'
    yield "{{- end }}"
