"""The one protocol between text/ and engine/.

A watcher follows one output. It owns every rule that is defined on text (stops, bans, grammars), so that the engine
applies them all, in every decoding mode, while it sees nothing but ids.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING, Protocol, Self

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Verdict(Enum):
    GO_ON = auto()
    STOP = auto()
    """The output is complete. Its ids are `token_ids`, which a ban may have shortened."""
    REWIND = auto()
    """The watcher has cut `token_ids` back, and its next mask forbids the id that stood there."""


class Watcher(Protocol):
    @property
    def token_ids(self) -> list[int]:
        """The output so far, with the stop id if one ended it. Callers only read it."""

    def mask(self) -> NDArray[np.bool_] | None:
        """Which ids may come next, or None for all. Ids past its end are forbidden. Callers only read it."""

    def push(self, token: int) -> Verdict:
        """Take the next id. At the token limit the verdict is STOP or REWIND."""

    def finish(self) -> None:
        """End the output because no id can come next."""

    def copy(self) -> Self:
        """An independent watcher in the same state."""
