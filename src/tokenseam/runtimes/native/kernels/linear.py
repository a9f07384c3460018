"""Products of rows with a matrix, and the kernels that bring both into their formats."""

from typing import NamedTuple

from tokenseam.runtimes.native.kernels.floats import FLOAT32, GROUP, FloatName, FloatWeights
from tokenseam.runtimes.native.kernels.formats import FromFloats, InputFormat, WeightFormat, block_bytes
from tokenseam.runtimes.native.kernels.ir import BOOL, CACHE_LINE, F32, I16, I64, Function, Value, Word
from tokenseam.runtimes.native.kernels.tile import PANEL, Lookahead, Rows, split_rows
from tokenseam.runtimes.native.kernels.vectors import FLOATS, LANES, from_bfloat16, from_float16, load_first

ROW_BLOCK = 256
"""The most rows in a unit. Their block of inputs and their sums for `_PANELS_AT_ONCE` stay in L2."""
_PANELS_AT_ONCE = 4
# From this many rows on, 16-bit weights are widened once for all tiles.
_WIDEN_FROM = 37
SCRATCH_BYTES = FLOAT32.inputs.block * PANEL * 4


class Prepare(NamedTuple):
    """A unit is a row. The result is [block, row, the block's groups], which is the order that `linear` reads in."""

    rows: Word
    """The address of their number."""
    x: Word
    stride: Word
    width: Word
    out: Word


