"""What the engine asks of a runtime: one forward pass over any mix of sequences, and caches that fork."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

MAX_STEP_TOKENS = 512
WHOLE_ROW = -1
"""As a chunk's `top`, it asks for the likeliest id and a copy of the logits at each target."""

Cache = Any
"""The keys, values and states of one sequence. Only the runtime that made it looks inside."""

Logits = NDArray[np.float32]

SizeCache = Callable[[int, int], int]
"""Tells a runtime's loader how many tokens its cache holds, for (window, bytes a token)."""


class Logprob(NamedTuple):
    value: float
    is_greedy: bool
    top: tuple[tuple[int, float], ...]
    """The likeliest ids with their log-probabilities, best first."""
    logits: Logits | None = None


@dataclass(slots=True)
class Chunk:
    """New ids for a cache that has room reserved for them, and what is wanted back. Row i follows `ids[i]`."""

    cache: Cache
    ids: list[int]
    logit_rows: int = 0
    """How many of the last rows to return whole."""
    targets: Sequence[tuple[int, int]] = ()
    """The (row, id) pairs whose log-probability is wanted, in the order of their rows."""
    top: int = 0
    snapshot_at: Collection[int] = ()
    """Lengths of the sequence at which to keep its state if there is room, so that it can resume there."""
    rewind_snapshots_at: Collection[int] = ()
    """Like `snapshot_at`, but dropped as soon as a chunk no longer names them. Forks do not inherit these states."""
    draft_tokens: int = 0
    """How many of the last ids are speculative, and so may be truncated before the next step."""


class ChunkResult(NamedTuple):
    logits: Logits
    """Valid until the next forward pass."""
    logprobs: list[Logprob]


class Runtime(Protocol):
    """The defaults suit a model whose layers all keep every token."""

    vocab_size: int
    parameters: int
    """The weights read per token, which is what a step costs."""
    needs_snapshots: bool = False
    """True where a layer has a recurrent state, or gives back what has left its sliding window."""
    max_sequences: int = sys.maxsize
    """How many caches can grow side by side."""
    max_draft_tokens: int = sys.maxsize
    """The limit for all the chunks of one step together."""

    @property
    def capacity(self) -> int:
        """The tokens that all caches can hold together."""

    @property
    def free_tokens(self) -> int: ...

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]: ...

    def log_normalizer(self, logits: Logits) -> np.float32:
        """The log-sum-exp as this runtime's scoring computes it, so that generated and scored tokens agree exactly."""

    def new_cache(self) -> Cache: ...

    def tokens_needed(self, lengths: Iterable[tuple[Cache, int]]) -> int:
        """How much of the capacity these caches would take together, once each has grown to its length."""

    def reserve(self, cache: Cache, length: int) -> bool:
        """Make room for the cache to grow to `length`, or change nothing and return False."""

    def reserve_chunk(self, chunk: Chunk) -> bool:
        """Make room for the states and sliding windows of the cache's next chunk, or return False.

        Saved states may be evicted for it, so `resumable` may return less afterwards.
        """
        return True

    def resumable(self, cache: Cache, length: int) -> int:
        """The greatest position up to `length` from which the cache can go on. The caller replays the rest."""
        return length

    def kept_positions(self, cache: Cache) -> list[int]:
        """The positions in its chunks' `snapshot_at` whose states have not been evicted."""
        return []

    def fork(self, cache: Cache, length: int) -> Cache:
        """A cache that shares the first `length` tokens, which must be resumable. It takes no room until it grows."""

    def store(self, cache: Cache, length: int) -> Cache:
        """A fork of any length for the prefix cache. It never runs, so all its states may be evicted."""
        return self.fork(cache, length)

    def truncate(self, cache: Cache, length: int) -> None:
        """The length must be resumable, unless the cache is a stored one."""

    def release(self, cache: Cache) -> None: ...

    def release_all(self) -> None: ...

    def check_integrity(self, caches: Sequence[Cache]) -> None:
        """For tests: raise AssertionError unless these caches account for all the room in use."""
