"""Measures this machine's memory bandwidth and arithmetic peak, which no engine can pass.

Both come from loops that do nothing else, on the native runtime's threads.
"""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from tokenseam.runtimes.native.compiler import Compiler, Kernel
from tokenseam.runtimes.native.kernels import amx
from tokenseam.runtimes.native.kernels.byte_products import add_bytes
from tokenseam.runtimes.native.kernels.floats import add_pairs
from tokenseam.runtimes.native.kernels.ir import CACHE_LINE, F32, I32, I64
from tokenseam.runtimes.native.kernels.tile import PANEL, Panel, Rows
from tokenseam.runtimes.native.memory import zeros
from tokenseam.runtimes.native.processor import host_target
from tokenseam.runtimes.native.program import Count, Program
from tokenseam.runtimes.native.threads import Threads

TRIALS = 10
UNITS = 256
# Together they are far more than any processor caches.
UNIT_BYTES = 2**22
TURNS = 20_000
# Enough independent sums to hide each instruction's latency.
SUMS = 12
# Without VNNI, the products of this many steps are added in 16 bits, which is the most that any format does.
STEPS = 8
# The products that one lane adds in a turn.
PRODUCTS = {"float32": 1, "bfloat16": 2, "int8": 4 * STEPS}
AMX_INSTRUCTIONS = {"bfloat16": "tdpbf16ps", "int8": "tdpbsud"}
# Compiled kernels are kept under their options, so this among them makes a changed loop compile again.
SOURCE = Path(__file__).read_bytes()


class Limits(NamedTuple):
    bytes_a_second: float
    flops: float

    def __str__(self):
        return f"{self.bytes_a_second / 1e9:.1f} GB/s and {self.flops / 1e9:.0f} GFLOP/s"

    def least_seconds(self, shape, weight_bytes, cache_bytes, sequences, past, tokens):
        """For one step that adds tokens to each sequence: it reads every weight and cached value, and multiplies."""
        head = shape.hidden_size * shape.vocab_size
        attention = sum(2 * each.heads * each.head_size for each in shape.attention_layers.values()) * (
            past + tokens / 2
        )
        products = sequences * (tokens * (shape.parameters - head + attention) + head)
        read = shape.parameters * weight_bytes + cache_bytes
        return max(2 * products / self.flops, read / self.bytes_a_second)


def measure(threads, dtype):
    """The best of several trials and kernels, since a low figure would flatter every engine."""
    table = zeros(UNITS * UNIT_BYTES, np.uint8, huge_pages=True)
    table[:] = 1
    reading = min(_quickest(threads, Kernel(_read, (streams, SOURCE)), table) for streams in (1, 2, 4, 8))
    loop, products = _multiply, SUMS * host_target().lanes * PRODUCTS[dtype]
    if host_target().has_amx and dtype in AMX_INSTRUCTIONS:
        loop, products = _multiply_on_amx, amx.MOST_ROWS * PANEL * (64 if dtype == "int8" else 32)
    multiplying = _quickest(threads, Kernel(loop, (dtype, SOURCE)), table)
    return Limits(table.nbytes / reading, 2 * UNITS * TURNS * products / multiplying)


def _read(f, streams, _source):
    arguments, first, end, scratch = f.arguments
    table, length, kind = f.load(I64, arguments), UNIT_BYTES // streams, I32 * (CACHE_LINE // 4)
    seen = f.variable(f.constant(kind, 0))
    for unit in f.range(first, end):
        for at in f.range(0, length, CACHE_LINE):
            for stream in range(streams):
                seen.value ^= f.load(kind, table + unit * UNIT_BYTES + stream * length + at)
    f.store(seen.value, scratch)


def _multiply(f, dtype, _source):
    arguments, first, end, scratch = f.arguments
    table, lanes = f.load(I64, arguments), f.target.lanes
    sums = [f.variable(f.load((I32 if dtype == "int8" else F32) * lanes, table + at)) for at in range(SUMS)]
    operand = f.load((F32 if dtype == "float32" else I32) * lanes, table)
    for turn in f.range(first * TURNS, end * TURNS):
        if dtype == "int8":
            for at in range(0, SUMS, 4):
                # The inputs move, so that no product can be computed once for all turns.
                rows, cells = [table + turn % 2 * 512 + (at + row) * 32 for row in range(4)], sums[at : at + 4]
                (added,) = add_bytes([[each.value for each in cells]], [[operand] * STEPS], rows, STEPS)
                for each, value in zip(cells, added, strict=True):
                    each.value = value
        else:
            for each in sums:
                each.value = (f.fma if dtype == "float32" else add_pairs)(operand, operand, each.value)
    for at, each in enumerate(sums):
        f.store(each.value, scratch + at * CACHE_LINE)


def _multiply_on_amx(f, dtype, _source):
    """The operands are loaded anew from L1 for each product, as they must be in any kernel."""
    arguments, first, end, _ = f.arguments
    table = f.load(I64, arguments)
    for tile in amx.matrix_tiles_of(f.constant(I64, amx.MOST_ROWS)):
        tile.zero()
        for _ in f.range(first * TURNS, end * TURNS):
            tile.add_products(AMX_INSTRUCTIONS[dtype], Rows(table, CACHE_LINE), Panel(table + 2048, 1024))


def _quickest(threads, kernel, table):
    compiler = Compiler(host_target())
    program = Program(compiler, Threads(compiler, threads, SUMS * CACHE_LINE))
    program.begin_stage(Count(1, 1))
    program.add_to_stage(UNITS, kernel, (table,))
    times = []
    for _ in range(TRIALS):
        start = time.perf_counter()
        program.run()
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    for dtype in ["float32", *["bfloat16"] * host_target().has_bfloat16, "int8"]:
        print(f"{dtype}: {measure(psutil.cpu_count(logical=False), dtype)}")
