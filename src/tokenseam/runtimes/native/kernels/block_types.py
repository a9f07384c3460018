"""How each of GGUF's quantized types stores its weights. A weight is `scale × (level − zero) + offset`.

A block has one or eight groups of 32 weights. A step is four neighbouring weights of a group, whose levels fill a word.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tokenseam.runtimes.native.kernels.byte_products import look_up
from tokenseam.runtimes.native.kernels.ir import F32, I8, I16, I32, Operand, Type, Value
from tokenseam.runtimes.native.kernels.vectors import from_float16, total

GROUP = 32
STEPS = GROUP // 4
_EACH_BYTE = 0x01010101

_NONLINEAR = [128 + each for each in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)]
# Twice the values of a 4-bit float.
_FLOAT4 = [12 + sign * each for sign in (1, -1) for each in (0, 1, 2, 3, 4, 6, 8, 12)]


class Block(NamedTuple):
    """Reads a block's fields by their offsets in the file: one block's, or one in each lane of a vector."""

    load: Callable[[Type, Operand], Value]

    def half(self, at: int) -> Value:
        return from_float16(self.load(I16, at))

    def byte(self, at: Operand, shift: Operand = 0, bits: int = 8) -> Value:
        return self.load(I8, at).to(I32, signed=False) >> _narrow(shift) & (1 << bits) - 1

    def step(self, at: Operand, shift: Operand, bits: int) -> Value:
        """The same bits of each of four bytes."""
        return self.load(I32, at) >> _narrow(shift) & ((1 << bits) - 1) * _EACH_BYTE


@dataclass(frozen=True)
class BlockType:
    layout: tuple[tuple[Type, int], ...]
    """Its fields in order, and how many of each."""
    largest: int
    """Levels run from 0 to this."""
    levels: Callable[[Block, Value, int], Value]
    """Reads the four levels of a group's step."""
    scale: Callable[[Block, Value], Value]
    """Reads the scale of a run, given its number in the block. `offset` does likewise."""
    zero: int = 0
    offset: Callable[[Block, Value], Value] | None = None
    groups: int = 1
    run: int = GROUP
    """The weights that share a scale."""
    reorder: Callable[[Operand, Value], Value] = lambda at, field: field
    """Rearranges a field of the file, given its offset, into the bits that the functions above expect."""

    def fields(self) -> Iterator[tuple[Type, int]]:
        """Each with its offset in bytes."""
        at = 0
        for kind, count in self.layout:
            yield from ((kind, at + index * kind.size) for index in range(count))
            at += count * kind.size

    @property
    def size(self) -> int:
        return sum(count * kind.size for kind, count in self.layout)


def _moved_bits(word: Value, sources: Iterable[int]) -> Value:
    # A shuffle of booleans would be shorter, but for AVX-512 LLVM gives its vpmovmskb a register that it cannot encode.
    f = word.f
    return total((word.splat(32) >> f.vector(I32, sources) & 1) << f.vector(I32, range(32)))


def _fifth_bits_at(place: int) -> Callable[[Operand, Value], Value]:
    """A word holds each weight's fifth bit. Those of a step move to the same bit of four bytes."""
    sources = [4 * step + byte for byte in range(4) for step in range(STEPS)]
    return lambda at, field: _moved_bits(field, sources) if at == place else field


def _pairs_apart(at: Operand, field: Value) -> Value:
    """A word holds eight neighbours. The first four move to the low halves of its bytes."""
    sources = [16 * half + 4 * byte + bit for byte in range(4) for half in range(2) for bit in range(4)]
    return _moved_bits(field, sources) if field.type == I32 else field


def _narrow(number: Operand) -> Operand:
    return number.to(I32) if isinstance(number, Value) else number


