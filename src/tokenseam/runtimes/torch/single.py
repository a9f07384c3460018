"""Runs one sequence at a time over the model's own state, for recurrent, hybrid and other models that cannot be packed.

Such a state cannot be cut short. So a cache's blocks hold only its ids, which fork and truncate like any others, and
states are kept beside them. A sequence goes on from the longest state that it starts with, and replays the rest.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenseam.errors import UnsupportedError
from tokenseam.runtimes.interface import Chunk, ChunkResult
from tokenseam.runtimes.paged import BlockPool, PagedCache
from tokenseam.runtimes.torch.logprobs import answer, wanted_rows
from tokenseam.runtimes.torch.model import Model

# Large, because a recurrent state has its full size from the first token, and is charged to the blocks that it spans.
BLOCK_SIZE = 512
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


class SingleRuntime(BlockPool):
    def __init__(self, model: Model, capacity: int, pace: Pace) -> None:
        self._states: OrderedDict[PagedCache, _State] = OrderedDict()
        super().__init__(-(-capacity // BLOCK_SIZE), BLOCK_SIZE)
        self.parameters = model.parameters
        self._model = model
        self._pace = pace
        self._ids = np.zeros((self.block_count, BLOCK_SIZE), np.int32)
        with torch.inference_mode():
            logits, one = self._advance(_State([], {}), [0], [0])
            _, two = self._advance(_State([], {}), [0, 0], [])
            if pace is Pace.PIECES:
                self._check_pieces_read(two)
        self.vocab_size: int = logits.shape[1]
        first, second = (sum(tensor.nbytes for _, tensor in _tensors(state.inputs)) for state in (one, two))
        # The floor stands for the ids and the bookkeeping.
        self.bytes_per_token = max(second - first + first // BLOCK_SIZE, 64)

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        return [self._run(chunk) for chunk in chunks]

    def copy_block(self, source: int, target: int, tokens: int) -> None:
        self._ids[target, :tokens] = self._ids[source, :tokens]

    def release_all(self) -> None:
        super().release_all()
        self._states.clear()

    def _run(self, chunk: Chunk) -> ChunkResult:
        cache: PagedCache = chunk.cache
        past: list[int] = self._ids[cache.blocks].ravel()[: cache.length].tolist()
        rows = [len(past) + row for row in wanted_rows([chunk])]
        logits, state = self._advance(self._take_state(cache, past), past + chunk.ids, rows)
        blocks, offsets = np.divmod(np.arange(cache.length, cache.length + len(chunk.ids)), BLOCK_SIZE)
        self._ids[np.array(cache.blocks)[blocks], offsets] = chunk.ids
        cache.length += len(chunk.ids)
        if state.inputs:
            self._keep(cache, state)
        return answer([chunk], logits)[0]

    def _take_state(self, cache: PagedCache, past: list[int]) -> _State:
        """The cache's own state, or else a copy of the longest that `past` starts with. Running changes a state."""
        own = self._states.pop(cache, None)
        if own and own.ids == past[: len(own.ids)]:
            return own
        usable = [other for other, state in self._states.items() if state.ids == past[: len(state.ids)]]
        if not usable:
            return _State([], {})
        longest = max(usable, key=lambda other: len(self._states[other].ids))
        self._states.move_to_end(longest)
        return _State(self._states[longest].ids, copy.deepcopy(self._states[longest].inputs))

    def _keep(self, cache: PagedCache, state: _State) -> None:
        """A state outlives its cache, for the forks of it, until newer ones need the room."""
        self._states[cache] = state
        blocks = sum(self.blocks_for(len(kept.ids)) for kept in self._states.values())
        while blocks > self.block_count or len(self._states) > MAX_STATES:
            blocks -= self.blocks_for(len(self._states.popitem(last=False)[1].ids))

    def _advance(self, state: _State, ids: list[int], rows: list[int]) -> tuple[Tensor, _State]:
        """Run the `ids` beyond the state's. The logits are those at the positions `rows`."""
        if self._pace is Pace.WHOLE:
            return self._model.run(ids, rows, use_cache=False)[0], state
        start, inputs = len(state.ids), state.inputs
        if self._pace is Pace.PIECES:
            ends = [*range(start + BLOCK_SIZE, len(ids), BLOCK_SIZE), len(ids)]
        elif start and (len(ids) - start - 1) * _STEP_COST < len(ids):
            ends = list(range(start + 1, len(ids) + 1))
        else:
            start, inputs, ends = 0, {}, [len(ids)]
        ascending = sorted(set(rows))
        pieces = []
        for end in ends:
            inside = [row - start for row in ascending if start <= row < end]
            if "position_ids" in self._model.arguments:
                inputs = inputs | {"position_ids": torch.arange(start, end, device=self._model.device)[None]}
            logits, output = self._model.run(ids[start:end], inside, use_cache=True, **inputs)
            inputs = {name: value for name, value in output.items() if name in _STATE_NAMES}
            if not inputs:
                raise UnsupportedError("it returns no state")
            pieces.append(logits)
            start = end
        places = {row: place for place, row in enumerate(ascending)}
        return torch.cat(pieces)[[places[row] for row in rows]], _State(ids, inputs)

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
        return bool(self._advance(spoiled, state.ids + ids, [len(state.ids)])[0].isnan().any())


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
