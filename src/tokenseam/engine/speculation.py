"""Speculative decoding: drafts an output's next ids, with a smaller model or by looking up its own earlier ids.

A draft only decides which logits the next step computes. Every id is still sampled from the target's logits with
the random numbers of its position, so the output is the same with any draft or none.
"""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tokenseam.engine.completion import Completion
from tokenseam.engine.generation import Generation, OutputOptions
from tokenseam.engine.local import LocalEngine, Speculator
from tokenseam.engine.requests import SequenceState
from tokenseam.runtimes.interface import Runtime
from tokenseam.watcher import Watcher

MAX_DRAFT = 12
# Costs are shares of a step over one token. A small step waits on memory and not on arithmetic, so its first few
# tokens are cheap, unless the arithmetic is slow.
_CHEAP_TOKENS = 4
_CHEAP_TOKEN_COST = 0.04
_NGRAM_SIZES = (2, 3, 6)


@dataclass
class DraftHistory:
    """How often one output's drafts were accepted, with recent steps weighing most."""

    right: float = 0.0
    wrong: float = 0.0
    packed: str = ""
    """For prompt lookup: the ids as a character each, which is small, and which `str.rfind` searches quickly."""
    rewinds: int = 0
    """How many rewinds the output had when `packed` was last updated."""

    def record(self, drafted: int, accepted: int) -> None:
        self.right += accepted
        self.wrong += accepted < drafted

    def acceptance(self, prior: float) -> float:
        """The chance that a drafted id is accepted. Each call decays the counts, so drafting is retried in time."""
        self.right *= 0.9
        self.wrong *= 0.9
        return (self.right + 2 * prior) / (self.right + self.wrong + 2)


def step_cost(tokens: int, token_cost: float) -> float:
    is_cheap = tokens <= _CHEAP_TOKENS and _CHEAP_TOKENS * token_cost <= 1
    return 1 + (tokens - 1) * (_CHEAP_TOKEN_COST if is_cheap else token_cost)


def draft_length(acceptance: float, load: int, draft_cost: float, limit: int, token_cost: float) -> int:
    """The length that yields the most tokens per unit of time, when `load` tokens are in the step anyway."""

    def speed(length: int) -> float:
        expected = (1 - acceptance ** (length + 1)) / (1 - acceptance)
        return expected / (
            step_cost(load * (1 + length), token_cost) + step_cost(load, token_cost) * draft_cost * length
        )

    return max(range(min(limit, MAX_DRAFT) + 1), key=speed)


class PromptLookup(Speculator):
    """Finds the last few ids earlier in the sequence, and drafts what followed them there."""

    def __init__(self, token_cost: float, is_default: bool = False) -> None:
        self._token_cost, self.is_default = token_cost, is_default

    def propose(self, seqs: Iterable[SequenceState]) -> None:
        for seq, history, load, room in _decoding(seqs):
            _pack(seq, history)
            if match := _latest_match(history.packed):
                size, end = match
                # The longer the match, the likelier that it goes on.
                length = draft_length(history.acceptance(prior=1 - 1.4 / size), load, 0, room, self._token_cost)
                seq.draft = seq.ids[end : end + length]


def _pack(seq: SequenceState, history: DraftHistory) -> None:
    completion: Completion[Watcher] = seq.data
    if history.rewinds != completion.rewinds:
        # The output may have grown back since, so only the prompt is known to be as it was.
        prompt_length = len(seq.ids) - len(completion.watcher.token_ids)
        history.packed, history.rewinds = history.packed[:prompt_length], completion.rewinds
    # Ids beyond the last character share one with another id, which costs a wrong guess at worst.
    history.packed += "".join([chr(token % sys.maxunicode) for token in seq.ids[len(history.packed) :]])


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


class DraftModel(Speculator):
    """Drafts by generating with a smaller model, under the same rules and with the same random numbers."""

    def __init__(self, draft: Runtime, window: int, target: Runtime, token_cost: float) -> None:
        self._token_cost = token_cost
        self._engine = LocalEngine(draft)
        self._window = window
        self._cost = draft.parameters / target.parameters
        # Each draft needs three state slots: one to run in, and two saved so that the next need not start over.
        self._max_load = max(2 * draft.max_sequences // 3, 1)
        self._max_draft_tokens = target.max_draft_tokens
        self._shared_ids = min(draft.vocab_size, target.vocab_size)

    def propose(self, seqs: Iterable[SequenceState]) -> None:
        drafts: dict[SequenceState, Generation[Watcher]] = {}
        for seq, history, load, room in _decoding(seqs):
            if load > self._max_load:
                break
            room = min(room, max(self._window - len(seq.ids), 0), self._max_draft_tokens // load)
            length = draft_length(history.acceptance(prior=0.7), load, self._cost, room, self._token_cost)
            assert isinstance(seq.request, Generation)
            sampling = seq.request.sampling
            # The target's vocabulary may be padded with ids that the draft model cannot run.
            if length and max(seq.ids) < self._shared_ids:
                bias = {token: value for token, value in sampling.logit_bias.items() if token < self._shared_ids}
                if len(bias) < len(sampling.logit_bias):
                    sampling = replace(sampling, logit_bias=bias)
                completion = replace(seq.data, watcher=seq.data.watcher.copy(), logprobs=[], draft_history=None)
                drafts[seq] = Generation(list(seq.ids), sampling, [completion], OutputOptions(length))
                # The next draft's prompt goes on from this one's end, so no earlier state is of use.
                drafts[seq].prompt_seq.snapshot_at.clear()
                drafts[seq].cache_salt = seq.salt
                self._engine.add(drafts[seq])
        while self._engine.busy:
            self._engine.step()
        for seq, draft in drafts.items():
            guessed = draft.completions[0].watcher.token_ids[len(seq.data.watcher.token_ids) :]
            seq.draft = guessed if all(token < self._shared_ids for token in guessed) else []

    def reset_prefix_cache(self) -> None:
        self._engine.reset_prefix_cache()


def _decoding(seqs: Iterable[SequenceState]) -> Iterator[tuple[SequenceState, DraftHistory, int, int]]:
    """The sequences that can take a draft, each with its history, the step's token count, and its longest draft."""
    seqs = list(seqs)
    load = sum(seq.pending for seq in seqs)
    for seq in seqs:
        if isinstance(seq.request, Generation) and seq.data is not None and seq.pending == 1:
            completion: Completion[Watcher] = seq.data
            completion.draft_history = completion.draft_history or DraftHistory()
            yield seq, completion.draft_history, load, seq.request.tokens_left(completion) - 1
