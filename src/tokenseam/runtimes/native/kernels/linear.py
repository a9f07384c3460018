"""Products of rows with a matrix, and the kernels that bring both into their formats."""

from typing import NamedTuple

from tokenseam.runtimes.native.kernels.floats import FLOAT32, GROUP, FloatName, FloatWeights
from tokenseam.runtimes.native.kernels.formats import FromFloats, InputFormat, WeightFormat, block_bytes
from tokenseam.runtimes.native.kernels.ir import BOOL, CACHE_LINE, F32, I16, I64, Function, Value, Word
from tokenseam.runtimes.native.kernels.tile import PANEL, Lookahead, Panel, Rows, split_rows, strips
from tokenseam.runtimes.native.kernels.vectors import FLOATS, LANES, from_bfloat16, from_float16, load_first

ROW_BLOCK = 256
"""The most rows in a unit. Their block of inputs and their sums for `_PANELS_AT_ONCE` stay in L2."""
_PANELS_AT_ONCE = 4
# From this many rows on, 16-bit weights are widened once for all tiles.
_WIDEN_FROM = 37
# How far ahead in each strip a lone row prefetches. From further, it competes with an EPYC's own prefetcher.
# The Xeons that have AMX wait longer for memory.
_ONE_ROW_AHEAD, _ONE_ROW_AHEAD_WITH_AMX = 384, 2048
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
            inputs.write(f, vectors, block, start % inputs.block // inputs.group)


class Pack(NamedTuple):
    """A unit is a panel. The source is [outputs, width], and the panels start as zeros."""

    source: Word
    outputs: Word
    width: Word
    panels: Word
    strip_stride: Word


def pack(f: Function, source: FloatName, weights: FromFloats) -> None:
    arguments, first, end, _ = f.arguments
    a, group = f.read(Pack, arguments), weights.inputs.group
    size = 4 if source == "float32" else 2

    def load(address: Value, count: Value) -> Value:
        vector = load_first(f, (F32 if size == 4 else I16) * LANES, address, count)
        return vector if size == 4 else from_bfloat16(vector) if source == "bfloat16" else from_float16(vector)

    for output in f.range(first * PANEL, f.min(end * PANEL, a.outputs)):
        row, panel = a.source + output * a.width * size, output // PANEL * ((a.width + (group - 1)) // group)
        for start in f.range(0, a.width, group):
            vectors = [load(row + (start + at) * size, a.width - start - at) for at in range(0, group, LANES)]
            place = Panel(a.panels, a.strip_stride).skip((panel + start // group) * weights.group_bytes)
            weights.pack(f, vectors, place, output % PANEL)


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
    strip_stride: Word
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
    # These sizes and addresses are those in the first strip.
    group_bytes = weights.group_bytes // strips(f.target)
    panel_bytes, block_size = a.groups * group_bytes, block_groups * group_bytes
    near = max(_ONE_ROW_AHEAD_WITH_AMX if f.target.has_amx else _ONE_ROW_AHEAD, group_bytes)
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
                block = base + panel * panel_bytes + group * group_bytes
                prefetch_at = f.select(
                    group + block_groups < a.groups, base + group * group_bytes + block_size, following
                )
                prefetch_at = f.select(panel + 1 < span, block + panel_bytes, prefetch_at)
                prefetch_at = f.select(span > 1, prefetch_at, block + f.select(rows > 1, block_size, near))
                # What follows this thread's last panel is another's, so it is not prefetched.
                prefetch_at = f.min(prefetch_at, own_end - groups * group_bytes)
                column = (first_panel + panel) * (PANEL * 4)
                out = Rows(a.out + row * a.out_stride + column, a.out_stride)
                before = f.select(is_first, initial + column, out.address)
                rest = (
                    a.strip_stride,
                    groups,
                    prefetch_at,
                    before,
                    f.select(is_first, a.before_stride, out.stride),
                    *out,
                )
                is_direct = rows < (_WIDEN_FROM if widened else 2**62)
                with f.when(is_direct):
                    f.call(multiply, rows, x, block, *rest)
                if widened:
                    assert isinstance(weights, FloatWeights)
                    with f.when(~is_direct):
                        _widen(f, weights, Panel(block, a.strip_stride), groups, _widened(scratch))
                        f.call(widened, rows, x, scratch, *rest)


def _emit_block(caller: Function, weights: WeightFormat, was_widened: bool = False) -> Function:
    """Any number of rows times one block of one panel. The tiles share the prefetching of the next block."""
    f = Function(caller.module, f"block{len(caller.module.functions)}", 10)
    rows, x, block, strip_stride, groups, prefetch_at, before, before_stride, out, out_stride = f.arguments
    stride = block_bytes(weights.inputs)
    # A widened block has at least four tiles, and the next one is half its size.
    streams, least_halvings = strips(f.target), 3 * was_widened
    stream_bytes = groups * (weights.group_bytes // streams >> was_widened)
    panel = _widened(block) if was_widened else Panel(block, strip_stride)
    for index, tiles, row, count in split_rows(f, rows, weights.most_rows(f.target)):
        # A power of two, so that a tile need not divide.
        halvings = f.min(63 - f.intrinsic("llvm.ctlz.i64", I64, tiles, f.constant(BOOL, 0)), 4)
        share = prefetch_at + (f.min(index, (1 << halvings) - 1) * stream_bytes >> halvings)
        ahead = Lookahead(
            [share + each * strip_stride for each in range(streams)], halvings + was_widened, least_halvings
        )
        places = Rows(before + row * before_stride, before_stride), Rows(out + row * out_stride, out_stride)
        with f.when(tiles > 1):
            for each in f.range(0, count):
                for line in range(0, PANEL * 4, CACHE_LINE):
                    f.prefetch(out + (row + each) * out_stride + line, 1)
        weights.multiply(count, Rows(x + row * stride, stride), panel, groups, ahead, *places)
    return f


def _widened(scratch: Value) -> Panel:
    return Panel(scratch, SCRATCH_BYTES // strips(scratch.f.target))


def _widen(f: Function, weights: FloatWeights, block: Panel, groups: Value, out: Panel) -> None:
    lanes = f.target.lanes
    for start in f.range(0, groups * GROUP, 2):
        for step in range(2):
            for column in range(0, PANEL, lanes):
                vector = weights.load(f, block.skip(start * (PANEL * weights.size)), step, column, lanes)
                f.store(vector, out.place(column, 4, (start + step) * 4))
