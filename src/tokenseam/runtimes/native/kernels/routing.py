"""Chooses each row's experts, sorts the choices by expert, and adds up what the experts gave."""

import math
from typing import NamedTuple

from tokenseam.runtimes.native.kernels.ir import F32, I64, WORD, Function, Value, Word
from tokenseam.runtimes.native.kernels.linear import ROW_BLOCK, RowBlock
from tokenseam.runtimes.native.kernels.vectors import (
    FLOATS,
    LANES,
    LOG2_E,
    exp2,
    first_largest,
    load_first,
    sigmoid,
    total,
)


class Route(NamedTuple):
    """The kernels take the same arguments. A choice is a row and one of its experts, and has a row of its own."""

    rows: Word
    """The address of their number."""
    logits: Word
    stride: Word
    experts: Word
    chosen: Word
    """For each row."""
    bias: Word
    """It counts for the choice, and not for the weight."""
    gains: Word
    choices: Word
    weights: Word
    places: Word
    """These three are [row, chosen]: the expert, its weight, and the choice's place in the order by expert."""
    sources: Word
    """The row of each place."""
    blocks: Word
    place_count: Word
    block_count: Word


def scratch_bytes(experts: int) -> int:
    return (experts + LANES) * WORD


def choose(f: Function, scoring: str, normalizes: bool) -> None:
    """A unit is a row. Scores are a softmax or sigmoids, and the chosen ones may be scaled to add up to 1."""
    arguments, first, end, ranks = f.arguments
    a = f.read(Route, arguments)
    for row in f.range(first, end):
        scores, sums = a.logits + row * a.stride, f.variable(f.constant(FLOATS, 0))
        largest, _ = first_largest(f, scores, a.experts)
        for start in f.range(0, a.experts, LANES):
            logits = load_first(f, FLOATS, scores + start * 4, a.experts - start, -math.inf)
            score = exp2((logits - largest) * LOG2_E) if scoring == "softmax" else sigmoid(logits)
            sums.value += score
            f.store(score, scores + start * 4)
            f.store((logits if scoring == "softmax" else score) + f.load(FLOATS, a.bias + start * 4), ranks + start * 4)
        own, chosen_sum = row * a.chosen, f.variable(f.constant(F32, 1e-20))
        for index in f.range(own, own + a.chosen):
            expert = first_largest(f, ranks, a.experts)[1].to(I64)
            f.store(f.constant(F32, -math.inf), ranks + expert * 4)
            f.store(expert, a.choices + index * WORD)
            chosen_sum.value += f.load(F32, scores + expert * 4)
        divisor = chosen_sum.value if normalizes else total(sums.value) if scoring == "softmax" else 1
        for index in f.range(own, own + a.chosen):
            at = f.load(I64, a.choices + index * WORD) * 4
            f.store(f.load(F32, scores + at) / divisor * f.load(F32, a.gains + at), a.weights + index * 4)


def sort(f: Function) -> None:
    """One unit. It lists the blocks of rows that each expert multiplies, so an expert that nobody chose is not read."""
    arguments, _, _, counts = f.arguments
    a = f.read(Route, arguments)
    choices, place, blocks = f.load(I64, a.rows) * a.chosen, f.variable(0), f.variable(0)

    def take(index: Value) -> Value:
        counter = counts + f.load(I64, a.choices + index * WORD) * WORD
        before = f.load(I64, counter)
        f.store(before + 1, counter)
        return before

    for expert in f.range(0, a.experts):
        f.store(f.constant(I64, 0), counts + expert * WORD)
    for index in f.range(0, choices):
        take(index)
    for expert in f.range(0, a.experts):
        count = f.load(I64, counts + expert * WORD)
        f.store(place.value, counts + expert * WORD)
        for start in f.range(0, count, ROW_BLOCK):
            f.write(RowBlock(place.value + start, f.min(count - start, ROW_BLOCK), expert), a.blocks, blocks.value)
            blocks.value += 1
        place.value += count
    for index in f.range(0, choices):
        own = take(index)
        f.store(own, a.places + index * WORD)
        f.store(index // a.chosen, a.sources + own * WORD)
    f.store(choices, a.place_count)
    f.store(blocks.value, a.block_count)


class Combine(NamedTuple):
    """A unit is a row. Rows are padded to whole vectors."""

    x: Word
    out: Word
    stride: Word
    width: Word
    chosen: Word
    weights: Word
    places: Word


def combine(f: Function) -> None:
    arguments, first, end, _ = f.arguments
    a = f.read(Combine, arguments)
    for row in f.range(first, end):
        for at in f.range(0, a.width * 4, LANES * 4):
            sums = f.variable(f.constant(FLOATS, 0))
            for index in f.range(row * a.chosen, (row + 1) * a.chosen):
                result = f.load(FLOATS, a.x + f.load(I64, a.places + index * WORD) * a.stride + at)
                sums.value = f.fma(result, f.load(F32, a.weights + index * 4), sums.value)
            f.store(sums.value, a.out + row * a.stride + at)
