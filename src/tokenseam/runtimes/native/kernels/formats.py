"""How weights lie in a panel, and how rows are prepared for multiplying by them."""

from typing import Protocol

from tokenseam.runtimes.native.kernels.ir import Function, Value
from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.kernels.tile import Lookahead, Panel, Rows


class InputFormat(Protocol):
    @property
    def group(self) -> int:
        """The inputs that are written together. Rows and weights are padded with zeros to whole groups."""

    @property
    def group_bytes(self) -> int: ...

    @property
    def block(self) -> int:
        """An output adds up the products of this many inputs, and then adds that to what it has.

        A block of a panel stays in L1 while all rows pass by.
        """

    def write(self, f: Function, vectors: list[Value], block: Value, group: Value | int = 0) -> None:
        """One group of a row's block, from vectors of floats."""


class WeightFormat(Protocol):
    @property
    def inputs(self) -> InputFormat: ...

    @property
    def group_bytes(self) -> int:
        """The bytes that a panel takes for one group of inputs."""

    def most_rows(self, target: Target) -> int:
        """The most rows that `multiply` accepts."""

    def multiply(
        self, rows: Value, x: Rows, weights: Panel, groups: Value, ahead: Lookahead, before: Rows, out: Rows
    ) -> None:
        """Set `out` to `before` plus the products of one block."""


class FromFloats(WeightFormat, Protocol):
    def pack(self, f: Function, vectors: list[Value], group: Panel, column: Value) -> None:
        """One group of one output's weights, from vectors of floats."""


def block_bytes(inputs: InputFormat) -> int:
    """The bytes that one row takes for one block of inputs."""
    return inputs.block // inputs.group * inputs.group_bytes
