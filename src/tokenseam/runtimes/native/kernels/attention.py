"""Attention over a paged cache. Both of its products are tiles: queries times keys, and weights times values.

A context is cut into segments at fixed positions. Each segment gives a partial result, and those are merged in order.
A query's bits are thus the same whether one thread takes all its segments or many share them, and whatever other
queries are in its tile, since a position that it cannot see adds exactly 0.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tokenseam.runtimes.native.kernels import amx
from tokenseam.runtimes.native.kernels.floats import GROUP, FloatWeights, MatrixPairs
from tokenseam.runtimes.native.kernels.ir import F32, I32, I64, WORD, Function, Value, Word, word_float
from tokenseam.runtimes.native.kernels.tile import (
    MAX_TILE_ROWS,
    PANEL,
    Lookahead,
    Panel,
    Rows,
    split_rows,
    strips,
    tiles_of,
)
from tokenseam.runtimes.native.kernels.vectors import (
    FLOATS,
    LANES,
    exp2,
    fold,
    load_first,
    soft_cap,
    store_first,
    total,
)

PAGE = PANEL
"""The positions in a block of the cache. For each head it holds squares of [size, position] and [position, size]."""
SEGMENT = 256
# A tile's queries, scores and results each lie as [square, row, 32 floats].
_ROW_BYTES = 4 * GROUP
_PAGES = SEGMENT // PAGE
# The largest score of a query that has seen nothing. It is finite, so that its difference from itself is 0.
_FLOOR = -3e38
# How many squares ahead of a tile the cache is prefetched.
_AHEAD = 2


def squares_of(head_size: Word) -> Word:
    return (head_size + (GROUP - 1)) // GROUP


def partial_bytes(head_size: Word) -> Word:
    """A partial result is the weighted values, the largest score, and the sum of the weights."""
    return (squares_of(head_size) * GROUP + LANES) * 4


def scratch_bytes(head_size: int) -> int:
    squares: int = squares_of(head_size)
    return (_PAGES + 2 * squares + 1) * _tile_bytes(MatrixPairs()) + (2 * _PAGES * squares + _AHEAD) * WORD


def _tile_bytes(cached: FloatWeights) -> int:
    """On AMX a tile has a spare row, or all pages of a query would fall into one set of the cache."""
    return _ROW_BYTES * (amx.MOST_ROWS + 1 if isinstance(cached, MatrixPairs) else MAX_TILE_ROWS)


class Token(NamedTuple):
    """One for each row of a step."""

    page: Word
    position: Word
    first_slot: Word
    slots: Word
    slot_step: Word
    """The row's partial results lie in `slots` slots, this far apart."""


class Span(NamedTuple):
    """Consecutive rows of one sequence, and the segments that one thread attends to for them."""

    first_row: Word
    rows: Word
    first_segment: Word
    end_segment: Word
    first_slot: Word
    pages: Word
    """The index of the sequence's first page in the step's table."""


class Attend(NamedTuple):
    """The three kernels take the same arguments."""

    tokens: Word
    spans: Word
    page_table: Word
    cache: Word
    """The address of this layer's share of the first page."""
    page_bytes: Word
    query: Word
    out: Word
    query_stride: Word
    key: Word
    value: Word
    key_stride: Word
    partials: Word
    heads: Word
    kv_heads: Word
    head_size: Word
    window: Word
    """The most positions that a query sees, its own included."""
    scale: Word
    cap: Word
    """Both are multiplied by log2(e), so that weights are powers of 2. A cap of 0 is none."""
    sinks: Word
    """0, or for each head the score, times log2(e) too, of a position that has no value."""


