"""How a model writes tool calls, as fixed text around each call's name, id and arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

NAME_PATTERN = r"[\w./:-]+"
# Templates that write call ids, such as Mistral's, accept only this form in later turns.
ID_PATTERN = "[a-zA-Z0-9]{9}"
# Beside a call's own keys, models sometimes write "type": "function".
TYPE_KEY = "type"


class Slot(Enum):
    NAME = auto()
    ID = auto()
    ARGUMENTS = auto()


@dataclass(frozen=True)
class CallForm:
    """Calls read `opening call (between call)* closing`."""

    opening: str
    """Empty if no text marks a call. A call must then be the whole reply."""
    call: tuple[str | Slot, ...]
    between: str | None
    """None where a turn holds one call at most."""
    closing: str
    keys: Mapping[str, Slot]
    """Where a call is one JSON object, what each key holds. A model may write them in another order."""
    markers: Mapping[str, int]
    """The control tokens in the fixed text, by spelling."""
