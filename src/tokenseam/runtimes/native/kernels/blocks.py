"""Panels of GGUF's quantized blocks. A block keeps its bytes, and each of its fields lies as [output, the field].

Rows are rounded to 8 bits in groups of 32, and a run's products are summed exactly. Unpacking a group costs more than
multiplying it by a row, so its levels stay in registers while the rows pass by, and the sums stay in memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from tokenseam.runtimes.native.kernels.block_types import BLOCK_TYPES, GROUP, STEPS, Block, BlockType
from tokenseam.runtimes.native.kernels.byte_products import add_bytes, largest_magnitude, levels_of, sums_in_16_bits
from tokenseam.runtimes.native.kernels.floats import FloatInputs
from tokenseam.runtimes.native.kernels.ir import F32, I8, I32, I64, Function, Operand, Type, Value, Word
from tokenseam.runtimes.native.kernels.linear import Pack
from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.kernels.tile import PANEL, Lookahead, Rows
from tokenseam.runtimes.native.kernels.vectors import FLOATS, LANES, total

_LARGEST_INPUT = 127
# Their inputs and sums stay in L1 beside a block of weights.
_ROWS_AT_ONCE = 32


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
        """From one 32 inputs to the next."""
        return GROUP + 4 + 4 * (GROUP // self.run)

    @property
    def group_bytes(self) -> int:
        return self.group // GROUP * self.stride

    def write(self, f: Function, vectors: list[Value], address: Value) -> None:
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


@dataclass(frozen=True)
class BlockWeights:
    name: str
    is_exact: bool = False
    """Whether rows stay in float32, which is far slower. It is for types with one group and no offset."""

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
        self, rows: Value, x: Rows, weights: Value, groups: Value, ahead: Lookahead, before: Rows, out: Rows
    ) -> None:
        f, kind, lanes = rows.f, self.type, rows.f.target.lanes
        with f.when(~before.address.equals(out.address)):
            for row in f.range(0, rows):
                for at in range(0, 4 * PANEL, 4 * LANES):
                    f.store(f.load(FLOATS, before.at(row) + at), out.at(row) + at)
        is_split = kind.largest > 127 and sums_in_16_bits(f.target)
        width = 2 * lanes if f.target.registers >= 32 and not is_split else lanes
        share = self.group_bytes // kind.groups
        for block in f.range(0, groups):
            for group in _groups(f, kind):
                number = block * kind.groups + group
                ahead.ask(number * share, share)
                inputs = Rows(x.address + number * (self.inputs.group_bytes // kind.groups), x.stride)
                for first in f.range(0, PANEL, width):
                    panel = weights + block * self.group_bytes
                    vectors = [_unpack(kind, _lanes_of(panel, first + at), group) for at in range(0, width, lanes)]
                    for row in f.range(0, rows):
                        add = self._add_exact_row if self.is_exact else self._add_row
                        add(vectors, inputs.at(row), out.at(row) + 4 * first)

    def _add_exact_row(self, vectors: list[list[_Run]], inputs: Value, out: Value) -> None:
        f, lanes = out.f, out.f.target.lanes
        for index, (run,) in enumerate(vectors):
            sums = [f.constant(F32 * lanes, 0)] * 4
            for step, levels in enumerate(run.levels):
                for byte in range(4):
                    weights = ((levels >> 8 * byte & 255) - self.type.zero).to(F32)
                    sums[byte] = f.fma(weights, f.load(F32, inputs + 4 * (4 * step + byte)), sums[byte])
            place, product = out + 4 * lanes * index, (sums[0] + sums[1]) + (sums[2] + sums[3])
            f.store(f.fma(product, run.scale, f.load(F32 * lanes, place)), place)

    def _add_row(self, vectors: list[list[_Run]], inputs: Value, out: Value) -> None:
        f, kind, lanes = out.f, self.type, out.f.target.lanes
        steps = [f.load(I32, inputs + 4 * step).splat(lanes) for step in range(STEPS)]
        words = [f.load(I32, inputs + (GROUP + 4 + 4 * run)) for run in range(GROUP // kind.run)]
        own_scale, results = f.load(F32, inputs + GROUP), []
        for index, runs in enumerate(vectors):
            terms: list[tuple[Value, Value]] = []
            for at, run, word in zip(range(0, STEPS, kind.run // 4), runs, words, strict=True):
                start = word.splat(lanes) if kind.zero and f.target.is_x86 else f.constant(I32 * lanes, 0)
                terms.append((_dot(kind, start, run.levels, steps[at : at + len(run.levels)]).to(F32), run.scale))
                if run.offset is not None:
                    terms.append((word.bits_as(F32), run.offset))
            product = reduce(lambda sums, term: f.fma(term[0], term[1], sums), terms[1:], terms[0][0] * terms[0][1])
            results.append(f.fma(product, own_scale, f.load(F32 * lanes, out + 4 * lanes * index)))
        for index, result in enumerate(results):
            f.store(result, out + 4 * lanes * index)


def _groups(f: Function, kind: BlockType) -> Iterator[Value]:
    """Two in a turn, since neighbours often share their bytes."""
    if kind.groups == 1:
        yield f.constant(I64, 0)
    else:
        for pair in f.range(0, kind.groups // 2):
            yield 2 * pair
            yield 2 * pair + 1


def _lanes_of(panel: Value, column: Value) -> Block:
    f = panel.f

    def load(kind: Type, at: Operand) -> Value:
        return f.load(kind * f.target.lanes, panel + at * PANEL + column * kind.size)

    return Block(load)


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


def _dot(kind: BlockType, start: Value, levels: list[Value], inputs: list[Value]) -> Value:
    """LLVM moves what depends on the levels alone out of the loop over rows."""
    f = start.f
    if not f.target.is_x86:
        return add_bytes(start, [(each.bits_as(I8) - kind.zero).bits_as(I32) for each in levels], inputs, 1)
    if kind.largest > 127 and sums_in_16_bits(f.target):
        # Even one pair of such products can pass 16 bits, so each half of a level is multiplied apart.
        low, high = ([each >> shift & 0x0F0F0F0F for each in levels] for shift in (0, 4))
        return add_bytes(start, low, inputs, STEPS) + (add_bytes(f.constant(start.type, 0), high, inputs, STEPS) << 4)
    return add_bytes(start, levels, inputs, (2**15 - 1) // (2 * kind.largest * _LARGEST_INPUT))


def pack(f: Function, weights: BlockWeights) -> None:
    arguments, first, end, _ = f.arguments
    a, kind = f.read(Pack, arguments), weights.type
    blocks = a.width // weights.inputs.group
    for panel in f.range(first, end):
        for block in f.range(0, blocks):
            out = a.panels + panel * a.panel_bytes + block * weights.group_bytes
            for column in f.range(0, f.min(a.outputs - panel * PANEL, PANEL)):
                source = a.source + ((panel * PANEL + column) * blocks + block) * kind.size
                for field, at in kind.fields():
                    f.store(kind.reorder(at, f.load(field, source + at)), out + at * PANEL + column * field.size)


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
