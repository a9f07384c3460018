"""Writes the Lark grammar that makes a reply call tools, in the model's own form and with each tool's schema."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from tokenseam.text.replies.call_form import ID_PATTERN, CallForm, Slot

# One line, as templates write arguments. This also replaces any options that a schema brings.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}


def call_grammar(form: CallForm, schemas: Mapping[str, Mapping[str, Any]], parallel: bool) -> str:
    """`schemas` holds the parameters of each tool that may be called, by its name."""
    calls, arguments = [], []
    for number, (name, schema) in enumerate(schemas.items()):
        parts = [name if part is Slot.NAME else part for part in form.call]
        calls.append(_sequence(parts, form.markers, f"arguments_{number}"))
        arguments.append(f"arguments_{number}: %json {json.dumps({**schema, 'type': 'object', **_LAYOUT})}")
    more = f"({_fixed(form.between, form.markers)} call)*" if parallel and form.between is not None else ""
    start = f"start: {_fixed(form.opening, form.markers)} call {more} {_fixed(form.closing, form.markers)}"
    return "\n".join([start, f"call: {' | '.join(calls)}", *arguments])


def _sequence(parts: Sequence[str | Slot], markers: Mapping[str, int], arguments_rule: str) -> str:
    rules = {Slot.ID: f"/{ID_PATTERN}/", Slot.ARGUMENTS: arguments_rule}
    return " ".join(
        rules[slot] if slot else _fixed("".join(map(str, run)), markers)
        for slot, run in groupby(parts, lambda part: part if isinstance(part, Slot) else None)
    )


def _fixed(text: str, markers: Mapping[str, int]) -> str:
    """A marker is its control id, never its spelling."""
    parts = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
    return " ".join(
        f"<[{markers[part]}]>" if part in markers else json.dumps(part, ensure_ascii=False) for part in parts if part
    )
