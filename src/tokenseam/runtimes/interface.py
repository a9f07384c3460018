"""What the engine asks of a runtime: one forward pass over any mix of sequences, and caches that fork."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Cache = Any
"""The keys and values of one sequence. Only the runtime that made it looks inside."""

Logits = NDArray[np.float32]

SizeCache = Callable[[int, int], int]
"""Tells a runtime's loader how many tokens its cache holds, for (window, bytes a token)."""


class Logprob(NamedTuple):
    value: float
    is_greedy: bool
    top: tuple[tuple[int, float], ...]
    """The likeliest ids with their log-probabilities, best first."""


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


class ChunkResult(NamedTuple):
    logits: Logits
    """Valid until the next forward pass."""
    logprobs: list[Logprob]


class Runtime(Protocol):
    vocab_size: int
    parameters: int
    """The weights read per token, which is what a step costs."""

    @property
    def capacity(self) -> int:
        """The tokens that all caches can hold together."""

    @property
    def free_tokens(self) -> int: ...

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]: ...

    def new_cache(self) -> Cache: ...

    def reserve(self, cache: Cache, length: int) -> bool:
        """Make room for the cache to grow to `length`, or change nothing and answer False."""

    def fork(self, cache: Cache, length: int) -> Cache:
        """A cache that shares the first `length` tokens. It takes no room until it grows."""

    def truncate(self, cache: Cache, length: int) -> None: ...

    def release(self, cache: Cache) -> None: ...

    def release_all(self) -> None: ...

    def check_integrity(self, caches: Sequence[Cache]) -> None:
        """Raise AssertionError unless these caches account for all the room in use."""


@runtime_checkable
class Narrow(Protocol):
    """A runtime in which only so many caches can grow side by side. More would keep recomputing one another's past."""

    max_sequences: int


@runtime_checkable
class Normalizing(Protocol):
    """A runtime that sums over the vocabulary in its own way. A generated token then gets the bits of a scored one."""

    def log_normalizer(self, logits: Logits) -> np.float32: ...