def store(f: Function, cached: FloatWeights) -> None:
    """A unit is a row, whose key and value go into the cache."""
    arguments, first, end, _ = f.arguments
    a = f.read(Attend, arguments)
    squares, size = squares_of(a.head_size), cached.group_bytes
    limit = 65_504 if cached.stored == "float16" else 3e38
    for row in f.range(first, end):
        token = f.read(Token, a.tokens, row)
        for head in f.range(0, a.kv_heads):
            for square in f.range(0, squares):
                keys = _load_square(f, a.key + row * a.key_stride, head, square, a.head_size)
                values = _load_square(f, a.value + row * a.key_stride, head, square, a.head_size)
                # Hidden positions are multiplied by 0, so every value in the cache must be finite, or one sequence
                # could spoil another. A value that is not spoils its own key instead.
                keys = [f.select(abs(v) <= limit, k, math.nan) for k, v in zip(keys, values, strict=True)]
                values = [f.select(abs(v) <= limit, v, 0) for v in values]
                address = a.cache + token.page * a.page_bytes + (2 * head * squares + square) * size
                cached.pack(f, keys, _square(cached, address), token.position % PAGE)
                cached.pack_input(f, values, _square(cached, address + squares * size), token.position % PAGE)


def attend(f: Function, cached: FloatWeights) -> None:
    """A unit is one span for one key-value head, with all the query heads that share it."""
    arguments, first, end, scratch = f.arguments
    a, multiply = f.read(Attend, arguments), _emit_squares(f, cached)
    squares, sharing, tile_bytes = squares_of(a.head_size), a.heads // a.kv_heads, _tile_bytes(cached)
    scores, summaries, queries = scratch, scratch + _PAGES * tile_bytes, scratch + (_PAGES + 1) * tile_bytes
    results = queries + squares * tile_bytes
    order = results + squares * tile_bytes
    for unit in f.range(first, end):
        span, kv_head = f.read(Span, a.spans, unit // a.kv_heads), unit % a.kv_heads
        start = f.read(Token, a.tokens, span.first_row).position
        first_head = kv_head * sharing
        for row in f.range(0, span.rows):
            for head in f.range(first_head, first_head + sharing):
                _clear(f, _partial(a, span.first_slot + row, head), squares)
        for segment in f.range(span.first_segment, span.end_segment):
            for _, _, top, count in split_rows(f, span.rows * sharing, cached.most_rows(f.target)):
                first_row, first_member = top // sharing, top % sharing
                low = f.max(segment * SEGMENT, start + first_row + 1 - a.window)
                high = f.min((segment + 1) * SEGMENT, start + (top + count - 1) // sharing + 1)
                with f.when(low < high):
                    first_page = low // PAGE
                    pages = (high + (PAGE - 1)) // PAGE - first_page
                    last_page = (start + span.rows - 1) // PAGE
                    _list_squares(f, a, cached, span, kv_head, range_of=(first_page, pages, last_page), out=order)
                    for index, row, member in _queries(f, count, first_row, first_member, sharing):
                        source = a.query + (span.first_row + row) * a.query_stride
                        for square in f.range(0, squares):
                            vectors = _load_square(f, source, first_head + member, square, a.head_size)
                            place = queries + square * tile_bytes + index * _ROW_BYTES
                            cached.inputs.write(f, [vector * word_float(a.scale) for vector in vectors], place)
                    f.call(multiply, count, queries, order, squares, pages, scores)
                    for index, row, _ in _queries(f, count, first_row, first_member, sharing):
                        distance = start + row - first_page * PAGE
                        _weigh(f, a, cached, scores + index * _ROW_BYTES, pages, distance, summaries + index * WORD)
                    f.call(multiply, count, scores, order + pages * squares * WORD, pages, squares, results)
                    for index, row, member in _queries(f, count, first_row, first_member, sharing):
                        partial = _partial(a, span.first_slot + row, first_head + member)
                        _merge(
                            f,
                            partial,
                            Rows(results + index * _ROW_BYTES, tile_bytes),
                            summaries + index * WORD,
                            squares,
                        )


def finish(f: Function) -> None:
    """A unit is a row, whose partial results are merged and divided by their weight."""
    arguments, first, end, _ = f.arguments
    a = f.read(Attend, arguments)
    squares = squares_of(a.head_size)
    for row in f.range(first, end):
        token = f.read(Token, a.tokens, row)
        for head in f.range(0, a.heads):
            merged = _partial(a, token.first_slot, head)
            for slot in f.range(1, token.slots):
                other = _partial(a, token.first_slot + slot * token.slot_step, head)
                _merge(f, merged, Rows(other, _ROW_BYTES), other + squares * _ROW_BYTES, squares)
            largest, weight = (f.load(F32, merged + squares * _ROW_BYTES + at) for at in (0, 4))
            weights = f.variable(weight)
            with f.when(~a.sinks.equals(0)):
                weights.value += exp2(f.min(127, f.load(F32, a.sinks + head * 4) - largest))
            factor = 1 / weights.value
            out = a.out + row * a.query_stride + head * a.head_size * 4
            for at in f.range(0, a.head_size, LANES):
                store_first(f, f.load(FLOATS, merged + at * 4) * factor, out + at * 4, a.head_size - at)


def _square(cached: FloatWeights, address: Value) -> Panel:
    return Panel(address, cached.group_bytes // strips(address.f.target))


def _load_square(f: Function, row: Value, head: Value, square: Value, head_size: Value) -> list[Value]:
    places = [square * GROUP + at for at in range(0, GROUP, LANES)]
    return [load_first(f, FLOATS, row + (head * head_size + at) * 4, head_size - at) for at in places]


def _queries(
    f: Function, count: Value, row: Value, member: Value, sharing: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """Each query of a tile, with its row and its place among the heads that share keys, found without dividing."""
    rows, members = f.variable(row), f.variable(member)
    for index in f.range(0, count):
        yield index, rows.value, members.value
        wraps = (members.value + 1).equals(sharing)
        rows.value += f.select(wraps, 1, 0)
        members.value = f.select(wraps, 0, members.value + 1)


def _list_squares(
    f: Function,
    a: Attend,
    cached: FloatWeights,
    span: Span,
    kv_head: Value,
    range_of: tuple[Value, Value, Value],
    out: Value,
) -> None:
    """The addresses of a segment's squares in the order of their use: keys, values, and the next segment's start."""
    first_page, pages, last_page = range_of
    squares, size = squares_of(a.head_size), cached.group_bytes

    def keys_in(page: Value) -> Word:
        number = f.load(I64, a.page_table + (span.pages + page) * WORD)
        return a.cache + number * a.page_bytes + 2 * kv_head * squares * size

    for page in f.range(0, pages):
        keys = keys_in(first_page + page)
        for square in f.range(0, squares):
            f.store(keys + square * size, out + (page * squares + square) * WORD)
            f.store(keys + (squares + square) * size, out + ((squares + square) * pages + page) * WORD)
    following = keys_in(f.min(first_page + pages, last_page))
    for index in range(_AHEAD):
        f.store(following + index * size, out + (2 * pages * squares + index) * WORD)


def _emit_squares(caller: Function, cached: FloatWeights) -> Function:
    """Each of `outer` squares of the result is the sum of `inner` products, with the next squares of the list."""
    f = Function(caller.module, "squares", 6)
    rows, x, order, inner, outer, out = f.arguments
    tile_bytes = _tile_bytes(cached)

    def terms(result: Value) -> Iterator[tuple[Rows, Panel, Lookahead]]:
        for term in f.range(0, inner):
            entry = order + (result * inner + term) * WORD
            ahead = Lookahead([f.load(I64, entry + _AHEAD * WORD)])
            yield Rows(x + term * tile_bytes, _ROW_BYTES), _square(cached, f.load(I64, entry)), ahead

    if isinstance(cached, MatrixPairs):
        for matrices in amx.matrix_tiles_of(rows):
            for result in f.range(0, outer):
                matrices.zero()
                for inputs, square, ahead in terms(result):
                    ahead.prefetch(f.constant(I64, 0), cached.group_bytes)
                    matrices.add_products("tdpbf16ps", inputs, square)
                matrices.store(Rows(out + result * tile_bytes, _ROW_BYTES))
        return f
    for tile in tiles_of(f, rows, cached.registers):
        for result in f.range(0, outer):
            sums = tile.zeros(F32)
            for inputs, square, ahead in terms(result):
                cached.add_products(tile, sums, inputs, square, GROUP, ahead)
            for cells, places in zip(sums, tile.places(Rows(out + result * tile_bytes, _ROW_BYTES)), strict=True):
                for cell, place in zip(cells, places, strict=True):
                    f.store(cell.value, place)
    return f


def _weigh(
    f: Function, a: Attend, cached: FloatWeights, scores: Value, pages: Value, distance: Value, summary: Value
) -> None:
    """Turn one query's scores into weights, in place. The query is `distance` positions after the first score's."""
    halves, cap, tile_bytes = range(0, PAGE, LANES), word_float(a.cap), _tile_bytes(cached)
    with f.when(cap > 0):
        for page in f.range(0, pages):
            for at in halves:
                place = scores + page * tile_bytes + at * 4
                f.store(soft_cap(f.load(FLOATS, place), cap), place)
    with f.when((distance < pages * PAGE - 1) | (distance >= a.window)):
        for page in f.range(0, pages):
            for at in halves:
                place = scores + page * tile_bytes + at * 4
                distances = (distance - page * PAGE).to(I32) - f.vector(I32, range(at, at + LANES))
                f.store(f.select(distances.below_unsigned(a.window.to(I32)), f.load(FLOATS, place), -math.inf), place)
    tops = f.variable(f.constant(FLOATS, _FLOOR))
    for page in f.range(0, pages):
        tops.value = f.max(f.max(*(f.load(FLOATS, scores + page * tile_bytes + at * 4) for at in halves)), tops.value)
    largest, sums = fold(tops.value, f.max), f.variable(f.constant(FLOATS, 0))
    for page in f.range(0, pages):
        place = scores + page * tile_bytes
        weights = [exp2(f.load(FLOATS, place + at * 4) - largest) for at in halves]
        sums.value += weights[0] + weights[1]
        cached.inputs.write(f, weights, place)
    f.store(largest, summary)
    f.store(total(sums.value), summary + 4)


def _partial(a: Attend, slot: Value, head: Value) -> Word:
    return a.partials + (slot * a.heads + head) * partial_bytes(a.head_size)


def _clear(f: Function, partial: Value, squares: Value) -> None:
    """Merging anything into this gives exactly that."""
    for at in f.range(0, squares * _ROW_BYTES, LANES * 4):
        f.store(f.constant(FLOATS, 0), partial + at)
    f.store(f.vector(F32, [_FLOOR, 0]), partial + squares * _ROW_BYTES)


def _merge(f: Function, partial: Value, values: Rows, summary: Value, squares: Value) -> None:
    own = partial + squares * _ROW_BYTES
    old, new = f.load(F32 * 2, own), f.load(F32 * 2, summary)
    largest = f.max(old.lane(0), new.lane(0))
    factors = exp2(old.shuffle([0, 2], new) - largest)
    old_factor, new_factor = factors.lane(0), factors.lane(1)
    f.store(largest, own)
    f.store(f.fma(new.lane(1), new_factor, old.lane(1) * old_factor), own + 4)
    for square in f.range(0, squares):
        for at in range(0, _ROW_BYTES, LANES * 4):
            place, added = (
                partial + square * _ROW_BYTES + at,
                f.load(FLOATS, values.address + square * values.stride + at),
            )
            f.store(f.fma(added, new_factor, f.load(FLOATS, place) * old_factor), place)
