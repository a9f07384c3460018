"""The decoding loop: schedule a step, run it, and hand each sequence's logits to its request."""

from collections.abc import Iterable
from time import perf_counter
from typing import Protocol, cast

from tokenseam.engine.interface import Engine, Load, Stats
from tokenseam.engine.requests import Request, SequenceState
from tokenseam.engine.sampling import Sampling
from tokenseam.engine.scheduler import ScheduledRequest, Scheduler
from tokenseam.errors import TokenseamError
from tokenseam.params import SamplingParams
from tokenseam.runtimes.interface import MAX_STEP_TOKENS, Runtime

MAX_SEQUENCES = 256


class Speculator(Protocol):
    is_default: bool = False
    """Whether it runs without being asked for. Beam search then simply goes without it."""

    def propose(self, seqs: Iterable[SequenceState]) -> None:
        """Set the draft of each running sequence for which one is likely to save time."""

    def reset_prefix_cache(self) -> None:
        return None


class LocalEngine(Engine):
    def __init__(
        self,
        runtime: Runtime,
        speculator: Speculator | None = None,
        token_budget: int = MAX_STEP_TOKENS,
        max_sequences: int = MAX_SEQUENCES,
    ) -> None:
        self.runtime = runtime
        self.speculator = speculator
        self.stats = Stats()
        self.vocab_size, self.needs_snapshots = runtime.vocab_size, runtime.needs_snapshots
        self._scheduler = Scheduler(runtime, self.stats, token_budget, min(max_sequences, runtime.max_sequences))

    def check_options(self, params: SamplingParams, sampling: Sampling) -> None:
        if params.num_beams > 1 and self.speculator and not self.speculator.is_default:
            raise TokenseamError("num_beams cannot work with draft_model or prompt_lookup: drop one of them")

    def add(self, request: Request) -> None:
        self.stats.prompt_tokens += request.prompt_tokens
        seqs = cast(ScheduledRequest, request).first_sequences()
        self._scheduler.add(request, seqs)
        request.done |= not seqs

    def cancel(self, request: Request) -> None:
        if not request.done:
            self._scheduler.drop(request)

    def reset(self, cause: Exception | None = None) -> None:
        old = self._scheduler
        for seq in [*old.running, *old.parked, *(seq for queue in old.queues.values() for seq in queue.waiting)]:
            seq.request.abort(cause)
        self.runtime.release_all()
        self._scheduler = Scheduler(self.runtime, self.stats, old.token_budget, old.max_sequences)

    def reset_prefix_cache(self) -> None:
        while self._scheduler.tree.evict():
            pass
        if self.speculator:
            self.speculator.reset_prefix_cache()

    def load(self) -> Load:
        scheduler, capacity = self._scheduler, self.runtime.capacity
        waiting = sum(len(queue.waiting) for queue in scheduler.queues.values())
        return Load(len(scheduler.running), waiting, capacity - self.runtime.free_tokens, capacity)

    def check_integrity(self) -> None:
        scheduler = self._scheduler
        seqs = [*scheduler.running, *scheduler.parked]
        if any(seq.request.done for seq in seqs):
            raise AssertionError("a finished request still holds a cache")
        if scheduler.running.keys() != {seq for queue in scheduler.queues.values() for seq in queue.running}:
            raise AssertionError("a running sequence is not in its caller's queue")
        self.runtime.check_integrity([*scheduler.tree.caches, *(seq.cache for seq in seqs)])

    def _step(self) -> list[Request]:
        scheduler = self._scheduler
        if self.speculator:
            self.speculator.propose(scheduler.running)
        batch = scheduler.schedule()
        if not batch:
            if self.busy:
                raise TokenseamError("a sequence is longer than the whole cache: raise the cache size")
            return []
        started, computed = perf_counter(), self.stats.computed_tokens
        results = self.runtime.forward([chunk for _, chunk in batch])
        self.stats.steps += 1
        for (seq, chunk), result in zip(batch, results, strict=True):
            self.stats.computed_tokens += len(chunk.ids)
            seq.computed += len(chunk.ids)
            seq.target_logprobs += result.logprobs
        advanced: dict[Request, None] = {}
        for (seq, _), result in zip(batch, results, strict=True):
            if seq.pending <= 0 and not seq.request.done:
                advanced[seq.request] = None
                try:
                    cast(ScheduledRequest, seq.request).advance(seq, result.logits, scheduler)
                except Exception as error:
                    seq.request.error = error
                    self.cancel(seq.request)
        scheduler.sizer.record(self.stats.computed_tokens - computed, perf_counter() - started)
        return list(advanced)
