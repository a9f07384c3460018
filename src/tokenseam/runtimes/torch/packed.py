"""Runs all sequences of a step as one row of tokens, for models in which tokens meet only in attention."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor

from tokenseam.errors import UnsupportedError
from tokenseam.runtimes.interface import Chunk, ChunkResult
from tokenseam.runtimes.paged import PagedRuntime
from tokenseam.runtimes.torch.attention import Step, current_step
from tokenseam.runtimes.torch.layout import BLOCK_SIZE, Layout
from tokenseam.runtimes.torch.logprobs import answer, wanted_rows
from tokenseam.runtimes.torch.model import Model


class PackedRuntime(PagedRuntime):
    """The model must be set to our attention."""

    def __init__(self, model: Model, capacity: int) -> None:
        super().__init__(-(-capacity // BLOCK_SIZE), BLOCK_SIZE)
        self.parameters = model.parameters
        self._model = model
        self._storage: list[tuple[Tensor, Tensor]] = []
        # One token shows the cache's shapes, and takes its memory now rather than in the middle of a request.
        cache = self.new_cache()
        self.reserve(cache, 1)
        self.vocab_size: int = self.forward([Chunk(cache, [0], logit_rows=1)])[0].logits.shape[1]
        self.release(cache)
        if len(self._storage) < getattr(model.module.config.get_text_config(), "num_hidden_layers", 1):
            raise UnsupportedError("not all its layers use transformers' attention interface")
        self.bytes_per_token = sum(states[0].nbytes for states in chain.from_iterable(self._storage))

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        layout = Layout(chunks, self._model.device)
        ids = list(chain.from_iterable(chunk.ids for chunk in chunks))
        cache_name = "cache" if "cache" in self._model.arguments else "past_key_values"
        inputs = {"position_ids": layout.positions[None], cache_name: _NoCache()}
        outer = current_step.set(Step(layout, self._storage, self.capacity))
        try:
            logits, _ = self._model.run(ids, wanted_rows(chunks), use_cache=True, **inputs)
        finally:
            current_step.reset(outer)
        for chunk in chunks:
            chunk.cache.length += len(chunk.ids)
        return answer(chunks, logits)

    @torch.inference_mode()
    def copy_block(self, source: int, target: int, tokens: int) -> None:
        source, target = source * BLOCK_SIZE, target * BLOCK_SIZE
        for states in chain.from_iterable(self._storage):
            states[target : target + tokens] = states[source : source + tokens]


class _NotKeptError(UnsupportedError, AttributeError):
    pass


class _NoCache:
    """Stands in for transformers' cache, and lets keys and values through to our attention.

    Whatever else a model carries from token to token, it must ask its cache for. Here that fails, which shows it.
    """

    is_compileable = False
    is_sliding = ()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_query_offset(self, *_: Any) -> int:
        return 0

    def get_mask_sizes(self, queries: int, *_: Any) -> tuple[int, int]:
        return queries, 0

    def get_seq_length(self, *_: Any, **__: Any) -> None:
        """No number: a packed row has no one length, and a model that computes with it must fail."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotKeptError("its layers keep more than keys and values")
