"""Runs one sequence at a time over the model's own state, for recurrent, hybrid and other models that cannot be packed.

A state slot holds all that the model carries, keys and values included. A cache's blocks hold only its ids, for the
models that must run a sequence from its start.
"""

import copy
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenseam.errors import UnsupportedError
from tokenseam.runtimes.hybrid import HybridRuntime, StatePlan
from tokenseam.runtimes.interface import Chunk, ChunkResult
from tokenseam.runtimes.snapshots import HybridCache
from tokenseam.runtimes.torch.logprobs import answer, wanted_rows
from tokenseam.runtimes.torch.model import Model

# Large, because a recurrent state has its full size from the first token, and is charged to the blocks that it spans.
BLOCK_SIZE = 512
MIN_STATES = 4
MAX_STATES = 512
_STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# A step of one token costs roughly as much as this many tokens of a long pass.
_STEP_COST = 8


class Pace(Enum):
    """How a model goes on from a state, fastest first."""

    PIECES = auto()
    TOKENS = auto()
    WHOLE = auto()
    """It cannot, so every step runs the whole sequence."""


class _State(NamedTuple):
    ids: list[int]
    inputs: dict[str, Any]
    """What the model needs to go on from these ids."""


class SingleRuntime(HybridRuntime):
    _running_blocks: int

    def __init__(self, model: Model, capacity: int, pace: Pace) -> None:
        blocks = -(-capacity // BLOCK_SIZE)
        slots = 0 if pace is Pace.WHOLE else min(max(blocks, MIN_STATES), MAX_STATES)
        super().__init__(blocks, BLOCK_SIZE, slots, splits_chunks=True)
        self.parameters = model.parameters
        self._model = model
        self._pace = pace
        self._ids = np.zeros((self.block_count, BLOCK_SIZE), np.int32)
        with torch.inference_mode():
            logits, one = self._run_from(_State([], {}), [0], [0])
            _, two = self._run_from(_State([], {}), [0, 0], [])
            if pace is Pace.PIECES:
                self._check_pieces_read(two)
        self.vocab_size: int = logits.shape[1]
        first, second = (sum(tensor.nbytes for _, tensor in _tensors(state.inputs)) for state in (one, two))
        # The floor stands for the ids and the bookkeeping.
        self.bytes_per_token = max(second - first + first // BLOCK_SIZE, 64)

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        plans = self.plan_states(chunks)
        self._drop_unused_states()
        results = [self._run(chunk, plan) for chunk, plan in zip(chunks, plans, strict=True)]
        self.advance(chunks, plans)
        return results

    def reserve_chunk(self, chunk: Chunk) -> bool:
        """States share no keys and values, so the running ones must fit the cache's blocks side by side."""
        cache: HybridCache = chunk.cache
        blocks = self.blocks_for(cache.length + len(chunk.ids))
        others = self._running_blocks - self._spans.get(cache, 0)
        if self.state_slots and (others + blocks > self.block_count or not super().reserve_chunk(chunk)):
            return False
        self._spans[cache], self._running_blocks = blocks, others + blocks
        return True

    def copy_block(self, source: int, target: int, tokens: int) -> None:
        self._ids[target, :tokens] = self._ids[source, :tokens]

    def release(self, cache: HybridCache) -> None:
        super().release(cache)
        self._running_blocks -= self._spans.pop(cache, 0)

    def release_all(self) -> None:
        super().release_all()
        self._states: dict[int, _State] = {}
        self._spans: dict[HybridCache, int] = {}
        """The blocks' worth of memory that the state of each running cache takes."""
        self._running_blocks = 0

    def _drop_unused_states(self) -> None:
        while sum(map(self.blocks_for, self.slot_lengths().values())) > self.block_count and self.snapshots.evict():
            pass
        self._states = {slot: self._states[slot] for slot in self.slot_lengths()}

    def _run(self, chunk: Chunk, plan: StatePlan) -> ChunkResult:
        cache: HybridCache = chunk.cache
        blocks, offsets = np.divmod(np.arange(cache.length, cache.length + len(chunk.ids)), BLOCK_SIZE)
        self._ids[np.array(cache.blocks)[blocks], offsets] = chunk.ids
        ids: list[int] = self._ids[cache.blocks].ravel()[: cache.length + len(chunk.ids)].tolist()
        rows = [cache.length + row for row in wanted_rows([chunk])]
        if not plan.writes:
            return answer([chunk], self._model.run(ids, rows, use_cache=False)[0])[0]
        state = _State([], {}) if plan.start is None else self._states[plan.start]
        ascending, pieces = sorted(set(rows)), []
        for number, (last, slot) in enumerate(plan.writes):
            # Running changes a state in place.
            if number or plan.start != plan.writes[-1][1]:
                state = _State(state.ids, copy.deepcopy(state.inputs))
            end = cache.length + last + 1
            logits, state = self._run_from(state, ids[:end], [row for row in ascending if len(state.ids) <= row < end])
            self._states[slot] = state
            pieces.append(logits)
        places = {row: place for place, row in enumerate(ascending)}
        return answer([chunk], torch.cat(pieces)[[places[row] for row in rows]])[0]

    def _run_from(self, state: _State, ids: list[int], rows: list[int]) -> tuple[Tensor, _State]:
        """Run the `ids` beyond the state's. The logits are those at the positions `rows`, which ascend."""
        if self._pace is Pace.WHOLE:
            return self._model.run(ids, rows, use_cache=False)[0], state
        start, inputs = len(state.ids), state.inputs
        if self._pace is Pace.PIECES:
            ends = [*range(start + BLOCK_SIZE, len(ids), BLOCK_SIZE), len(ids)]
        elif start and (len(ids) - start - 1) * _STEP_COST < len(ids):
            ends = list(range(start + 1, len(ids) + 1))
        else:
            start, inputs, ends = 0, {}, [len(ids)]
        pieces = []
        for end in ends:
            inside = [row - start for row in rows if start <= row < end]
            if "position_ids" in self._model.arguments:
                inputs = inputs | {"position_ids": torch.arange(start, end, device=self._model.device)[None]}
            logits, output = self._model.run(ids[start:end], inside, use_cache=True, **inputs)
            inputs = {name: value for name, value in output.items() if name in _STATE_NAMES}
            if not inputs:
                raise UnsupportedError("it returns no state")
            pieces.append(logits)
            start = end
        return torch.cat(pieces), _State(ids, inputs)

    def _check_pieces_read(self, state: _State) -> None:
        """Mamba starts a piece of several tokens from an empty state. Rounding could hide that, and NaN cannot."""
        for kind in {(name, tensor.shape) for name, tensor in _tensors(state.inputs)}:
            if self._reads(state, kind, [0]) and not self._reads(state, kind, [0, 0]):
                raise UnsupportedError("it reads its state only for single tokens")

    def _reads(self, state: _State, kind: tuple[str, torch.Size], ids: list[int]) -> bool:
        spoiled = copy.deepcopy(state)
        for name, tensor in _tensors(spoiled.inputs):
            if (name, tensor.shape) == kind:
                tensor.fill_(torch.nan)
        return bool(self._run_from(spoiled, state.ids + ids, [len(state.ids)])[0].isnan().any())


def _tensors(state: Any) -> Iterator[tuple[str, Tensor]]:
    """The floating-point tensors in a state, whatever holds them, each with the name of the nearest attribute."""
    pending, seen = [("", state)], set()
    while pending:
        name, value = pending.pop()
        if id(value) in seen or callable(value):
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            if value.is_floating_point():
                yield name, value
        elif isinstance(value, list | tuple | dict):
            pending += [(name, each) for each in (value.values() if isinstance(value, dict) else value)]
        else:
            pending += getattr(value, "__dict__", {}).items()
