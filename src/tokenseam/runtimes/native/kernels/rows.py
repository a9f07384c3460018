"""Kernels for which a unit is one row: norms, rotations, element-wise work and the reduction of logits."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenseam.runtimes.native.kernels import vectors
from tokenseam.runtimes.native.kernels.ir import F32, I64, WORD, Function, Value, Word, word_float
from tokenseam.runtimes.native.kernels.vectors import (
    FLOATS,
    LANES,
    LOG2_E,
    exp2,
    first_largest,
    load_first,
    store_first,
    total,
)

# Each takes a vector of x and one of y.
ELEMENTWISE: dict[str, Callable[[Value, Value], Value]] = {
    "add": lambda x, y: x + y,
    "multiply": lambda x, y: x * y,
    "at_least": lambda x, y: x.f.max(y, x),
    "at_most": lambda x, y: x.f.min(y, x),
    "soft_cap": vectors.soft_cap,
    "swish": lambda x, y: vectors.times_sigmoid(x, x * y),
    "silu": lambda x, y: vectors.times_sigmoid(x, x),
    "tanh": lambda x, y: vectors.gelu_by_tanh(x),
    "erf": lambda x, y: vectors.gelu_by_erf(x),
    "relu2": lambda x, y: x.f.max(0, x) * x,
    "sigmoid": lambda x, y: vectors.sigmoid(x),
    "softplus": lambda x, y: vectors.softplus(x),
    "exp": lambda x, y: exp2(x.f.min(128, x * LOG2_E)),
}


def _vectors(f: Function, width: Value) -> Iterator[tuple[Value, Value]]:
    """Each vector's offset in bytes, and the floats that are left from there on."""
    for start in f.range(0, width, LANES):
        yield start * 4, width - start


class Elementwise(NamedTuple):
    """It overwrites x. Rows are padded to whole vectors. A stride of 0 gives every row the same y."""

    x: Word
    x_stride: Word
    y: Word
    y_stride: Word
    width: Word


def elementwise(f: Function, name: str, y_is_scalar: bool = False) -> None:
    arguments, first, end, _ = f.arguments
    a = f.read(Elementwise, arguments)
    for row in f.range(first, end):
        for at, _ in _vectors(f, a.width):
            y, own = a.y + row * a.y_stride, row * a.x_stride + at
            other = f.load(F32, y).splat(LANES) if y_is_scalar else f.load(FLOATS, y + at)
            f.store(ELEMENTWISE[name](f.load(FLOATS, a.x + own), other), a.x + own)


class Gather(NamedTuple):
    """Rows are padded to whole vectors."""

    source: Word
    source_stride: Word
    out: Word
    stride: Word
    width: Word
    indices: Word


def gather(f: Function) -> None:
    arguments, first, end, _ = f.arguments
    a = f.read(Gather, arguments)
    for row in f.range(first, end):
        source = a.source + f.load(I64, a.indices + row * WORD) * a.source_stride
        for at, _ in _vectors(f, a.width):
            f.store(f.load(FLOATS, source + at), a.out + row * a.stride + at)


class Normalize(NamedTuple):
    """A row has `count` runs of `width`, each of which is normalized. The scale and the shift are padded."""

    x: Word
    out: Word
    stride: Word
    count: Word
    width: Word
    scale: Word
    shift: Word
    """0 for an RMS norm, which neither centres nor shifts."""
    epsilon: Word


def norm(f: Function) -> None:
    arguments, first, end, _ = f.arguments
    a = f.read(Normalize, arguments)
    size, centres = a.width.to(F32), ~a.shift.equals(0)
    for row in f.range(first, end):
        for run in f.range(0, a.count):
            offset = row * a.stride + run * a.width * 4
            x, mean = a.x + offset, f.variable(f.constant(F32, 0))
            with f.when(centres):
                sums = f.variable(f.constant(FLOATS, 0))
                for at, left in _vectors(f, a.width):
                    sums.value += load_first(f, FLOATS, x + at, left)
                mean.value = total(sums.value) / size
            squares = f.variable(f.constant(FLOATS, 0))
            for at, left in _vectors(f, a.width):
                centred = load_first(f, FLOATS, x + at, left, mean.value) - mean.value
                squares.value = f.fma(centred, centred, squares.value)
            factor = 1 / f.intrinsic("llvm.sqrt.f32", F32, total(squares.value) / size + word_float(a.epsilon))
            for at, left in _vectors(f, a.width):
                centred = load_first(f, FLOATS, x + at, left) - mean.value
                result = f.variable(centred * factor * f.load(FLOATS, a.scale + at))
                with f.when(centres):
                    result.value += f.load(FLOATS, a.shift + at)
                store_first(f, result.value, a.out + offset + at, left)


class Rotate(NamedTuple):
    """In place: each head's first `half` values are paired with its next `half`."""

    x: Word
    stride: Word
    heads: Word
    head_size: Word
    half: Word
    cos: Word
    sin: Word
    waves_stride: Word


def rotate(f: Function) -> None:
    arguments, first, end, _ = f.arguments
    a = f.read(Rotate, arguments)
    for row in f.range(first, end):
        for at, left in _vectors(f, a.half):
            cos, sin = (f.load(FLOATS, wave + row * a.waves_stride + at) for wave in (a.cos, a.sin))
            for head in f.range(0, a.heads):
                place = a.x + row * a.stride + head * a.head_size * 4 + at
                low, high = load_first(f, FLOATS, place, left), load_first(f, FLOATS, place + a.half * 4, left)
                store_first(f, low * cos - high * sin, place, left)
                store_first(f, high * cos + low * sin, place + a.half * 4, left)


class SoftmaxArguments(NamedTuple):
    """For each row of logits: the largest, the sum of exp(logit - largest), and the first id that has the largest."""

    logits: Word
    stride: Word
    width: Word
    largest: Word
    sums: Word
    best: Word


def softmax_stats(f: Function) -> None:
    arguments, first, end, _ = f.arguments
    a = f.read(SoftmaxArguments, arguments)
    for row in f.range(first, end):
        logits = a.logits + row * a.stride
        (largest, best), sums = first_largest(f, logits, a.width), f.variable(f.constant(FLOATS, 0))
        for at, left in _vectors(f, a.width):
            sums.value += exp2((load_first(f, FLOATS, logits + at, left, -math.inf) - largest) * LOG2_E)
        for result, address in ((largest, a.largest), (total(sums.value), a.sums), (best, a.best)):
            f.store(result, address + row * 4)
