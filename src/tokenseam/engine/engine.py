"""The one loop: schedule a step, run it, and hand each track's logits to its request."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from tokenseam.engine.requests import Request, Stats, Track
from tokenseam.engine.scheduler import Scheduler
from tokenseam.errors import TokenseamError
from tokenseam.runtimes.interface import Runtime

TOKEN_BUDGET = 512
MAX_TRACKS = 256


class Load(NamedTuple):
    running: int
    waiting: int
    used_tokens: int
    """Of the cache, the prefix cache included."""
    capacity: int


class Speculator(Protocol):
    def propose(self, tracks: Iterable[Track]) -> None:
        """Set the draft of those running tracks where one is likely to pay."""

    def forget_prefixes(self) -> None: ...


class Engine:
    """Not thread-safe: one thread adds, cancels and steps."""

    def __init__(
        self,
        runtime: Runtime,
        speculator: Speculator | None = None,
        token_budget: int = TOKEN_BUDGET,
        max_tracks: int = MAX_TRACKS,
    ) -> None:
        self.runtime = runtime
        self.speculator = speculator
        self.stats = Stats()
        self._scheduler = Scheduler(runtime, self.stats, token_budget, min(max_tracks, runtime.max_sequences))

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def add(self, request: Request) -> None:
        request.start(self._scheduler)

    def cancel(self, request: Request) -> None:
        if not request.done:
            self._scheduler.drop(request)

    def step(self) -> list[Request]:
        """Run one forward pass, and return the requests that have news."""
        try:
            return self._step()
        except BaseException as error:
            # An interrupt can strike between any two lines, so no bookkeeping is trusted after one.
            self.reset(error if isinstance(error, Exception) else None)
            raise

    def reset(self, cause: Exception | None = None) -> None:
        """Drop all work and the prefix cache."""
        old = self._scheduler
        for track in [*old.running, *old.parked, *old.waiting]:
            track.request.done = True
            track.request.error = cause or TokenseamError("the engine was interrupted or reset: send the request again")
        self.runtime.release_all()
        self._scheduler = Scheduler(self.runtime, self.stats, old.token_budget, old.max_tracks)

    def forget_prefixes(self) -> None:
        """Empty the prefix cache. Open requests go on."""
        while self._scheduler.tree.evict():
            pass
        if self.speculator:
            self.speculator.forget_prefixes()

    def load(self) -> Load:
        scheduler, capacity = self._scheduler, self.runtime.capacity
        return Load(len(scheduler.running), len(scheduler.waiting), capacity - self.runtime.free_tokens, capacity)

    def check_integrity(self) -> None:
        scheduler = self._scheduler
        tracks = [*scheduler.running, *scheduler.parked]
        if any(track.request.done for track in tracks):
            raise AssertionError("a finished request still holds a cache")
        self.runtime.check_integrity([*scheduler.tree.caches, *(track.cache for track in tracks)])

    def _step(self) -> list[Request]:
        scheduler = self._scheduler
        if self.speculator:
            self.speculator.propose(scheduler.running)
        batch = scheduler.schedule()
        if not batch:
            if self.busy:
                raise TokenseamError("a sequence is longer than the whole cache: raise the cache size")
            return []
        results = self.runtime.forward([chunk for _, chunk in batch])
        self.stats.steps += 1
        for (track, chunk), result in zip(batch, results, strict=True):
            self.stats.computed_tokens += len(chunk.ids)
            track.computed += len(chunk.ids)
            track.answers += result.logprobs
        advanced: dict[Request, None] = {}
        for (track, _), result in zip(batch, results, strict=True):
            if track.pending <= 0 and not track.request.done:
                advanced[track.request] = None
                try:
                    track.request.advance(track, result.logits, scheduler)
                except Exception as error:
                    track.request.error = error
                    self.cancel(track.request)
        return list(advanced)
