"""Learns a chat format as a table of the text that comes before each message, by rendering sample chats.

Any Jinja template can be rendered, though few could be translated. The table is then held against the template.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import product
from typing import NamedTuple

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import TEXTS, Messages
from tokenseam.errors import TokenseamError
from tokenseam.text.chat.tags import new_tag

EDGE = ""
"""Stands for a role before the first message and after the last."""
BLANKS = " \n\t\r"
PADDED = f"{BLANKS}a{BLANKS}"

_ORDINARY = ("user", "user assistant user", "user assistant user assistant user")
# A format may refuse each of these kinds of chat, or write it in a way that no table holds.
_UNUSUAL = (
    ("user assistant", "user assistant user assistant"),
    ("assistant user", "assistant user assistant user"),
    ("user assistant system user", "user assistant system user assistant user"),
)
_CONTENTS = [text.strip() for text in TEXTS]
_DATE_FORMS = ("%Y-%m-%d", "%d %b %Y", "%d %B %Y", "%B %d, %Y")
# The two differ in every field, so that the second shows any use of the time that the first did not.
_LEARNED_ON, _TRIED_ON = datetime(2131, 11, 27, 9, 10, 11), datetime(2134, 3, 1, 22, 33, 44)


class NoModelfileError(TokenseamError):
    def __init__(self, cause: str, way_out: str = "serve it with an engine that runs its Jinja template") -> None:
        super().__init__(f"--fix cannot write a Modelfile for this GGUF file, since {cause}: {way_out}")


class Date(NamedTuple):
    form: str
    days_ago: int

    def written(self, now: datetime) -> str:
        return (now - timedelta(self.days_ago)).strftime(self.form)


class SystemText:
    """Stands for the content of the system message that opens a chat, which a format may put anywhere."""


SYSTEM_TEXT = SystemText()
Pieces = tuple[str | Date | SystemText, ...]


class Place(NamedTuple):
    """The gap before a message. A system message that opens the chat counts only in `has_system`."""

    before: str
    role: str
    has_system: bool
    is_last: bool


@dataclass
class ChatFormat:
    texts: dict[Place, Pieces] = field(default_factory=dict)
    trimmed: set[str] = field(default_factory=set)
    """The roles whose content loses the blanks around it."""

    def render(self, messages: Messages, now: datetime) -> str:
        contents = [each["content"].strip(BLANKS if each["role"] in self.trimmed else "") for each in messages]
        system = contents.pop(0) if messages[0]["role"] == "system" else ""

        def written(piece: str | Date | SystemText) -> str:
            return piece if isinstance(piece, str) else piece.written(now) if isinstance(piece, Date) else system

        gaps = ("".join(map(written, self.texts[place])) for place in _places([each["role"] for each in messages]))
        return "".join(gap + content for gap, content in zip(gaps, [*contents, ""], strict=True))


def learn_format(model: CheckedModel) -> ChatFormat:
    format = ChatFormat()
    for opening in ("", "system "):
        try:
            model.chat_text(_chat(f"{opening}user", _CONTENTS))
        except TokenseamError as error:
            if opening:
                break
            raise NoModelfileError(f"its chat template fails ({error})", "give one with --chat-template") from error
        if not _extend(format, model, [opening + roles for roles in _ORDINARY]):
            raise NoModelfileError("its chat template does more than put fixed text and the date around messages")
        for kind in _UNUSUAL:
            _extend(format, model, [opening + roles for roles in kind])
    for (role, bare), (_, padded) in zip(_samples(format, "a"), _samples(format, PADDED), strict=True):
        if model.chat_text(bare) == model.chat_text(padded):
            format.trimmed.add(role)
    return format


def roles_that_differ(format: ChatFormat, model: CheckedModel, content: str) -> list[str]:
    """The roles in whose message the table writes this content otherwise than the template does."""
    return sorted({role for role, messages in _samples(format, content) if not _agrees(format, model, messages)})


def _samples(format: ChatFormat, content: str) -> Iterator[tuple[str, Messages]]:
    """An ordinary chat with this content in each of its messages in turn, and that message's role."""
    roles = "system " * any(place.has_system for place in format.texts) + _ORDINARY[1]
    for index, role in enumerate(roles.split()):
        yield role, _chat(roles, (*_CONTENTS[:index], content, *_CONTENTS))


def _extend(format: ChatFormat, model: CheckedModel, chats: list[str]) -> bool:
    """Add the places of these chats, if the table then writes all of them as the template does."""
    try:
        found = {place: pieces for roles in chats for place, pieces in _gaps(model, roles)}
    except TokenseamError:
        return False
    extended = ChatFormat(found | format.texts)
    if not all(_agrees(extended, model, _chat(roles, _CONTENTS)) for roles in chats):
        return False
    format.texts = extended.texts
    return True


def _gaps(model: CheckedModel, roles: str) -> Iterator[tuple[Place, Pieces]]:
    system, turn = new_tag(), new_tag()
    messages = _chat(roles, [system] * roles.startswith("system") + [turn] * len(roles.split()))
    places, gaps = _places(roles.split()), model.chat_text(messages, _LEARNED_ON).split(turn)
    if len(gaps) != len(places):
        raise TokenseamError("the template repeats or changes a message")
    dates = (Date(*each) for each in product(_DATE_FORMS, (0, 1)))
    variables: dict[str, Date | SystemText] = {date.written(_LEARNED_ON): date for date in dates}
    variables[system] = SYSTEM_TEXT
    for place, gap in zip(places, gaps, strict=True):
        parts = re.split(f"({'|'.join(map(re.escape, variables))})", gap)
        yield place, tuple(variables.get(part, part) for part in parts if part)


def _agrees(format: ChatFormat, model: CheckedModel, messages: Messages) -> bool:
    try:
        return format.render(messages, _TRIED_ON) == model.chat_text(messages, _TRIED_ON)
    except TokenseamError:
        return False


def _places(roles: list[str]) -> list[Place]:
    has_system = roles[0] == "system"
    turns = roles[has_system:]
    pairs = enumerate(zip([EDGE, *turns], [*turns, EDGE], strict=True))
    return [Place(before, role, has_system, index == len(turns) - 1) for index, (before, role) in pairs]


def _chat(roles: str, contents: Sequence[str]) -> Messages:
    return [{"role": role, "content": content} for role, content in zip(roles.split(), contents, strict=False)]
