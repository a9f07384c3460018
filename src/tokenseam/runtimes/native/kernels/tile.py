"""A tile: the sums of a few rows times a panel of outputs, held in registers while their products are added."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tokenseam.runtimes.native.kernels.ir import CACHE_LINE, F32, Function, Operand, Type, Value, Variable
from tokenseam.runtimes.native.kernels.target import Target

PANEL = 32
"""The outputs that are multiplied together. One step of a panel has a 32-bit lane, or half of one, for each."""
MAX_TILE_ROWS = 12


class Registers(NamedTuple):
    """What a format's step needs beside the sums."""

    per_vector: int
    spare: int

    def most_rows(self, target: Target, vectors: int | None = None) -> int:
        """How many rows fit in the registers with so many vectors of outputs each: by default 2, or 4 on ARM."""
        vectors = vectors or (4 if target.is_arm else 2)
        return min((target.registers - self.spare) // vectors - self.per_vector, MAX_TILE_ROWS)


class Rows(NamedTuple):
    """Rows of floats in memory."""

    address: Value
    stride: Value | int

    def at(self, row: Value | int) -> Value:
        return self.address + row * self.stride


def strips(target: Target) -> int:
    """A panel's outputs lie in this many strips, far apart. A core reads several streams much faster than one."""
    return PANEL // max(target.lanes, 8)


class Panel(NamedTuple):
    """A panel's weights from some input on. Each strip has the same fields, and each field lies as [output, value]."""

    address: Value
    strip_stride: Value | int

    def skip(self, size: Value | int) -> "Panel":
        """Past so many bytes of the whole panel."""
        return Panel(self.address + size // strips(self.address.f.target), self.strip_stride)

    def place(self, column: Value | int, size: int, at: Operand = 0) -> Value:
        """The address of an output's field of that size, which follows `at` bytes of that output's other fields."""
        width = PANEL // strips(self.address.f.target)
        return self.address + column // width * self.strip_stride + (at * width + column % width * size)


class Lookahead(NamedTuple):
    """Weights that are needed soon, which a tile prefetches while it reads its own."""

    streams: list[Value]
    halvings: Value | int = 0
    """The tile prefetches as many bytes as it reads, halved this often."""
    least_halvings: int = 0
    """What is known of that number beforehand, which saves prefetching a line twice."""
    level: int = 2

    def for_rows(self, count: int, target: Target) -> "Lookahead":
        """A lone row leaves L1 free for its weights, which pays on the Xeons that have AMX."""
        return self._replace(level=1) if count == 1 and target.has_amx else self

    def prefetch(self, offset: Value, size: int) -> None:
        """Prefetch the share that goes with the `size` bytes at `offset` of the tile's own weights."""
        count = len(self.streams)
        start = offset // count >> self.halvings
        for line in range(0, max(size // count >> self.least_halvings, 1), CACHE_LINE):
            for stream in self.streams:
                offset.f.prefetch(stream + start + line, self.level)

    def prefetch_in_loop(self, offset: Value, size: int) -> None:
        """The same for a large size, where a loop costs less than the lines that it spares."""
        f, count = offset.f, len(self.streams)
        for line in f.range(offset // count >> self.halvings, (offset + size) // count >> self.halvings, CACHE_LINE):
            for stream in self.streams:
                f.prefetch(stream + line, self.level)


@dataclass(frozen=True)
class Tile:
    f: Function
    rows: int
    columns: range
    """The first output of each vector."""

    def zeros(self, scalar: Type) -> list[list[Variable]]:
        zero = self.f.constant(scalar * self.columns.step, 0)
        return [[self.f.variable(zero) for _ in self.columns] for _ in range(self.rows)]

    def places(self, rows: Rows) -> list[list[Value]]:
        return [[rows.at(row) + 4 * at for at in self.columns] for row in range(self.rows)]

    def load(self, address: Value) -> Value:
        return self.f.load(F32 * self.columns.step, address)


def tiles_of(f: Function, rows: Value, registers: Registers) -> Iterator[Tile]:
    """Code for each number of rows, in as few passes over the panel as the registers allow."""
    target = f.target
    for count in f.switch(rows, range(1, registers.most_rows(target) + 1)):
        width = PANEL
        while registers.most_rows(target, width // target.lanes) < count:
            width //= 2
        for first in range(0, PANEL, width):
            yield Tile(f, count, range(first, first + width, target.lanes))


def split_rows(f: Function, rows: Value, most: int) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Each tile's number, the number of tiles, its first row and its rows.

    Tiles whose sums are in vector registers are of nearly equal height, since a low one is slow. Those of AMX and of
    GGUF's blocks work on several rows at a time, so all of them but the last are full.
    """
    tiles = (rows + (most - 1)) // most
    if most > MAX_TILE_ROWS:
        for index in f.range(0, tiles):
            yield index, tiles, index * most, f.min(rows - index * most, most)
        return
    height = rows // f.max(tiles, 1)
    taller = rows - height * tiles
    for index in f.range(0, tiles):
        yield index, tiles, index * height + f.min(index, taller), height + f.select(index < taller, 1, 0)
