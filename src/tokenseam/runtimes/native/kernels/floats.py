"""Panels of floats: float32 arithmetic on 16- or 32-bit weights, and products of bfloat16 pairs."""

from dataclasses import dataclass
from typing import Literal

from tokenseam.runtimes.native.kernels import amx
from tokenseam.runtimes.native.kernels.ir import BF16, F32, I16, I32, Function, Value, Variable
from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.kernels.tile import PANEL, Lookahead, Panel, Registers, Rows, Tile, strips, tiles_of
from tokenseam.runtimes.native.kernels.vectors import LANES, from_float16, store_apart, to_bfloat16, to_float16

FloatName = Literal["float32", "bfloat16", "float16"]
GROUP = PANEL
"""The same as a panel's outputs, so that attention can read squares of keys and of values alike."""
# The inputs that one turn of the innermost loop takes.
_UNROLLED = 4


def narrowed(vector: Value, name: FloatName) -> Value:
    return vector if name == "float32" else to_bfloat16(vector) if name == "bfloat16" else to_float16(vector)


@dataclass(frozen=True)
class FloatInputs:
    name: FloatName
    block: int = 128
    group = GROUP

    @property
    def size(self) -> int:
        return 4 if self.name == "float32" else 2

    @property
    def group_bytes(self) -> int:
        return GROUP * self.size

    def write(self, f: Function, vectors: list[Value], block: Value, group: Value | int = 0) -> None:
        address = block + group * self.group_bytes
        for index, vector in enumerate(vectors):
            f.store(narrowed(vector, self.name), address + index * LANES * self.size)


@dataclass(frozen=True)
class FloatWeights:
    """A strip is [input, output]. In bfloat16 it is [pair of inputs, output, 2], so that a pair fills a lane."""

    stored: FloatName
    inputs: FloatInputs = FloatInputs("float32")

    @property
    def size(self) -> int:
        return 4 if self.stored == "float32" else 2

    @property
    def group_bytes(self) -> int:
        return GROUP * PANEL * self.size

    @property
    def is_widened(self) -> bool:
        """Whether each step converts the weights first."""
        return self.stored != self.inputs.name

    @property
    def registers(self) -> Registers:
        return Registers(2 if self.is_widened and self.stored == "bfloat16" else 1, 2)

    def most_rows(self, target: Target) -> int:
        return self.registers.most_rows(target)

    def pack(self, f: Function, vectors: list[Value], group: Panel, column: Value) -> None:
        for index, vector in enumerate(vectors):
            lanes = narrowed(vector, self.stored)
            lanes = lanes.bits_as(I32) if self.stored == "bfloat16" else lanes
            size = lanes.type.bits // 8
            start = group.place(column, size, index * LANES * self.size)
            store_apart(f, lanes, start, PANEL // strips(f.target) * size)

    def pack_input(self, f: Function, vectors: list[Value], group: Panel, position: Value) -> None:
        """The other way across a group: all outputs' weights for one input."""
        width = PANEL // strips(f.target)
        for column in range(0, PANEL, width):
            lanes = narrowed(vectors[column // LANES].shuffle(column % LANES + at for at in range(width)), self.stored)
            if self.stored == "bfloat16":
                store_apart(f, lanes, group.place(column, 4, position // 2 * 4) + position % 2 * 2, 4)
            else:
                f.store(lanes, group.place(column, self.size, position * self.size))

    def multiply(
        self, rows: Value, x: Rows, weights: Panel, groups: Value, ahead: Lookahead, before: Rows, out: Rows
    ) -> None:
        for tile in tiles_of(rows.f, rows, self.registers):
            sums = tile.zeros(F32)
            self.add_products(tile, sums, x, weights, groups * GROUP, ahead)
            for row in zip(sums, tile.places(before), tile.places(out), strict=True):
                for cell, source, target in zip(*row, strict=True):
                    tile.f.store(tile.load(source) + cell.value, target)

    def add_products(
        self, tile: Tile, sums: list[list[Variable]], x: Rows, weights: Panel, depth: Value | int, ahead: Lookahead
    ) -> None:
        f, step_bytes, lanes = tile.f, PANEL * self.size, tile.columns.step
        add = f.fma if self.inputs.name == "float32" else add_pairs
        for start in f.range(0, depth, _UNROLLED):
            ahead.prefetch(start * step_bytes, _UNROLLED * step_bytes)
            inputs = [x.address + start * self.inputs.size] * len(tile.columns)
            if lanes == 16:
                # AVX-512 can broadcast within a multiplication, which saves an instruction and costs a load. LLVM
                # does so for a value that it sees used once. A third of the rows is the best balance.
                inputs = [f.opaque(each) for each in inputs]
            for step in range(0, _UNROLLED, 4 // self.inputs.size):
                vectors = [self.load(f, weights.skip(start * step_bytes), step, at, lanes) for at in tile.columns]
                for row, cells in enumerate(sums):
                    for cell, vector, own in zip(cells, vectors, inputs, strict=True):
                        place = (own if row % 3 == 2 else inputs[0]) + (row * x.stride + step * self.inputs.size)
                        cell.value = add(vector, f.load(vector.type * 0, place).splat(lanes), cell.value)

    def load(self, f: Function, weights: Panel, step: int, column: int, lanes: int) -> Value:
        """Some outputs' weights for one input as floats, or for a pair of inputs as they are stored."""
        if self.stored == "float32":
            return f.load(F32 * lanes, weights.place(column, 4, step * 4))
        if self.stored == "float16":
            return from_float16(f.load(I16 * lanes, weights.place(column, 2, step * 2)))
        pairs = f.load(I32 * lanes, weights.place(column, 4, step // 2 * 4))
        return _half(pairs, step % 2) if self.is_widened else pairs


@dataclass(frozen=True)
class MatrixPairs(FloatWeights):
    """Products of bfloat16 pairs on AMX. Even a single row uses it, since the vector units round differently."""

    stored: FloatName = "bfloat16"
    inputs: FloatInputs = FloatInputs("bfloat16", block=480)
    """A row of a block is an odd number of cache lines, so that a tile's rows fall into different sets."""

    def most_rows(self, target: Target) -> int:
        return amx.MOST_ROWS

    def multiply(
        self, rows: Value, x: Rows, weights: Panel, groups: Value, ahead: Lookahead, before: Rows, out: Rows
    ) -> None:
        for tile in amx.matrix_tiles_of(rows):
            tile.load(before)
            for group in rows.f.range(0, groups):
                inputs = Rows(x.address + group * self.inputs.group_bytes, x.stride)
                ahead.prefetch_in_loop(group * self.group_bytes, self.group_bytes)
                tile.add_products("tdpbf16ps", inputs, weights.skip(group * self.group_bytes))
            tile.store(out)


def _half(pairs: Value, which: int) -> Value:
    return (pairs & -0x10000 if which else pairs << 16).bits_as(F32)


def add_pairs(first: Value, second: Value, sums: Value) -> Value:
    f = sums.f
    if f.target.emulates_dot_products:
        return f.fma(_half(first, 0), _half(second, 0), f.fma(_half(first, 1), _half(second, 1), sums))
    x86 = f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.type.lanes}"
    name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16" if f.target.is_arm else x86
    return f.intrinsic(name, sums.type, sums, first.bits_as(BF16), second.bits_as(BF16))


FLOAT32 = FloatWeights("float32")
BFLOAT16_PAIRS = FloatWeights("bfloat16", FloatInputs("bfloat16"))


def bfloat16_products(target: Target) -> FloatWeights:
    return MatrixPairs() if target.has_amx else BFLOAT16_PAIRS
