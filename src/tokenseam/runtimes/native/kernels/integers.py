"""Panels of 8-bit integers. Rows are rounded to 8 bits too, and a group's products are summed exactly.

Each group of weights and of inputs is first multiplied by a Hadamard matrix. That leaves their product as it is, and
spreads an outlier over its group, where it would otherwise leave its neighbours few levels.
"""

from dataclasses import dataclass
from functools import reduce

from tokenseam.runtimes.native.kernels import amx
from tokenseam.runtimes.native.kernels.byte_products import add_bytes, has_byte_dot, largest_magnitude, levels_of
from tokenseam.runtimes.native.kernels.ir import F32, I8, I16, I32, I64, Function, Value
from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.kernels.tile import PANEL, Lookahead, Panel, Registers, Rows, Tile, strips, tiles_of
from tokenseam.runtimes.native.kernels.vectors import LANES, from_bfloat16, store_apart, total

GROUP = 64
SCALES_BYTES = 2 * PANEL
# A step has four inputs, which fill a lane.
_STEP_BYTES = 4 * PANEL
_UNROLLED = 2


@dataclass(frozen=True)
class Int8Inputs:
    """A block is the levels of its groups, which AMX reads far faster from the start of a cache line, and then factors.

    A group's factors are its scale, and what the weights' offset of 128 adds to the sum of its products, negated.
    """

    group = GROUP
    block = 256
    # Factors take 8 bytes. The rest pads a block to whole cache lines.
    group_bytes = GROUP + 16

    def factors(self, block: Value, group: Value | int) -> Value:
        return block + self.block + 8 * group

    def write(self, f: Function, vectors: list[Value], block: Value, group: Value | int = 0) -> None:
        vectors = _hadamard(vectors)
        # Without VNNI, x86 adds four products in 16 bits. That is exact if the positive levels among those four add
        # up to 128 at most, and the negative ones too. All processors keep to it, so that they give the same bits.
        reach = []
        for low, high in zip(vectors[::2], vectors[1::2], strict=True):
            both = low.shuffle(range(2 * LANES), high)
            reach += [_sum_lane_mates(f.max(0, both)), _sum_lane_mates(f.max(0, 0 - both))]
        scale = largest_magnitude(reach) * (1 / 126)
        levels = [levels_of(vector, scale) for vector in vectors]
        for index, vector in enumerate(levels):
            f.store(vector.to(I8), block + group * GROUP + index * LANES)
        f.store(scale * (1 / GROUP), self.factors(block, group))
        f.store(total(reduce(lambda a, b: a + b, levels)) * -128, self.factors(block, group) + 4)


