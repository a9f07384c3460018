"""What callers ask of an engine, whether it runs the model in this process or on servers."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tokenseam.engine.requests import Request
from tokenseam.engine.sampling import Sampling
from tokenseam.params import SamplingParams


@dataclass
class Stats:
    steps: int = 0
    computed_tokens: int = 0
    """Tokens run through the model, including drafted and recomputed ones."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    replayed_tokens: int = 0
    """Cached tokens that ran again, because the model had no saved state from which to resume after them."""


class Load(NamedTuple):
    running: int
    waiting: int
    used_tokens: int = 0
    """Tokens in the cache, including the prefix cache."""
    capacity: int = 0


class Engine(Protocol):
    """Not thread-safe: one thread adds, cancels and steps. Only `check_options` may be called from another."""

    stats: Stats
    vocab_size: int
    needs_snapshots: bool = False
    """Whether it needs to be told at which positions of a prompt to save the model's state."""

    @property
    def busy(self) -> bool:
        load = self.load()
        return bool(load.running or load.waiting)

    def step(self) -> list[Request]:
        """Do one round of work, and return the requests that advanced or ended."""
        try:
            return self._step()
        except BaseException as error:
            # An interrupt can arrive between any two lines, so no bookkeeping is trusted after one.
            self.reset(error if isinstance(error, Exception) else None)
            raise

    def check_options(self, params: SamplingParams, sampling: Sampling) -> None:
        """Refuse options that this engine cannot apply exactly."""

    def add(self, request: Request) -> None: ...

    def cancel(self, request: Request) -> None: ...

    def reset(self, cause: Exception | None = None) -> None:
        """Abort every open request, and drop whatever this process has cached."""

    def reset_prefix_cache(self) -> None: ...

    def load(self) -> Load: ...

    def check_integrity(self) -> None:
        """For tests: raise AssertionError if room in the cache has leaked."""

    def _step(self) -> list[Request]: ...
