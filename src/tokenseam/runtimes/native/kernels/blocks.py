"""Panels of GGUF's quantized blocks. A block keeps its bytes, and each of its fields lies as [output, the field].

Rows are rounded to 8 bits in groups of 32, and a run's products are summed exactly. Unpacking a group costs more than
multiplying it by a row, so it is unpacked once for many rows, whose sums stay in memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

from tokenseam.runtimes.native.kernels.block_types import BLOCK_TYPES, GROUP, STEPS, Block, BlockType
from tokenseam.runtimes.native.kernels.byte_products import add_bytes, largest_magnitude, levels_of, sums_in_16_bits
from tokenseam.runtimes.native.kernels.floats import FloatInputs
from tokenseam.runtimes.native.kernels.ir import F32, I8, I32, I64, Function, Operand, Type, Value, Word
from tokenseam.runtimes.native.kernels.linear import Pack
from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.kernels.tile import PANEL, Lookahead, Panel, Rows
from tokenseam.runtimes.native.kernels.vectors import FLOATS, LANES, total

_LARGEST_INPUT = 127
# Their inputs and sums stay in L1 beside a block of weights.
_ROWS_AT_ONCE = 32
# So many rows take turns in the innermost loop.
_INTERLEAVED = 4


@dataclass(frozen=True)
class BlockInputs:
    """Each 32 inputs are their levels, their scale, and a word for each run.

    That word is the sum of the run's levels as a float, by which offsets are multiplied. For weights with a zero, it is
    that sum times minus the zero, from which the sum of products starts.
    """

    group: int
    run: int
    zero: int
    block = 256

    @property
    def stride(self) -> int:
        """The bytes that 32 inputs take."""
        return GROUP + 4 + 4 * (GROUP // self.run)

    @property
    def group_bytes(self) -> int:
        return self.group // GROUP * self.stride

    def write(self, f: Function, vectors: list[Value], block: Value, group: Value | int = 0) -> None:
        address = block + group * self.group_bytes
        for index, pair in enumerate(zip(vectors[::2], vectors[1::2], strict=True)):
            place, scale = address + index * self.stride, largest_magnitude(pair) / _LARGEST_INPUT
            low, high = (levels_of(vector, scale) for vector in pair)
            f.store(low.shuffle(range(GROUP), high).to(I8), place)
            f.store(scale, place + GROUP)
            for run, levels in enumerate([low + high] if self.run == GROUP else [low, high]):
                f.store(total(levels) * -self.zero if self.zero else total(levels).to(F32), place + GROUP + 4 + 4 * run)


class _Run(NamedTuple):
    """The unpacked weights of a vector of outputs."""

    levels: list[Value]
    scale: Value
    offset: Value | None


class _Group(NamedTuple):
    unpack: Callable[[Value | int], list[_Run]]
    """Unpacks the vector of outputs that starts at a column."""
    inputs: Rows


@dataclass(frozen=True)
class BlockWeights:
    name: str
    is_exact: bool = False
    """Whether rows stay in float32, which is far slower. It is for types with one group and no offset."""

    def __post_init__(self) -> None:
        if self.is_exact and (self.type.groups > 1 or self.type.offset):
            raise ValueError(f"{self.name} has no kernel for rows in float32")

    @property
    def type(self) -> BlockType:
        return BLOCK_TYPES[self.name]

    @property
    def inputs(self) -> BlockInputs | FloatInputs:
        if self.is_exact:
            return FloatInputs("float32")
        return BlockInputs(self.type.groups * GROUP, self.type.run, self.type.zero)

    @property
    def group_bytes(self) -> int:
        return self.type.size * PANEL

    def most_rows(self, target: Target) -> int:
        return _ROWS_AT_ONCE

    def multiply(
        self, rows: Value, x: Rows, weights: Panel, groups: Value, ahead: Lookahead, before: Rows, out: Rows
    ) -> None:
        with rows.f.when(rows.equals(1)):
            self._multiply_row(
                self._groups(weights, groups, x, ahead.for_rows(1, rows.f.target)), before.address, out.address
            )
        with rows.f.when(rows > 1):
            self._multiply_rows(self._groups(weights, groups, x, ahead), rows, before, out)

    def _groups(self, weights: Panel, blocks: Value, x: Rows, ahead: Lookahead) -> Iterator[_Group]:
        f, kind = blocks.f, self.type
        share = self.group_bytes // kind.groups
        for block in f.range(0, blocks):
            for group in _groups_of_block(f, kind):
                number = block * kind.groups + group
                ahead.prefetch(number * share, share)
                inputs = Rows(x.address + number * (self.inputs.group_bytes // kind.groups), x.stride)
                yield _Group(partial(_unpack_vector, kind, weights.skip(block * self.group_bytes), group), inputs)

    def _multiply_row(self, groups: Iterator[_Group], before: Value, out: Value) -> None:
        """Unpacked levels go straight into their products, and the sums stay in registers."""
        f, lanes = out.f, out.f.target.lanes
        sums = {column: f.variable(f.load(F32 * lanes, before + 4 * column)) for column in range(0, PANEL, lanes)}
        for unpack, inputs in groups:
            for column, cell in sums.items():
                ((_, _, value, factor),) = self._products([unpack(column)], [inputs.address])
                cell.value = f.fma(value, factor, cell.value)
        for column, cell in sums.items():
            f.store(cell.value, out + 4 * column)

    def _multiply_rows(self, groups: Iterator[_Group], rows: Value, before: Rows, out: Rows) -> None:
        f, lanes = rows.f, rows.f.target.lanes
        with f.when(~before.address.equals(out.address)):
            for each in f.range(0, rows):
                for at in range(0, 4 * PANEL, 4 * LANES):
                    f.store(f.load(FLOATS, before.at(each) + at), out.at(each) + at)
        # Two vectors of levels share each input that is loaded. Split levels are two already.
        width = lanes if _is_split(self.type, f.target) else 2 * lanes
        for unpack, inputs in groups:
            for first in f.range(0, PANEL, width):
                vectors = [unpack(first + at) for at in range(0, width, lanes)]
                for own, sums in _interleaved(rows, inputs, Rows(out.address + 4 * first, out.stride)):
                    for vector, row, value, factor in self._products(vectors, own):
                        place = sums[row] + 4 * lanes * vector
                        f.store(f.fma(value, factor, f.load(F32 * lanes, place)), place)

    def _products(self, vectors: list[list[_Run]], rows: list[Value]) -> Iterator[tuple[int, int, Value, Value]]:
        """Each vector's and row's numbers, and two factors whose product is what the group adds to their sums."""
        f, kind = rows[0].f, self.type
        cells = list(product(range(len(vectors)), range(len(rows))))
        if self.is_exact:
            for vector, row in cells:
                yield vector, row, _float_dot(kind, vectors[vector][0].levels, rows[row]), vectors[vector][0].scale
            return
        sums: dict[tuple[int, int], Value] = {}
        for number, runs in enumerate(zip(*vectors, strict=True)):
            words = [f.load(I32, row + (GROUP + 4 + 4 * number)) for row in rows]
            starts = [word if kind.zero and f.target.is_x86 else f.constant(I32, 0) for word in words]
            dots = _dots(kind, starts, [run.levels for run in runs], [row + number * kind.run for row in rows])
            for vector, row in cells:
                dot, (_, scale, offset) = dots[vector][row].to(F32), runs[vector]
                value = f.fma(dot, scale, sums[vector, row]) if number else dot * scale
                sums[vector, row] = value if offset is None else f.fma(words[row].bits_as(F32), offset, value)
        for vector, row in cells:
            yield vector, row, sums[vector, row], f.load(F32, rows[row] + GROUP)


def _interleaved(rows: Value, inputs: Rows, sums: Rows) -> Iterator[tuple[list[Value], list[Value]]]:
    """The addresses of several rows' inputs and sums at a time, and then those of each row that is left."""
    f, next_inputs, next_sums = rows.f, rows.f.variable(inputs.address), rows.f.variable(sums.address)
    for count in (_INTERLEAVED, 1):
        for start in f.range(next_inputs.value, inputs.at(rows - (count - 1)), count * inputs.stride):
            own = Rows(f.opaque(next_sums.value), sums.stride)
            yield [start + row * inputs.stride for row in range(count)], [own.at(row) for row in range(count)]
            next_inputs.value, next_sums.value = start + count * inputs.stride, own.at(count)