@dataclass(frozen=True)
class Int8Weights:
    """A strip's group is each output's scale in bfloat16, and then the levels as [four inputs, output, 4]."""

    inputs = Int8Inputs()
    group_bytes = SCALES_BYTES + GROUP * PANEL

    def most_rows(self, target: Target) -> int:
        return amx.MOST_ROWS if target.has_amx else _registers(target).most_rows(target)

    def pack(self, f: Function, vectors: list[Value], group: Panel, column: Value) -> None:
        vectors = _hadamard(vectors)
        exact = largest_magnitude(vectors) * (1 / 127)
        # Rounded up, so that no level passes 127.
        scale = f.min(((exact.bits_as(I32) & 0x7FFFFFFF).to(I64) + 0xFFFF) >> 16, 0x7FC0).to(I16)
        f.store(scale, group.place(column, 2))
        for index, vector in enumerate(vectors):
            levels = levels_of(vector, from_bfloat16(scale)) + (128 if f.target.is_x86 else 0)
            start = group.place(column, 4, 2 + index * LANES)
            store_apart(f, levels.to(I8).bits_as(I32), start, _STEP_BYTES // strips(f.target))

    def multiply(
        self, rows: Value, x: Rows, weights: Panel, groups: Value, ahead: Lookahead, before: Rows, out: Rows
    ) -> None:
        f, registers = rows.f, _registers(rows.f.target)
        for tile in tiles_of(f, rows, registers):
            self._multiply_tile(tile, x, weights, groups, ahead.for_rows(tile.rows, f.target), before, out)
        if f.target.has_amx:
            # Rows that fit one tile of vectors are quicker there. Sums of integers are the same on both.
            with f.when(rows > registers.most_rows(f.target)):
                self._multiply_on_amx(rows, x, weights, groups, ahead, before, out)

    def _multiply_on_amx(
        self, rows: Value, x: Rows, weights: Panel, groups: Value, ahead: Lookahead, before: Rows, out: Rows
    ) -> None:
        """Each group has scales of its own, so its sums pass through memory to the vector units."""
        f, most, columns = rows.f, self.inputs.block // GROUP, range(0, PANEL, LANES)
        group_sums = Rows(f.stack_memory(most * amx.MOST_ROWS * 4 * PANEL), amx.MOST_ROWS * 4 * PANEL)
        for tile in amx.matrix_tiles_of(rows):
            for group in f.range(0, groups):
                ahead.prefetch_in_loop(group * self.group_bytes, self.group_bytes)
                tile.zero()
                inputs = Rows(x.address + group * GROUP, x.stride)
                tile.add_products("tdpbsud", inputs, weights.skip(group * self.group_bytes + SCALES_BYTES))
                tile.store(Rows(group_sums.at(group), 4 * PANEL))
        for count in f.switch(groups, range(1, most + 1)):
            panels = [weights.skip(group * self.group_bytes) for group in range(count)]
            scales = [[from_bfloat16(f.load(I16 * LANES, each.place(at, 2))) for at in columns] for each in panels]
            for row in f.range(0, rows):
                for vector, column in enumerate(columns):
                    value = f.load(F32 * LANES, before.at(row) + 4 * column)
                    for number, of_group in enumerate(scales):
                        own = self.inputs.factors(x.at(row), number)
                        dots = f.load(I32 * LANES, group_sums.at(number) + 4 * (row * PANEL + column))
                        exact = (dots + f.load(I32, own + 4)).to(F32)
                        value = f.fma(exact * of_group[vector], f.load(F32, own), value)
                    f.store(value, out.at(row) + 4 * column)

    def _multiply_tile(
        self, tile: Tile, x: Rows, weights: Panel, groups: Value, ahead: Lookahead, before: Rows, out: Rows
    ) -> None:
        f, lanes = tile.f, tile.columns.step
        for group in f.range(0, groups):
            offset = group * self.group_bytes
            panel = weights.skip(offset)
            inputs = [x.address + group * GROUP + row * x.stride for row in range(tile.rows)]
            factors = [self.inputs.factors(x.address, group) + row * x.stride for row in range(tile.rows)]
            ahead.prefetch(offset, SCALES_BYTES)
            sums = tile.zeros(I32)
            if f.target.is_x86:
                for cells, row in zip(sums, factors, strict=True):
                    for cell in cells:
                        cell.value = f.load(I32, row + 4).splat(lanes)
            for start in f.range(0, GROUP // 4, _UNROLLED):
                ahead.prefetch(offset + SCALES_BYTES + start * _STEP_BYTES, _UNROLLED * _STEP_BYTES)
                steps = [2 + 4 * (start + step) for step in range(_UNROLLED)]
                vectors = [[f.load(I32 * lanes, panel.place(at, 4, step)) for step in steps] for at in tile.columns]
                for cells, row in zip(sums, inputs, strict=True):
                    added = add_bytes([[cell.value] for cell in cells], vectors, [row + start * 4], _UNROLLED)
                    for cell, (value,) in zip(cells, added, strict=True):
                        cell.value = value
            scales = [from_bfloat16(f.load(I16 * lanes, panel.place(at, 2))) for at in tile.columns]
            is_first = group.equals(0)
            source = Rows(
                f.select(is_first, before.address, out.address), f.select(is_first, before.stride, out.stride)
            )
            for row, cells, sources, targets in zip(factors, sums, tile.places(source), tile.places(out), strict=True):
                own = f.load(F32, row)
                for cell, scale, old, new in zip(cells, scales, sources, targets, strict=True):
                    f.store(f.fma(cell.value.to(F32) * scale, own, tile.load(old)), new)


def _hadamard(vectors: list[Value]) -> list[Value]:
    """Not normalized: the product of two transformed groups is GROUP times too large."""
    f, vectors = vectors[0].f, list(vectors)
    for bit in (1, 2, 4, 8):
        signs = f.vector(F32, (-1 if lane & bit else 1 for lane in range(LANES)))
        vectors = [f.fma(each, signs, each.shuffle(lane ^ bit for lane in range(LANES))) for each in vectors]
    for bit in (1, 2):
        vectors = [
            vectors[at ^ bit] - each if at & bit else each + vectors[at ^ bit] for at, each in enumerate(vectors)
        ]
    return vectors


def _sum_lane_mates(x: Value) -> Value:
    """The sums of the four inputs whose products meet in 16 bits: a pair, and the same pair of the next step."""
    for bit in (1, 4):
        lanes = [lane for lane in range(x.type.lanes) if not lane & (bit if bit == 1 else 2)]
        x = x.shuffle(lanes) + x.shuffle(lane + (1 if bit == 1 else 2) for lane in lanes)
    return x


def _registers(target: Target) -> Registers:
    return Registers(2, 2) if has_byte_dot(target) else Registers(2, 5)


INT8 = Int8Weights()
