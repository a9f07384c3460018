"""What the integer formats share: rounding floats to levels, and exact sums of products of bytes."""

from collections.abc import Sequence
from functools import reduce
from itertools import product

from tokenseam.runtimes.native.kernels.ir import F32, I8, I16, I32, Value
from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.kernels.vectors import ROUNDER, fold

# x86's products of bytes in pairs, and of 16-bit words in pairs, by the lanes of a vector.
_PAIR_PRODUCTS = {
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
}


def largest_magnitude(vectors: Sequence[Value]) -> Value:
    """It is found on the bits, where NaN is the largest of all and so is not lost."""
    f = vectors[0].f
    return fold(reduce(f.max, (abs(vector).bits_as(I32) for vector in vectors)), f.max).bits_as(F32)


def levels_of(vector: Value, scale: Value) -> Value:
    f = vector.f
    rounded = f.fma(vector, f.select(scale > 1e-37, 1 / scale, 0), ROUNDER)
    return rounded.bits_as(I32) - f.constant(F32, ROUNDER).bits_as(I32)


def has_byte_dot(target: Target) -> bool:
    return target.has("dotprod" if target.is_arm else "avx512vnni" if target.lanes == 16 else "avxvnni")


def sums_in_16_bits(target: Target) -> bool:
    return not has_byte_dot(target) and target.has("ssse3") and not target.emulates_dot_products


def add_bytes(
    starts: Sequence[Sequence[Value]], weights: Sequence[Sequence[Value]], rows: Sequence[Value], steps_at_once: int
) -> list[list[Value]]:
    """To each [vector, row], add the four products in each lane for each step. On x86 the weights are unsigned.

    `weights` are [vector, step], and `rows` the addresses of inputs. All sums take turns, so that no instruction waits
    for the one before it. Without VNNI, x86 first adds a pair of products from each of `steps_at_once` steps in 16
    bits, which they must fit.
    """
    f, target, kind, steps = rows[0].f, rows[0].f.target, starts[0][0].type, len(weights[0])
    sums, pairs = [list(each) for each in starts], dict[tuple[int, int], Value]()
    for step, (row, address) in product(range(steps), enumerate(rows)):
        values = f.load(I32, address + 4 * step).splat(kind.lanes).bits_as(I8)
        for vector, cells in enumerate(sums):
            levels, cell = weights[vector][step].bits_as(I8), (vector, row)
            if has_byte_dot(target):
                x86 = f"llvm.x86.avx512.vpdpbusd.{32 * kind.lanes}"
                name = "llvm.aarch64.neon.sdot.v4i32.v16i8" if target.is_arm else x86
                cells[row] = f.intrinsic(name, kind, cells[row], levels, values)
            elif sums_in_16_bits(target):
                (of_bytes, of_words), words = _PAIR_PRODUCTS[kind.lanes], I16 * (2 * kind.lanes)
                pair = f.intrinsic(f"llvm.x86.{of_bytes}", words, levels, values)
                pair = pairs[cell] + pair if cell in pairs else pair
                # LLVM would otherwise regroup the rows' additions into trees, which do not fit in the registers.
                pairs[cell] = f.opaque(pair) if len(rows) > 1 else pair
                if (step + 1) % steps_at_once == 0 or step + 1 == steps:
                    cells[row] += f.intrinsic(f"llvm.x86.{of_words}", kind, pairs.pop(cell), f.constant(words, 1))
            else:
                products = levels.to(I16, signed=not target.is_x86) * values.to(I16)
                for first_lane in range(4):
                    cells[row] += products.shuffle(range(first_lane, 4 * kind.lanes, 4)).to(I32)
    return sums


def look_up(indices: Value, table: Sequence[int]) -> Value:
    """Each byte of the words, which is below 16, replaced by that entry of the table."""
    f, target, places = indices.f, indices.f.target, indices.bits_as(I8)
    if indices.type.lanes == target.lanes and target.has("neon" if target.is_arm else "ssse3"):
        x86 = {16: "avx512.pshuf.b.512", 8: "avx2.pshuf.b", 4: "ssse3.pshuf.b.128"}[target.lanes]
        name = "llvm.aarch64.neon.tbl1.v16i8" if target.is_arm else f"llvm.x86.{x86}"
        return f.intrinsic(name, places.type, f.vector(I8, [*table] * (target.lanes // 4)), places).bits_as(I32)
    result = f.constant(places.type, 0)
    for place, entry in enumerate(table):
        result = f.select(places.equals(place), entry, result)
    return result.bits_as(I32)