def prepare(f: Function, inputs: InputFormat) -> None:
    arguments, first, end, _ = f.arguments
    a = f.read(Prepare, arguments)
    rows = f.load(I64, a.rows)
    for row in f.range(first, end):
        for start in f.range(0, a.width, inputs.group):
            places = [start + at for at in range(0, inputs.group, LANES)]
            vectors = [load_first(f, FLOATS, a.x + row * a.stride + at * 4, a.width - at) for at in places]
            block = a.out + (start // inputs.block * rows + row) * block_bytes(inputs)
            inputs.write(f, vectors, block + start % inputs.block // inputs.group * inputs.group_bytes)


class Pack(NamedTuple):
    """A unit is a panel. The source is [outputs, width], and the panels start as zeros."""

    source: Word
    outputs: Word
    width: Word
    panels: Word
    panel_bytes: Word


def pack(f: Function, source: FloatName, weights: FromFloats) -> None:
    arguments, first, end, _ = f.arguments
    a, group = f.read(Pack, arguments), weights.inputs.group
    size = 4 if source == "float32" else 2

    def load(address: Value, count: Value) -> Value:
        vector = load_first(f, (F32 if size == 4 else I16) * LANES, address, count)
        return vector if size == 4 else from_bfloat16(vector) if source == "bfloat16" else from_float16(vector)

    for output in f.range(first * PANEL, f.min(end * PANEL, a.outputs)):
        row, panel = a.source + output * a.width * size, a.panels + output // PANEL * a.panel_bytes
        for start in f.range(0, a.width, group):
            vectors = [load(row + (start + at) * size, a.width - start - at) for at in range(0, group, LANES)]
            weights.pack(f, vectors, panel + start // group * weights.group_bytes, output % PANEL)


class RowBlock(NamedTuple):
    first: Word
    rows: Word
    matrix: Word
    """Which of several that lie end to end, as experts do."""


class Linear(NamedTuple):
    """A unit is a panel for one block of rows. `out` becomes `before` plus the product."""

    rows: Word
    """The address of their number."""
    blocks: Word
    x: Word
    weights: Word
    panels: Word
    groups: Word
    before: Word
    before_stride: Word
    """0 for a bias, which each matrix has its own of."""
    out: Word
    out_stride: Word


def linear(f: Function, weights: WeightFormat) -> None:
    arguments, first, end, scratch = f.arguments
    a, inputs = f.read(Linear, arguments), weights.inputs
    all_rows, block_groups = f.load(I64, a.rows), inputs.block // inputs.group
    panel_bytes, block_size = a.groups * weights.group_bytes, block_groups * weights.group_bytes
    multiply = _emit_block(f, weights)
    widened = _emit_block(f, FLOAT32, True) if isinstance(weights, FloatWeights) and weights.is_widened else None

    unit = f.variable(first)
    with f.repeat_while(lambda: unit.value < end):
        (row, rows, matrix), first_panel = f.read(RowBlock, a.blocks, unit.value // a.panels), unit.value % a.panels
        initial = a.before + f.select(a.before_stride > 0, row * a.before_stride, matrix * a.panels * (PANEL * 4))
        # Few rows stay in cache whole, so their weights are read straight through.
        at_once = f.select(rows < _WIDEN_FROM, 1, _PANELS_AT_ONCE)
        span = f.min(f.min(end - unit.value, a.panels - first_panel), at_once)
        unit.value += span
        base = a.weights + (matrix * a.panels + first_panel) * panel_bytes
        following = base + span * panel_bytes
        own_end = following + f.min(end - unit.value, a.panels - first_panel - span) * panel_bytes
        for group in f.range(0, a.groups, block_groups):
            groups, is_first = f.min(a.groups - group, block_groups), group.equals(0)
            x = a.x + (group // block_groups * all_rows + row) * block_bytes(inputs)
            for panel in f.range(0, span):
                block = base + panel * panel_bytes + group * weights.group_bytes
                onward = f.select(
                    group + block_groups < a.groups, base + group * weights.group_bytes + block_size, following
                )
                onward = f.select(panel + 1 < span, block + panel_bytes, onward)
                onward = f.select(span > 1, onward, block + block_size)
                # What follows this thread's last panel is another's, so it is not asked for.
                onward = f.min(onward, own_end - groups * weights.group_bytes)
                column = (first_panel + panel) * (PANEL * 4)
                out = Rows(a.out + row * a.out_stride + column, a.out_stride)
                before = f.select(is_first, initial + column, out.address)
                rest = groups, onward, before, f.select(is_first, a.before_stride, out.stride), *out
                is_direct = rows < (_WIDEN_FROM if widened else 2**62)
                with f.when(is_direct):
                    f.call(multiply, rows, x, block, *rest)
                if widened:
                    assert isinstance(weights, FloatWeights)
                    with f.when(~is_direct):
                        _widen(f, weights, block, groups, scratch)
                        f.call(widened, rows, x, scratch, *rest)


def _emit_block(caller: Function, weights: WeightFormat, was_widened: bool = False) -> Function:
    """Any number of rows times one block of one panel. The tiles share the asking for the block that comes next."""
    f = Function(caller.module, f"block{len(caller.module.functions)}", 9)
    rows, x, block, groups, onward, before, before_stride, out, out_stride = f.arguments
    stride = block_bytes(weights.inputs)
    # A widened block has at least four tiles, and the next one is half its size.
    streams, least_halvings = (1, 3) if was_widened else (2, 0)
    stream_bytes = groups * (weights.group_bytes // streams >> was_widened)
    for index, tiles, row, count in split_rows(f, rows, weights.most_rows(f.target)):
        # A power of two, so that a tile need not divide.
        halvings = f.min(63 - f.intrinsic("llvm.ctlz.i64", I64, tiles, f.constant(BOOL, 0)), 4)
        share = onward + (f.min(index, (1 << halvings) - 1) * stream_bytes >> halvings)
        ahead = Lookahead(
            [share + each * stream_bytes for each in range(streams)], halvings + was_widened, least_halvings
        )
        places = Rows(before + row * before_stride, before_stride), Rows(out + row * out_stride, out_stride)
        with f.when(tiles > 1):
            for each in f.range(0, count):
                for line in range(0, PANEL * 4, CACHE_LINE):
                    f.prefetch(out + (row + each) * out_stride + line, 1)
        weights.multiply(count, Rows(x + row * stride, stride), block, groups, ahead, *places)
    return f


def _widen(f: Function, weights: FloatWeights, block: Value, groups: Value, out: Value) -> None:
    for start in f.range(0, groups * GROUP, 2):
        for step in range(2):
            for column in range(0, PANEL, LANES):
                vector = weights.load(f, block + start * (PANEL * weights.size), step, column, LANES)
                f.store(vector, out + start * (PANEL * 4) + (step * PANEL + column) * 4)
