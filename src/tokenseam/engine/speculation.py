"""Guesses at an output's next ids, from a draft model or from its own earlier ids.

A guess only decides which logits the next step computes. Every id is still sampled from the target's logits with
the noise of its position, so the output is the same with any guesses or none.
"""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tokenseam.engine.engine import Engine
from tokenseam.engine.generation import Completion, Generation
from tokenseam.engine.requests import Track
from tokenseam.runtimes.interface import Runtime
from tokenseam.watcher import Watcher

MAX_DRAFT = 12
# What one more token in a step costs, as a share of a step over one. Small steps wait on memory, not on arithmetic,
# but float32 kernels keep up with it for only a few rows. The costs are fixed and not timed, since a step's size can
# change its rounding, and a seeded run must repeat.
ROW_COST = 0.04
FLOAT32_CHEAP_ROWS = 4
FLOAT32_ROW_COST = 0.12
_NGRAM_SIZES = (2, 3, 6)


@dataclass
class Guesses:
    """How guessing has gone for one output, the recent steps weighing most."""

    right: float = 0.0
    wrong: float = 0.0
    packed: str = ""
    """For prompt lookup: the ids as a character each, which is small, and which `str.rfind` searches quickly."""
    rewinds: int = 0
    """How many the output had when they were packed."""

    def record(self, drafted: int, accepted: int) -> None:
        self.right += accepted
        self.wrong += accepted < drafted

    def acceptance(self, prior: float) -> float:
        """The chance that the next guess is right. Asking fades the record, so that guessing is tried again in time."""
        self.right *= 0.9
        self.wrong *= 0.9
        return (self.right + 2 * prior) / (self.right + self.wrong + 2)


def step_cost(tokens: int, dtype: str) -> float:
    # Quantized weights leave less waiting on memory, so they are costed as float32 is.
    is_cheap = dtype in ("bfloat16", "float16") or tokens <= FLOAT32_CHEAP_ROWS
    return 1 + (tokens - 1) * (ROW_COST if is_cheap else FLOAT32_ROW_COST)


def draft_length(acceptance: float, load: int, draft_cost: float, limit: int, dtype: str) -> int:
    """The length that yields the most tokens per unit of time, when `load` tokens are in the step anyway."""

    def speed(length: int) -> float:
        expected = (1 - acceptance ** (length + 1)) / (1 - acceptance)
        return expected / (step_cost(load * (1 + length), dtype) + step_cost(load, dtype) * draft_cost * length)

    return max(range(min(limit, MAX_DRAFT) + 1), key=speed)


class PromptLookup:
    """Guesses that the ids which followed the last few ids before will follow them again."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def propose(self, tracks: Iterable[Track]) -> None:
        for track, guesses, load, room in _decoding(tracks):
            _pack(track, guesses)
            if match := _latest_match(guesses.packed):
                size, end = match
                # The longer the match, the likelier that it goes on.
                length = draft_length(guesses.acceptance(prior=1 - 1.4 / size), load, 0, room, self._dtype)
                track.draft = track.ids[end : end + length]

    def forget_prefixes(self) -> None:
        """It keeps nothing between outputs."""


def _pack(track: Track, guesses: Guesses) -> None:
    completion: Completion[Watcher] = track.state
    if guesses.rewinds != completion.rewinds:
        # The output may have grown back since, so only the prompt is known to be as it was.
        prompt_length = len(track.ids) - len(completion.watcher.token_ids)
        guesses.packed, guesses.rewinds = guesses.packed[:prompt_length], completion.rewinds
    # Ids beyond the last character share one with another id, which costs a wrong guess at worst.
    guesses.packed += "".join([chr(token % sys.maxunicode) for token in track.ids[len(guesses.packed) :]])


def _latest_match(packed: str) -> tuple[int, int] | None:
    """The size of the longest n-gram at the end that occurred before, and where it last ended."""
    match, end = None, len(packed) - 1
    for size in _NGRAM_SIZES:
        # A longer match cannot end after a shorter one, so all sizes together take one pass.
        if (start := packed.rfind(packed[-size:], 0, end)) < 0:
            break
        end = start + size
        match = size, end
    return match


class DraftModel:
    """Guesses by generating with a smaller model, under the same rules and with the same noise."""

    def __init__(self, draft: Runtime, window: int, target: Runtime, dtype: str) -> None:
        self._dtype = dtype
        self._engine = Engine(draft)
        self._window = window
        self._cost = draft.parameters / target.parameters
        # A draft runs in one state and keeps two for the next, and without them it would replay its whole past.
        self._max_load = max(2 * draft.max_sequences // 3, 1)
        self._max_guesses = target.max_guesses
        self._shared_ids = min(draft.vocab_size, target.vocab_size)

    def propose(self, tracks: Iterable[Track]) -> None:
        drafts: dict[Track, Generation[Watcher]] = {}
        for track, guesses, load, room in _decoding(tracks):
            if load > self._max_load:
                break
            room = min(room, max(self._window - len(track.ids), 0), self._max_guesses // load)
            length = draft_length(guesses.acceptance(prior=0.7), load, self._cost, room, self._dtype)
            assert isinstance(track.request, Generation)
            sampling = track.request.sampling
            # An id in the target's padding is one that the draft cannot run.
            if length and max(track.ids) < self._shared_ids:
                if sampling.logit_bias:
                    tokens, biases = sampling.logit_bias
                    known = tokens < self._shared_ids
                    sampling = replace(sampling, logit_bias=(tokens[known], biases[known]))
                completion = replace(track.state, watcher=track.state.watcher.copy(), logprobs=[], guesses=None)
                drafts[track] = Generation(list(track.ids), sampling, [completion], length)
                # The next draft's prompt goes on from this one's end, so no earlier state is of use.
                drafts[track].prompt_track.keep.clear()
                self._engine.add(drafts[track])
        while self._engine.busy:
            self._engine.step()
        for track, draft in drafts.items():
            guessed = draft.completions[0].watcher.token_ids[len(track.state.watcher.token_ids) :]
            track.draft = guessed if all(token < self._shared_ids for token in guessed) else []

    def forget_prefixes(self) -> None:
        self._engine.forget_prefixes()


def _decoding(tracks: Iterable[Track]) -> Iterator[tuple[Track, Guesses, int, int]]:
    """The tracks that can take a draft, each with its record, the step's load, and the most ids worth guessing."""
    tracks = list(tracks)
    load = sum(track.pending for track in tracks)
    for track in tracks:
        if isinstance(track.request, Generation) and track.state is not None and track.pending == 1:
            completion: Completion[Watcher] = track.state
            completion.guesses = completion.guesses or Guesses()
            yield track, completion.guesses, load, track.request.max_tokens - len(completion.watcher.token_ids) - 1
