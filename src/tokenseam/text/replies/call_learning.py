"""Learns a form of call from sample replies, and keeps it only if calls in that form can be read back."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from tokenseam.errors import TokenseamError
from tokenseam.text.chat.probe import ANSWER, IDS, NAMES, PARAMETERS, TAG, VALUES, Call
from tokenseam.text.replies.arguments import json_object, python, quoted, tags
from tokenseam.text.replies.arguments.interface import LearnedSyntax
from tokenseam.text.replies.call_reader import ExpectedCalls, whole_calls
from tokenseam.text.replies.forms import CallForm, is_marker
from tokenseam.text.replies.pieces import CallStart, Piece
from tokenseam.text.replies.slots import Slot

SYNTAXES = (json_object.learn, python.learn, quoted.learn, tags.learn)
HARD_CALLS: list[Call] = [
    (
        NAMES[0],
        {
            "probe_array": ["a", 1, [False], {"b": "c d"}],
            "probe_boolean": False,
            "probe_integer": -2,
            "probe_number": 0.5,
            "probe_object": {"a": {"b": []}},
            "probe_string": """if a < "b" & 'é':\n\tc\\d""",
        },
    ),
    (NAMES[1], {}),
]
"""Calls with what a form is most likely to get wrong."""

_SLOTS = re.compile(f"([{''.join(slot.value for slot in Slot)}])")
_NAME_OR_ID = re.compile("|".join([*NAMES, *IDS]))
_INDEX = re.compile(rf"({TAG.pattern})|(?<![^\W_])[012](?![^\W_])")
# Models mix up the two names for arguments, whichever their template uses, and some add the call's type.
_USUAL_KEYS: dict[str, Slot | str] = {"arguments": Slot.ARGUMENTS, "parameters": Slot.ARGUMENTS, "type": "function"}

Write = Callable[[Sequence[Call], str], str]
"""Gives the reply that has these calls and this content; nothing if there can be none."""


class UnlearnedError(TokenseamError):
    """Says what a template does that leaves its calls unreadable."""


def learn_calls(write: Write) -> CallForm:
    written = cache(lambda calls, content: _with_slots(write(json.loads(calls), content)))

    def sample(*calls: Call, content: str = "") -> str:
        return written(json.dumps(calls), content)

    call = (NAMES[0], {"probe_string": VALUES["string"]})
    if Slot.NAME.value not in (one := sample(call)) or VALUES["string"] not in one:
        raise UnlearnedError("does not write a call's name and arguments")
    problem = "writes a call's arguments in a syntax that tokenseam does not know"
    for learn in SYNTAXES:
        if (learned := learn(lambda arguments: sample((NAMES[0], arguments)))) and (form := _form(learned)):
            body = one.removeprefix(form.opening).removesuffix(form.closing)
            between = _inside(sample(call, (NAMES[1], call[1])), form.opening + body, body + form.closing)
            form = replace(form, between=between)
            form = replace(form, after_text=_after_text(form, sample(call, content=ANSWER), body))
            if all(_reads_back(form, write(calls, ""), calls) for calls in hard_turns(form)):
                return form
            problem = "changes a call's arguments, or writes them so that they cannot be told apart"
    raise UnlearnedError(problem)


def hard_turns(form: CallForm) -> list[list[Call]]:
    return [[call] for call in HARD_CALLS] if form.between is None else [HARD_CALLS]


def _with_slots(text: str) -> str:
    text = _NAME_OR_ID.sub(lambda found: (Slot.NAME if found[0] in NAMES else Slot.ID).value, text)
    return _INDEX.sub(lambda found: found[1] or Slot.INDEX.value, text)


def _inside(text: str, start: str, end: str) -> str | None:
    found = re.fullmatch(f"{re.escape(start)}(.*){re.escape(end)}", text, re.DOTALL)
    return found[1] if found and not _SLOTS.search(found[1]) else None


def _after_text(form: CallForm, reply: str, body: str) -> str | None:
    opening = _inside(reply.partition(ANSWER)[2], "", body + form.closing)
    if opening and (is_marker(opening) or opening.strip() != form.opening.strip()):
        return opening
    return form.opening if is_marker(form.opening) else None


def _parts(text: str) -> tuple[str | Slot, ...]:
    return tuple(Slot(part) if index % 2 else part for index, part in enumerate(_SLOTS.split(text)) if part)


def _form(learned: LearnedSyntax) -> CallForm | None:
    return _object_form(learned) or _marked_form(learned)


def _object_form(learned: LearnedSyntax) -> CallForm | None:
    """The form whose call is one JSON object, with a key each for the name and the arguments."""
    quoted_slot = f'"{Slot.ARGUMENTS.value}"'
    text = learned.before + quoted_slot + learned.after
    start = learned.before.rfind("{")
    with suppress(ValueError):
        call, end = json.JSONDecoder().raw_decode(text, start if start >= 0 else len(text))
        opening, closing = text[:start], text[end:]
        is_flat = all(isinstance(value, str) and len(_parts(value)) == 1 for value in call.values())
        if is_flat and Slot.NAME.value in call.values() and not _SLOTS.search(opening + "".join(call) + closing):
            keys = _USUAL_KEYS | {key: _parts(value)[0] for key, value in call.items()}
            parts = _parts(text[start:end].replace(quoted_slot, Slot.ARGUMENTS.value))
            return CallForm(opening, parts, None, closing, learned.syntax, keys)
    return None


def _marked_form(learned: LearnedSyntax) -> CallForm | None:
    """The form in which fixed text sets off a name, perhaps an id or an index, and then the arguments."""
    if Slot.NAME.value not in learned.before:
        return None
    text = learned.before + Slot.ARGUMENTS.value + learned.after
    opening, *_, closing = _SLOTS.split(text)
    return CallForm(opening, _parts(text[len(opening) : len(text) - len(closing)]), None, closing, learned.syntax, {})


def _reads_back(form: CallForm, reply: str, calls: Sequence[Call]) -> bool:
    return are_calls(whole_calls(reply, ExpectedCalls(form, dict.fromkeys(NAMES, PARAMETERS), True)) or [], calls)


def are_calls(pieces: Sequence[Piece], calls: Sequence[Call]) -> bool:
    """Whether the pieces are these calls and nothing else."""
    names = [piece.name for piece in pieces if isinstance(piece, CallStart)]
    with suppress(ValueError):
        values = [json.loads(piece.text) for piece in pieces if not isinstance(piece, CallStart)]
        return json.dumps(list(zip(names, values, strict=True)), sort_keys=True) == json.dumps(calls, sort_keys=True)
    return False
