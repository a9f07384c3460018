"""Greedy and sampled generation, with or without a draft: one prompt, and any number of outputs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

from tokenseam.engine.requests import Request, Track
from tokenseam.engine.sampling import Sampling, adjust, sample
from tokenseam.engine.scheduler import Scheduler
from tokenseam.runtimes.interface import Logits, Logprob
from tokenseam.runtimes.logprobs import logprobs_of
from tokenseam.watcher import Verdict, Watcher

if TYPE_CHECKING:
    from tokenseam.engine.speculation import Guesses

W = TypeVar("W", bound=Watcher)


@dataclass(eq=False)
class Completion(Generic[W]):
    """One output. Its ids, and why it ended, are with the watcher."""

    index: int
    watcher: W
    logprobs: list[Logprob] = field(default_factory=list)
    rewinds: int = 0
    beam_score: float | None = None
    guesses: Guesses | None = None


class Prompted(Request, Generic[W]):
    """What sampling and beam search share: the prompt runs once, and then the outputs branch from it."""

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        max_tokens: int,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
    ) -> None:
        self.prompt = prompt
        self.sampling = sampling
        self.max_tokens = max_tokens
        self.top = logprobs
        self.completions: list[Completion[W]] = []
        self.prompt_track = Track(self, prompt, wants_logits=max_tokens > 0)
        # The same prompt again, or a ban on the first id, needs the logits of the last position once more.
        self.prompt_track.keep = {len(prompt) - 1}
        if prompt_logprobs is not None:
            self.prompt_track.targets = list(enumerate(prompt[1:]))
            self.prompt_track.top = prompt_logprobs
            self.prompt_track.targets_own_ids = True

    def start(self, scheduler: Scheduler) -> None:
        scheduler.stats.prompt_tokens += len(self.prompt)
        if self.max_tokens or self.prompt_track.targets:
            scheduler.queue([self.prompt_track])
        else:
            self.done = True

    def advance(self, track: Track, logits: Logits, scheduler: Scheduler) -> None:
        if track is self.prompt_track:
            scheduler.stats.cached_tokens += track.reused or 0
            scheduler.remember(track)
            scheduler.park(track)
        if self.max_tokens:
            self.decode(track, logits, scheduler)
        else:
            scheduler.retire(track, remember=False)
            self.done = True

    @abstractmethod
    def decode(self, track: Track, logits: Logits, scheduler: Scheduler) -> None: ...


class Generation(Prompted[W]):
    can_rewind = False
    """Whether the watchers have bans. Recent states are kept only then."""

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        completions: Sequence[Completion[W]],
        max_tokens: int,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
    ) -> None:
        super().__init__(prompt, sampling, max_tokens, logprobs, prompt_logprobs)
        self.completions = list(completions)
        self._unfinished = len(completions)
        # A draft starts from an output that is under way: its prompt ends with these many of the watcher's ids.
        self._begun = len(completions[0].watcher.token_ids)

    def decode(self, track: Track, logits: Logits, scheduler: Scheduler) -> None:
        if track is self.prompt_track:
            for completion in self.completions:
                child = Track(self, list(self.prompt), completion)
                child.rewinds_to = len(self.prompt) - 1 if self.can_rewind else None
                if self._extend(child, logits, scheduler):
                    scheduler.branch(track, child)
            scheduler.retire(track, remember=False)
        elif not self._extend(track, logits, scheduler):
            scheduler.retire(track)
        self.done = not self._unfinished

    def _extend(self, track: Track, logits: Logits, scheduler: Scheduler) -> bool:
        """Sample along the draft for as long as it guessed right. Answer whether the output goes on."""
        completion: Completion[W] = track.state
        watcher, ids = completion.watcher, track.ids
        start = len(self.prompt) - self._begun
        draft, track.draft = track.draft, []
        row = accepted = 0
        while True:
            position = len(ids) - start
            adjusted = adjust(logits[row], self.sampling, ids, start, watcher.mask())
            token = sample(adjusted, self.sampling, (completion.index, position, completion.rewinds))
            if token is None:
                watcher.finish()
                verdict = Verdict.STOP
                break
            if self.top is not None:
                completion.logprobs += logprobs_of(
                    logits[row], [token], self.top, scheduler.log_normalizer(logits[row])
                )
            ids.append(token)
            scheduler.stats.generated_tokens += 1
            verdict = watcher.push(token)
            if verdict is Verdict.REWIND:
                completion.rewinds += 1
                if len(watcher.token_ids) < position:
                    break
                # Only this choice is withdrawn, and its logits are at hand.
                del ids[-1], completion.logprobs[position:]
                continue
            guessed = row < len(draft) and token == draft[row]
            accepted += guessed
            if verdict is Verdict.STOP or not guessed or position + 1 - self._begun == self.max_tokens:
                break
            row += 1

        kept = len(watcher.token_ids)
        del ids[max(start + kept, 1) :], completion.logprobs[kept:]
        if draft and completion.guesses:
            completion.guesses.record(len(draft), accepted)
            scheduler.stats.drafted_tokens += len(draft)
            scheduler.stats.accepted_tokens += accepted
        # The last id always runs next, even where a rewind left it in the cache: its logits are gone.
        scheduler.rewind(track, len(ids) - 1)
        goes_on = verdict is not Verdict.STOP and self._begun <= kept < self._begun + self.max_tokens
        self._unfinished -= not goes_on
        return goes_on