def _nibbles(block: Block, at: Operand, step: int) -> Value:
    """Of 16 bytes, the low halves come first."""
    return block.step(at + step % 4 * 4, step // 4 * 4, 4)


def _five_bits(block: Block, at: int, step: int) -> Value:
    return _nibbles(block, at + 4, step) | block.step(at, step, 1) << 4


def _k_nibbles(block: Block, at: int, group: Value, step: int) -> Value:
    """Two groups share 32 bytes."""
    return block.step(at + group // 2 * 32 + 4 * step, group % 2 * 4, 4)


def _k_bit_pairs(block: Block, at: int, group: Value, step: int) -> Value:
    """Four groups share 32 bytes."""
    return block.step(at + group // 4 * 32 + 4 * step, group % 4 * 2, 2)


def _k_six_bits(block: Block, run: Value, which: int) -> Value:
    """A factor of Q4_K and Q5_K: 0 for the scale's and 1 for the offset's. The last four are split over two bytes."""
    first, second = block.byte(4 + 4 * which + run % 4), block.byte(12 + run % 4, 4 * which, 4)
    return run.f.select(run < 4, first & 63, second | first >> 2 & 48).to(F32)


def _k_type(fields: int, largest: int, levels: Callable[[Block, Value, int], Value]) -> BlockType:
    return BlockType(
        ((I16, 2), (I8, 12), (I32, fields)),
        largest,
        levels,
        scale=lambda b, run: b.half(0) * _k_six_bits(b, run, 0),
        offset=lambda b, run: b.half(2) * -1 * _k_six_bits(b, run, 1),
        groups=8,
    )


def _signed_six_bits(low: Value, high: Value) -> Value:
    return ((low | high << 4) - 32).to(F32)


def _first_half(block: Block, run: Value) -> Value:
    return block.half(0)


def _second_half(block: Block, run: Value) -> Value:
    return block.half(2)


def _half_power_of_two(block: Block, run: Value) -> Value:
    """The two smallest are subnormal, which kernels take as 0."""
    return (run.f.max(block.byte(0) - 1, 0) << 23).bits_as(F32)


BLOCK_TYPES = {
    "Q8_0": BlockType(
        ((I16, 1), (I32, 8)),
        255,
        lambda b, _, step: b.load(I32, 2 + 4 * step),
        _first_half,
        128,
        reorder=lambda _, field: field ^ 128 * _EACH_BYTE if field.type == I32 else field,
    ),
    "Q4_0": BlockType(((I16, 1), (I32, 4)), 15, lambda b, _, step: _nibbles(b, 2, step), _first_half, 8),
    "Q4_1": BlockType(((I16, 2), (I32, 4)), 15, lambda b, _, step: _nibbles(b, 4, step), _first_half, 0, _second_half),
    "Q5_0": BlockType(
        ((I16, 1), (I32, 5)), 31, lambda b, _, step: _five_bits(b, 2, step), _first_half, 16, reorder=_fifth_bits_at(2)
    ),
    "Q5_1": BlockType(
        ((I16, 2), (I32, 5)),
        31,
        lambda b, _, step: _five_bits(b, 4, step),
        _first_half,
        offset=_second_half,
        reorder=_fifth_bits_at(4),
    ),
    "Q2_K": BlockType(
        ((I8, 16), (I32, 16), (I16, 2)),
        3,
        lambda b, group, step: _k_bit_pairs(b, 16, group, step),
        scale=lambda b, run: b.half(80) * b.byte(run, 0, 4).to(F32),
        offset=lambda b, run: b.half(82) * -1 * b.byte(run, 4, 4).to(F32),
        groups=8,
        run=16,
    ),
    "Q3_K": BlockType(
        ((I32, 24), (I8, 12), (I16, 1)),
        7,
        lambda b, group, step: _k_bit_pairs(b, 32, group, step) | b.step(4 * step, group, 1) << 2,
        scale=lambda b, run: (
            b.half(108)
            * _signed_six_bits(b.byte(96 + run % 8, run // 8 * 4, 4), b.byte(104 + run % 4, run // 4 * 2, 2))
        ),
        zero=4,
        groups=8,
        run=16,
    ),
    "Q4_K": _k_type(32, 15, lambda b, group, step: _k_nibbles(b, 16, group, step)),
    "Q5_K": _k_type(
        40, 31, lambda b, group, step: _k_nibbles(b, 48, group, step) | b.step(16 + 4 * step, group, 1) << 4
    ),
    "Q6_K": BlockType(
        ((I32, 48), (I8, 16), (I16, 1)),
        63,
        lambda b, group, step: (
            b.step(group // 4 * 64 + group % 2 * 32 + 4 * step, group % 4 // 2 * 4, 4)
            | _k_bit_pairs(b, 128, group, step) << 4
        ),
        scale=lambda b, run: b.half(208) * b.load(I8, 192 + run).to(F32),
        zero=32,
        groups=8,
        run=16,
    ),
    "IQ4_NL": BlockType(
        ((I16, 1), (I32, 4)), 255, lambda b, _, step: look_up(_nibbles(b, 2, step), _NONLINEAR), _first_half, 128
    ),
    "IQ4_XS": BlockType(
        ((I16, 1), (I8, 6), (I32, 32)),
        255,
        lambda b, group, step: look_up(_nibbles(b, 8 + 16 * group, step), _NONLINEAR),
        scale=lambda b, run: (
            b.half(0) * _signed_six_bits(b.byte(4 + run // 2, run % 2 * 4, 4), b.byte(2 + run // 4, run % 4 * 2, 2))
        ),
        zero=128,
        groups=8,
    ),
    "MXFP4": BlockType(
        ((I8, 1), (I32, 4)), 24, lambda b, _, step: look_up(_nibbles(b, 1, step), _FLOAT4), _half_power_of_two, 12
    ),
    "MXFP4 in pairs": BlockType(
        ((I8, 1), (I32, 4)),
        24,
        lambda b, _, step: look_up(b.step(1 + step // 2 * 4, step % 2 * 4, 4), _FLOAT4),
        _half_power_of_two,
        12,
        reorder=_pairs_apart,
    ),
}
