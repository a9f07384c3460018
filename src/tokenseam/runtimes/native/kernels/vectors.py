"""Arithmetic on vectors that gives the same bits on every processor that can fuse a multiplication and an addition."""

import math
from collections.abc import Callable

from tokenseam.runtimes.native.kernels.ir import F16, F32, I16, I32, VOID, Function, Operand, Type, Value

LANES = 16
FLOATS = F32 * LANES
LOG2_E = 1 / math.log(2)
# Adding this to a small float rounds it to an integer, which then stands in the low bits of the sum.
ROUNDER = 1.5 * 2**23


def load_first(f: Function, kind: Type, address: Value, count: Value, filler: Operand = 0) -> Value:
    """A vector of which only the first `count` lanes are read."""
    result = f.variable(f.alike(filler, f.constant(kind, 0))[0])
    with f.when(count >= kind.lanes):
        result.value = f.load(kind, address)
    with f.when(count < kind.lanes):
        arguments = f.pointer(address), _first(f, kind, count), result.value
        result.value = f.intrinsic(f"llvm.masked.load.{kind.suffix}.p0", kind, *arguments)
    return result.value


def store_first(f: Function, value: Value, address: Value, count: Value) -> None:
    kind = value.type
    with f.when(count >= kind.lanes):
        f.store(value, address)
    with f.when(count < kind.lanes):
        f.intrinsic(f"llvm.masked.store.{kind.suffix}.p0", VOID, value, f.pointer(address), _first(f, kind, count))


def _first(f: Function, kind: Type, count: Value) -> Value:
    return f.vector(I32, range(kind.lanes)) < count.to(I32)


def store_apart(f: Function, value: Value, address: Value, stride: int) -> None:
    for lane in range(value.type.lanes):
        f.store(value.lane(lane), address + lane * stride)


def fold(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes in one scalar, by halves."""
    while (half := x.type.lanes // 2) >= 1:
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
    return x.lane(0)


def total(x: Value) -> Value:
    return fold(x, lambda low, high: low + high)


def first_largest(f: Function, address: Value, count: Value) -> tuple[Value, Value]:
    """The largest of some floats, and its first index. NaN is passed over, and the index is always below the count."""
    tops, starts = f.variable(f.constant(FLOATS, -math.inf)), f.variable(f.constant(I32 * LANES, 0))
    for start in f.range(0, count, LANES):
        vector = load_first(f, FLOATS, address + start * 4, count - start, -math.inf)
        starts.value = f.select(vector > tops.value, start.to(I32), starts.value)
        tops.value = f.max(vector, tops.value)
    largest = fold(tops.value, f.max)
    indices = f.select(tops.value.equals(largest), starts.value + f.vector(I32, range(LANES)), 2**31 - 1)
    return largest, fold(indices, f.min)


def exp2(x: Value) -> Value:
    """For x up to 128. It is exactly 1 at 0, exactly 0 from -127 down, and NaN for NaN."""
    f = x.f
    x = f.max(-127, x)
    rounded = x + (ROUNDER + 127)
    fraction = x - (rounded - (ROUNDER + 127))
    series = _polynomial(fraction, [math.log(2) ** power / math.factorial(power) for power in range(7)])
    return series * (rounded.bits_as(I32) << 23).bits_as(F32)


def tanh(x: Value) -> Value:
    return 1 - 2 / (exp2(x.f.min(127, x * (2 * LOG2_E))) + 1)


def soft_cap(x: Value, cap: Value) -> Value:
    return tanh(x * (1 / cap)) * cap


def sigmoid(x: Value) -> Value:
    return times_sigmoid(1, x)


def softplus(x: Value) -> Value:
    """log(1 + y) is twice the inverse tanh of y / (2 + y), whose series ends soon for y up to 1."""
    small = exp2(abs(x) * -LOG2_E)
    ratio = small / (small + 2)
    return x.f.fma(ratio, _polynomial(ratio * ratio, [2 / odd for odd in range(1, 16, 2)]), x.f.max(0, x))


def gelu_by_tanh(x: Value) -> Value:
    return times_sigmoid(x, x * x.f.fma(x * x, 0.044715, 1) * math.sqrt(8 / math.pi))


def gelu_by_erf(x: Value) -> Value:
    """With formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of the error function."""
    f = x.f
    t = 1 / f.fma(abs(x), 0.3275911 / math.sqrt(2), 1)
    series = _polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    tail = series * exp2(x * x * (-LOG2_E / 2)) * 0.5
    return x * f.select(x < 0, tail, 1 - tail)


def times_sigmoid(x: Operand, of: Value) -> Value:
    return x / (exp2(of.f.min(127, of * -LOG2_E)) + 1)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """The constant term comes first."""
    result: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = x.f.fma(x, result, coefficient)
    assert isinstance(result, Value)
    return result


def from_bfloat16(bits: Value) -> Value:
    return (bits.to(I32, signed=False) << 16).bits_as(F32)


def to_bfloat16(x: Value) -> Value:
    """Its bits, rounded to the nearest and to even on a tie."""
    bits = x.bits_as(I32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return x.f.select(x.equals(x), rounded, 0x7FC0).to(I16)


def from_float16(bits: Value) -> Value:
    f = bits.f
    if f.target.converts_float16:
        return bits.bits_as(F16).to(F32)
    # LLVM would call a helper of the C compiler's, which this process may lack.
    wide = bits.to(I32, signed=False)
    size = wide & 0x7FFF
    normal = (size << 13) + f.select(size >= 0x7C00, f.constant(size.type, 224 << 23), 112 << 23)
    magnitude = f.select(size < 0x400, (size.to(F32) * 2**-24).bits_as(I32), normal)
    return (magnitude | (wide & 0x8000) << 16).bits_as(F32)


def to_float16(x: Value) -> Value:
    """Its bits, rounded to the nearest and to even on a tie."""
    f = x.f
    if f.target.converts_float16:
        return x.to(F16).bits_as(I16)
    size = abs(x).bits_as(I32)
    normal = f.min((size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    subnormal = f.fma(abs(x), 2**24, ROUNDER).bits_as(I32) & 0x7FF
    magnitude = f.select(x.equals(x), f.select(abs(x) < 2**-14, subnormal, normal), 0x7E00)
    return (magnitude | x.bits_as(I32) >> 16 & 0x8000).to(I16)
