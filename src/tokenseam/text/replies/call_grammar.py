"""Writes the Lark grammar that holds a reply's calls to the model's own form and to each tool's schema."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from tokenseam.text.markers import Markers
from tokenseam.text.replies.call_form import ID_PATTERN, TYPE_KEY, CallForm, Slot

# Arguments stay on one line, as templates write them. This also replaces any such options in a tool's schema.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}


def call_grammar(
    form: CallForm, schemas: Mapping[str, Mapping[str, Any]], *, parallel: bool, optional: bool, follows_reasoning: bool
) -> str:
    """The grammar's source. `schemas` holds the parameters of each tool that may be called, by its name."""
    calls, arguments = [], []
    for number, (name, schema) in enumerate(schemas.items()):
        parts = [name if part is Slot.NAME else part for part in form.call]
        calls.append(_sequence(parts, form.markers, f"arguments_{number}"))
        arguments.append(f"arguments_{number}: %json {json.dumps({**schema, 'type': 'object', **_LAYOUT})}")
    more = f"({_fixed(form.between, form.markers)} call)*" if parallel and form.between is not None else ""
    gap = r"/\n{1,2}/? " if follows_reasoning else ""
    start = _text_or_calls(form, gap) if optional else [f"start: {gap}{_fixed(form.opening, form.markers)} calls"]
    rules = [f"calls: call {more} {_fixed(form.closing, form.markers)}", f"call: {' | '.join(calls)}"]
    return "\n".join([*start, *rules, *arguments])


def _text_or_calls(form: CallForm, gap: str) -> list[str]:
    """Rules that allow free text, until the point where the parser would see a call begin."""
    opening = form.opening.lstrip()
    if not opening:
        keys = "|".join(_loosely(json.dumps(key)) for key in (*form.keys, TYPE_KEY))
        return [f"start: TEXT | {gap}calls", rf"TEXT: /(?s:.*)/ & ~/\s*\{{\s*({keys})(?s:.*)/"]
    first = next((marker for marker in form.markers if opening.startswith(marker)), opening.split()[0])
    return [
        f"start: TEXT | opened {_fixed(opening.removeprefix(first), form.markers)} calls",
        f"opened{'' if first in form.markers else '[lazy]'}: TEXT {_fixed(first, form.markers)}",
        f"TEXT: /(?s:.*)/ & ~/(?s:.*){_loosely(first)}(?s:.*)/",
    ]


def _loosely(text: str) -> str:
    """A pattern for `text` with any whitespace inside."""
    return r"\s*".join(rf"\x{{{ord(character):x}}}" for character in text)


def _sequence(parts: Sequence[str | Slot], markers: Mapping[str, int], arguments_rule: str) -> str:
    rules: dict[object, str] = {Slot.ID: f"/{ID_PATTERN}/", Slot.ARGUMENTS: arguments_rule}
    return " ".join(
        rules[slot] if slot else _fixed("".join(map(str, run)), markers)
        for slot, run in groupby(parts, lambda part: part if isinstance(part, Slot) else None)
    )


def _fixed(text: str, markers: Mapping[str, int]) -> str:
    """Fixed text in Lark's syntax. A marker must be written as its control id, not spelled out."""
    parts = Markers(markers).split(text)
    return " ".join(f"<[{part}]>" if isinstance(part, int) else json.dumps(part, ensure_ascii=False) for part in parts)
