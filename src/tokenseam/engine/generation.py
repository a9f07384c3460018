"""Greedy and sampled generation, with or without a draft: one prompt, and any number of outputs."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple

from tokenseam.engine.completion import Completion, W
from tokenseam.engine.requests import SequenceState
from tokenseam.engine.sampling import Sampling, adjust, sample
from tokenseam.engine.scheduler import ScheduledRequest, Scheduler
from tokenseam.runtimes.interface import Logits, Logprob
from tokenseam.runtimes.logprobs import logprobs_of
from tokenseam.watcher import Verdict


class OutputOptions(NamedTuple):
    max_tokens: int
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class PromptRequest(ScheduledRequest, Generic[W]):
    """What sampling and beam search share: the prompt runs once, and then the outputs branch from it."""

    def __init__(self, prompt: list[int], sampling: Sampling, limits: OutputOptions) -> None:
        self.prompt, self.prompt_tokens = prompt, len(prompt)
        self.sampling = sampling
        self.max_tokens, self.top, prompt_top = limits
        self.completions: list[Completion[W]] = []
        self.prompt_seq = SequenceState(self, prompt, wants_logits=self.max_tokens > 0)
        # The same prompt again, or a ban on the first id, needs the logits of the last position once more.
        self.prompt_seq.snapshot_at = {len(prompt) - 1}
        if prompt_top is not None:
            self.prompt_seq.targets = list(enumerate(prompt[1:]))
            self.prompt_seq.top = prompt_top
            self.prompt_seq.wants_prompt_logprobs = True

    def first_sequences(self) -> list[SequenceState]:
        return [self.prompt_seq] if self.max_tokens or self.prompt_seq.targets else []

    def advance(self, seq: SequenceState, logits: Logits, scheduler: Scheduler) -> None:
        if seq is self.prompt_seq:
            scheduler.stats.cached_tokens += seq.num_cached_tokens or 0
            scheduler.cache_prefix(seq)
            scheduler.park(seq)
        if self.max_tokens:
            self.decode(seq, logits, scheduler)
        else:
            scheduler.retire(seq, cache_prefix=False)
            self.done = True

    @abstractmethod
    def decode(self, seq: SequenceState, logits: Logits, scheduler: Scheduler) -> None: ...


class Generation(PromptRequest[W]):
    can_rewind = False
    """Whether the watchers ban phrases. The model's recent states are saved only then."""
    stop_ids: Collection[int] = ()
    """The ids at which the watchers stop. A remote engine passes them on, so that the server stops there too."""
    logprob_ids: Sequence[int] = ()
    """The ids whose log-probabilities are reported beside each token's, in place of the likeliest."""

    def __init__(
        self, prompt: list[int], sampling: Sampling, completions: Sequence[Completion[W]], limits: OutputOptions
    ) -> None:
        super().__init__(prompt, sampling, limits)
        self.completions = list(completions)
        self._unfinished = len(completions)
        # A draft model continues an unfinished output, so its prompt ends with this many of the watcher's ids.
        self._ids_in_prompt = len(completions[0].watcher.token_ids)

    def tokens_left(self, completion: Completion[W]) -> int:
        return self._ids_in_prompt + self.max_tokens - len(completion.watcher.token_ids)

    def decode(self, seq: SequenceState, logits: Logits, scheduler: Scheduler) -> None:
        if seq is self.prompt_seq:
            for completion in self.completions:
                child = SequenceState(self, list(self.prompt), completion)
                child.rewinds_to = len(self.prompt) - 1 if self.can_rewind else None
                if self._extend(child, logits, scheduler):
                    scheduler.branch(seq, child)
            scheduler.retire(seq, cache_prefix=False)
        elif not self._extend(seq, logits, scheduler):
            scheduler.retire(seq)
        self.done = not self._unfinished

    def _logprob(self, row: Logits, token: int, top: int, scheduler: Scheduler) -> Logprob:
        own, *others = logprobs_of(row, [token, *self.logprob_ids], top, scheduler.runtime.log_normalizer(row))
        listed = zip(self.logprob_ids, (each.value for each in others), strict=True)
        return own._replace(top=tuple(sorted(listed, key=lambda pair: -pair[1]))) if others else own

    def _extend(self, seq: SequenceState, logits: Logits, scheduler: Scheduler) -> bool:
        """Sample an id, and another for each drafted id that matches. Return whether the output continues."""
        completion: Completion[W] = seq.data
        watcher, ids = completion.watcher, seq.ids
        start = len(self.prompt) - self._ids_in_prompt
        draft, seq.draft = seq.draft, []
        accepted = 0
        while True:
            row, position = logits[accepted], len(ids) - start
            token = sample(adjust(row, self.sampling, ids, start, watcher.mask()), self.sampling, completion.noise_key)
            logprobs = []
            if token is not None:
                ids.append(token)
                scheduler.stats.generated_tokens += 1
                if self.top is not None:
                    logprobs = [self._logprob(row, token, self.top, scheduler)]
            verdict = completion.push(token, logprobs)
            del ids[max(start + len(watcher.token_ids), 1) :]
            if verdict is Verdict.REWIND and len(watcher.token_ids) == position:
                # Only this id was withdrawn, so the same logits serve for another draw.
                continue
            matches = verdict is not Verdict.REWIND and draft[accepted : accepted + 1] == [token]
            accepted += matches
            if verdict is Verdict.STOP or not matches or not self.tokens_left(completion):
                break

        if draft and completion.draft_history:
            completion.draft_history.record(len(draft), accepted)
            scheduler.stats.drafted_tokens += len(draft)
            scheduler.stats.accepted_tokens += accepted
        # The last id always runs next, even where a rewind left it in the cache, because its logits are gone.
        scheduler.rewind(seq, len(ids) - 1)
        continues = verdict is not Verdict.STOP and 0 < self.tokens_left(completion) <= self.max_tokens
        self._unfinished -= not continues
        return continues
