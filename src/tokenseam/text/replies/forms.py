"""How a model writes answers and tool calls, as fixed text around the parts that vary."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tokenseam.text.replies.arguments.interface import ArgumentSyntax
from tokenseam.text.replies.slots import Slot

NAME_PATTERN = r"[\w./:-]+"
# Templates that write call ids, such as Mistral's, accept only this form in later turns.
ID_PATTERN = "[a-zA-Z0-9]{9}"


@dataclass(frozen=True)
class AnswerForm:
    """An answer reads `opening text closing`. Most models write neither."""

    opening: str = ""
    closing: str = ""
    separator: str = ""
    """Where a reply has channels, the text between two of its messages."""
    header_end: str = ""
    """The marker that ends each such message's header, if the header names the channel and any recipient."""


@dataclass(frozen=True)
class CallForm:
    """Calls read `opening call (between call)* closing`."""

    opening: str
    call: tuple[str | Slot, ...]
    between: str | None
    """None where a turn holds one call at most."""
    closing: str
    arguments: ArgumentSyntax
    keys: Mapping[str, Slot | str]
    """Where a call is one JSON object, what each key holds. A model may write them in another order."""
    after_text: str | None = None
    """The opening of calls that follow text. None if calls must be the whole reply."""


def is_marker(text: str) -> bool:
    """Whether the text is unlikely in an answer. After mere punctuation, only a known tool's name makes a call."""
    return re.search(r"\w", text) is not None
