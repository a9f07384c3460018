"""What the decoder asks of a runtime. Each tensor has a row for each token of a step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenseam.model.layers import Recurrence
from tokenseam.model.rope import Rope

T = TypeVar("T")
Floats = NDArray[np.float32]


class Norm(NamedTuple):
    scale: Floats
    shift: Floats | None
    """None for an RMS norm, which does not centre."""
    epsilon: float


class Routing(NamedTuple):
    chosen: int
    scoring: str
    normalizes: bool
    bias: Floats
    """It counts for the choice of experts, and not for their weights."""
    gains: Floats


class Operations(Protocol[T]):
    """Those of a plain model. A part is a key of the family's `parts`.

    `apply`, `rotate` and `convolve` may overwrite their first argument. A result lasts until another is made under the
    same part or name.
    """

    def embedded(self, part: str) -> T:
        """Each token's row of a table."""

    def project(self, x: T, parts: Sequence[str], layer: int | None) -> list[T]:
        """The products of `x` with several matrices, each with its bias."""

    def heads(self, x: T, size: int) -> T:
        """The same values, of which `norm`, `rotate` and `recur` then take each head apart."""

    def norm(self, x: T, name: str, norm: Norm) -> T: ...

    def rotate(self, x: T, rope: Rope) -> T: ...

    def attend(self, query: T, new: tuple[T, T] | None, layer: int) -> T:
        """Add the new keys and values to the cache, and attend to it."""

    def apply(self, function: str, x: T, y: T | Floats | float = 0) -> T:
        """To each value of `x`: an activation, or one with a second operand, such as add, multiply or soft_cap."""

    def wanted_rows(self, tensors: Sequence[T]) -> list[T]:
        """Only the rows whose logits are wanted. It is called once, and no earlier tensor is used after it."""


class AllOperations(Operations[T], Protocol[T]):
    def columns(self, x: T, name: str, start: int, width: int) -> T:
        """A copy of them."""

    def convolve(self, tensors: Sequence[T], parts: Sequence[str], layer: int) -> list[T]:
        """Each channel over its sequence's last tokens."""

    def recur(self, query: T, key: T, value: T, decay: T, rate: T, mixer: Recurrence) -> T:
        """Update each sequence's state token by token, and query it."""

    def through_experts(self, x: T, logits: T, rule: Routing, expert: Callable[[T], T]) -> T:
        """The weighted sum of what the chosen experts make of each row. In `expert`, each row has its own matrices."""