def _groups_of_block(f: Function, kind: BlockType) -> Iterator[Value]:
    """Two in a turn, since neighbours often share their bytes."""
    if kind.groups == 1:
        yield f.constant(I64, 0)
    else:
        for pair in f.range(0, kind.groups // 2):
            yield 2 * pair
            yield 2 * pair + 1


def _unpack_vector(kind: BlockType, panel: Panel, group: Value, column: Value | int) -> list[_Run]:
    f = group.f

    def load(field: Type, at: Operand) -> Value:
        return f.load(field * f.target.lanes, panel.place(column, field.size, at))

    return _unpack(kind, Block(load), group)


def _unpack(kind: BlockType, block: Block, group: Value) -> list[_Run]:
    runs, steps = GROUP // kind.run, kind.run // 4
    return [
        _Run(
            [kind.levels(block, group, step) for step in range(run * steps, (run + 1) * steps)],
            kind.scale(block, group * runs + run),
            kind.offset(block, group * runs + run) if kind.offset else None,
        )
        for run in range(runs)
    ]


def _is_split(kind: BlockType, target: Target) -> bool:
    """Whether even one pair of products can pass 16 bits, so that each half of a level is multiplied apart."""
    return kind.largest > 127 and sums_in_16_bits(target)


def _dots(kind: BlockType, starts: list[Value], levels: list[list[Value]], rows: list[Value]) -> list[list[Value]]:
    """The integer dot products, as [vector, row]. LLVM moves work on the levels alone out of the loop over rows."""
    f, lanes, count = rows[0].f, levels[0][0].type.lanes, len(levels)
    sums = [[start.splat(lanes) for start in starts]] * count
    if not f.target.is_x86:
        signed = [[(each.bits_as(I8) - kind.zero).bits_as(I32) for each in vector] for vector in levels]
        return add_bytes(sums, signed, rows, 1)
    if not _is_split(kind, f.target):
        return add_bytes(sums, levels, rows, (2**15 - 1) // (2 * kind.largest * _LARGEST_INPUT))
    halves = [[each >> shift & 0x0F0F0F0F for each in vector] for shift in (0, 4) for vector in levels]
    dots = add_bytes(sums + [[f.constant(I32 * lanes, 0)] * len(rows)] * count, halves, rows, STEPS)
    return [[low + (high << 4) for low, high in zip(dots[at], dots[count + at], strict=True)] for at in range(count)]


def _float_dot(kind: BlockType, levels: list[Value], row: Value) -> Value:
    f = row.f
    sums = [f.constant(F32 * levels[0].type.lanes, 0)] * 4
    for step, word in enumerate(levels):
        for byte in range(4):
            weights = ((word >> 8 * byte & 255) - kind.zero).to(F32)
            sums[byte] = f.fma(weights, f.load(F32, row + 4 * (4 * step + byte)), sums[byte])
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


def pack(f: Function, weights: BlockWeights) -> None:
    arguments, first, end, _ = f.arguments
    a, kind = f.read(Pack, arguments), weights.type
    blocks = a.width // weights.inputs.group
    # The file is read in its own order, which the processor's prefetcher can follow.
    for output in f.range(first * PANEL, f.min(end * PANEL, a.outputs)):
        for block in f.range(0, blocks):
            source = a.source + (output * blocks + block) * kind.size
            out = Panel(a.panels, a.strip_stride).skip((output // PANEL * blocks + block) * weights.group_bytes)
            for field, at in kind.fields():
                f.store(kind.reorder(at, f.load(field, source + at)), out.place(output % PANEL, field.size, at))


class Dequantize(NamedTuple):
    """A unit is a row of blocks, as the file holds them."""

    source: Word
    blocks: Word
    out: Word


def dequantize(f: Function, weights: BlockWeights) -> None:
    arguments, first, end, _ = f.arguments
    a, kind = f.read(Dequantize, arguments), weights.type
    for index in f.range(first * a.blocks, end * a.blocks):
        block = _block_at(kind, a.source + index * kind.size)
        for group in f.range(0, kind.groups):
            for number, run in enumerate(_unpack(kind, block, group)):
                out = a.out + ((index * kind.groups + group) * GROUP + number * kind.run) * 4
                for step, levels in enumerate(run.levels):
                    values = (levels.bits_as(I8).to(I32, signed=False) - kind.zero).to(F32) * run.scale
                    f.store(values if run.offset is None else values + run.offset, out + 16 * step)


def _block_at(kind: BlockType, address: Value) -> Block:
    return Block(lambda field, at: kind.reorder(at, address.f.load(field, address + at)))
