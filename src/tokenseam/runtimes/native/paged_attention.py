"""The cache's memory, and each step's plan of which thread attends to what."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenseam.errors import TokenseamError
from tokenseam.model.operations import Floats
from tokenseam.runtimes.native.compiler import Kernel
from tokenseam.runtimes.native.kernels import attention
from tokenseam.runtimes.native.kernels.attention import PAGE, SEGMENT, Span, Token
from tokenseam.runtimes.native.kernels.floats import FloatWeights
from tokenseam.runtimes.native.kernels.ir import float_word
from tokenseam.runtimes.native.kernels.vectors import LOG2_E
from tokenseam.runtimes.native.memory import zeros
from tokenseam.runtimes.native.program import Count
from tokenseam.runtimes.native.tensors import Batch, Tensor, TensorProgram, require

# The queries that read a segment of keys while it is in a thread's L2 cache.
_QUERIES_AT_ONCE = 192
# Room for the partial results of contexts that are split over threads.
_SPARE_SLOTS = 1024
# Work is cut until each thread has about this many shares of it.
_SHARES = 8


class Heads(NamedTuple):
    layers: tuple[int, ...]
    """Those whose keys and values are kept here."""
    queries: int
    keys: int
    size: int

    def token_bytes(self, cached: FloatWeights) -> int:
        """A head is padded to whole squares."""
        return int(2 * len(self.layers) * self.keys * attention.squares_of(self.size) * cached.group_bytes // PAGE)


class Extension(NamedTuple):
    """New tokens of one sequence."""

    pages: list[int]
    start: int
    added: int


class PagedAttention:
    """The cache and the attention of the layers whose heads are alike, and whose pages come from the same pool."""

    def __init__(
        self, heads: Heads, cached: FloatWeights, page_count: int, batch: Batch, threads: int, longest: int = 0
    ) -> None:
        """`longest` is the most tokens in a sequence, where that is more than the pages hold."""
        require(heads.queries % heads.keys == 0, "query heads do not share keys evenly")
        self._heads, self._cached, self._batch, self._threads = heads, cached, batch, threads
        self._reach = 0
        slots = batch.rows.limit + _SPARE_SLOTS
        try:
            # A page holds all layers, so that the memory in use is one stretch.
            self.cache = zeros((page_count, heads.token_bytes(cached) * PAGE), np.uint8, huge_pages=True)
            self._page_table = zeros(max(page_count, -(-longest // PAGE)) * batch.rows.limit, np.int64)
        except MemoryError as error:
            raise TokenseamError(
                f"a cache of {page_count * PAGE:,} tokens does not fit in memory: lower the cache size or max_model_len"
            ) from error
        self._span_count = Count(slots)
        self._tokens = zeros((batch.rows.limit, len(Token._fields)), np.int64)
        self._spans = zeros((slots, len(Span._fields)), np.int64)
        self._partials = zeros(slots * heads.queries * attention.partial_bytes(heads.size), np.uint8)

    def record(
        self,
        program: TensorProgram,
        layer: int,
        query: Tensor,
        new: tuple[Tensor, Tensor] | None,
        window: int,
        scale: float,
        cap: float,
        sinks: Floats | None = None,
    ) -> Tensor:
        """`new` are the keys and values to add to that layer's. A window or a cap of 0 is none."""
        heads, window, (key, value) = self._heads, min(window or 2**30, 2**30), new or (query, query)
        widths = [(query, heads.queries), *((each, heads.keys) for each in new or ())]
        require(all((x.batch, x.width) == (self._batch, count * heads.size) for x, count in widths), "heads differ")
        require(sinks is None or len(sinks) == heads.queries, "sinks differ")
        self._reach = max(self._reach, window)
        out = program.tensor("attended", self._batch, query.width)
        arguments = attention.Attend(
            *(self._tokens, self._spans, self._page_table),
            *(self.cache[0].reshape(len(heads.layers), -1)[heads.layers.index(layer)], self.cache.strides[0]),
            *(query.data, out.data, query.stride, key.data, value.data, key.stride),
            *(self._partials, heads.queries, heads.keys, heads.size, window),
            *(float_word(scale * LOG2_E), float_word(cap * LOG2_E), 0 if sinks is None else sinks * np.float32(LOG2_E)),
        )
        if new:
            program.add_rowwise(self._batch.rows, Kernel(attention.store, (self._cached,)), arguments)
        program.begin_stage(self._span_count, most=1)
        program.add_to_stage(heads.keys, Kernel(attention.attend, (self._cached,)), arguments)
        program.add_rowwise(self._batch.rows, Kernel(attention.finish), arguments)
        return out

    def plan(self, extensions: Sequence[Extension]) -> None:
        """How the work is cut changes its speed, and never its bits."""
        heads = self._heads
        shares = _SHARES * self._threads / heads.keys
        share = sum(each.added * min(each.start + each.added, self._reach) for each in extensions) / shares
        most_rows = max(_QUERIES_AT_ONCE * heads.keys // heads.queries, 1)
        tokens: list[Token] = []
        spans: list[Span] = []
        table: list[int] = []
        slot, spare = 0, _SPARE_SLOTS
        for pages, start, count in extensions:
            end = start + count
            require(start >= 0 and count > 0 and end <= len(pages) * PAGE, "no room was reserved for a chunk")
            at_once = min(most_rows, max(int(share / min(end, self._reach)), most_rows // 8, 1))
            for first in range(start, end, at_once):
                rows = min(at_once, end - first)
                low = max(first + 1 - self._reach, 0)
                segments = range(low // SEGMENT, -(-(first + rows) // SEGMENT))
                is_long = self._threads > 1 and rows * (first + rows - low) > 2 * share
                is_split = is_long and rows * (len(segments) - 1) <= spare
                cuts = [(each, each + 1) for each in segments] if is_split else [(segments.start, segments.stop)]
                spans += [Span(len(tokens), rows, *cut, slot + at * rows, len(table)) for at, cut in enumerate(cuts)]
                tokens += [
                    Token(pages[(first + row) // PAGE], first + row, slot + row, len(cuts), rows) for row in range(rows)
                ]
                slot += rows * len(cuts)
                spare -= rows * (len(cuts) - 1)
            # Pages that no query can see may have been given back.
            unseen = max(start + 1 - self._reach, 0) // PAGE
            table += [0] * unseen + pages[unseen : -(-end // PAGE)]
        require(min(table) >= 0 and max(table) < len(self.cache), "a page is outside the cache")
        require(len(table) <= len(self._page_table), "a sequence is too long")
        self._batch.resize(len(tokens))
        self._span_count.set(len(spans))
        self._page_table[: len(table)] = table
        self._tokens[: len(tokens)] = tokens
        # The longest go first, so that the last thread to finish is not far behind.
        self._spans[: len(spans)] = sorted(spans, key=lambda span: span.rows * (span.first_segment - span.end_segment))
