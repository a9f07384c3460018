"""A codec joined to an engine: loads both, and checks each request before it reaches the engine."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from numbers import Integral
from typing import Any

from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.defaults import read_defaults, resolve, resolve_sampling
from tokenseam.engine.beams import BeamOptions, BeamSearch
from tokenseam.engine.engine import MAX_TRACKS, Engine, Speculator
from tokenseam.engine.generation import Completion, Generation, Prompted
from tokenseam.engine.speculation import DraftModel, PromptLookup
from tokenseam.errors import TokenseamError
from tokenseam.job import Job
from tokenseam.params import SamplingParams, check_number
from tokenseam.runtimes.loading import load_runtime
from tokenseam.text.codec import Codec
from tokenseam.text.reply import Reply
from tokenseam.text.table import TokenTable
from tokenseam.text.watch.rules import compile_rules
from tokenseam.text.watch.watcher import TextWatcher

Location = str | os.PathLike[str]
CONTINUATION = Reply()


@dataclass(frozen=True)
class Pipeline:
    name: str
    codec: Codec
    engine: Engine
    window: int
    backend: str
    dtype: str
    defaults: dict[str, Any] = field(default_factory=dict)

    def prepare(
        self, prompt_ids: Sequence[int], params: SamplingParams, reply: Reply = CONTINUATION, prompt_index: int = 0
    ) -> Job:
        """Safe on any thread. The job runs once its request is added to the engine."""
        max_tokens = self._max_tokens(len(prompt_ids), params)
        prompt = self.checked_ids("the prompt", prompt_ids)
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self.checked_ids(name, getattr(params, name) or ())
        if params.num_beams > 1 and self.engine.speculator:
            raise TokenseamError("num_beams cannot work with draft_model or prompt_lookup: drop one of them")
        eos_ids = self.codec.require_stop_ids() if max_tokens and not params.ignore_eos else self.codec.stop_token_ids
        watcher = TextWatcher(compile_rules(self.codec, params, eos_ids), prompt, max_tokens, reply)
        sampling = resolve_sampling(params, self.defaults, self.engine.runtime.vocab_size)
        limits = (max_tokens, params.logprobs, params.prompt_logprobs)
        request: Prompted[TextWatcher]
        if params.num_beams > 1 and max_tokens:
            length_penalty = resolve(params, self.defaults, "length_penalty")
            beams = BeamOptions(
                params.num_beams, params.n, params.num_beam_groups, params.diversity_penalty, length_penalty
            )
            request = BeamSearch(prompt, sampling, watcher, beams, *limits)
        else:
            completions = [Completion(index, watcher.copy()) for index in range(params.n)]
            request = Generation(prompt, sampling, completions, *limits)
        return Job(request, self.codec.table, prompt_index)

    def checked_ids(self, what: str, ids: Iterable[int]) -> list[int]:
        size = self.engine.runtime.vocab_size
        checked = list(ids)
        for index, token in enumerate(checked):
            if type(token) is not int:
                check_number(f"each id in {what}", token, Integral, 0)
                checked[index] = int(token)
            if not 0 <= token < size:
                raise TokenseamError(f"{what} holds id {token}, outside the vocabulary: use ids from 0 to {size - 1}")
        return checked

    def _max_tokens(self, prompt_length: int, params: SamplingParams) -> int:
        if not prompt_length:
            raise TokenseamError("the prompt has no tokens: give some text, or at least one id")
        room = self.window - prompt_length
        needed = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        if needed > room:
            raise TokenseamError(
                f"the prompt has {prompt_length} tokens and the output needs {needed}, but the window is "
                f"{self.window} tokens: shorten the prompt{' or ask for fewer tokens' if room > 0 else ''}"
            )
        return room if params.max_tokens is None else params.max_tokens


def load_pipeline(
    model: Location,
    backend: str = "auto",
    dtype: str = "auto",
    *,
    revision: str | None = None,
    tokenizer: Location | None = None,
    chat_template: Location | None = None,
    eos_token: Any = None,
    allow_control_text: bool = False,
    max_model_len: int | None = None,
    threads: int | None = None,
    cache_size: float | None = None,
    max_num_seqs: int = MAX_TRACKS,
    draft_model: Location | None = None,
    prompt_lookup: bool = False,
) -> Pipeline:
    check_number("max_num_seqs", max_num_seqs, Integral, 1)
    if draft_model is not None and prompt_lookup:
        raise TokenseamError("draft_model cannot work with prompt_lookup: drop one of them")
    checkpoint = find_checkpoint(model, revision)
    codec = Codec.load(
        checkpoint, chat_template, tokenizer=tokenizer, eos_token=eos_token, allow_control_text=allow_control_text
    )
    defaults = read_defaults(checkpoint)
    draft_checkpoint = None if draft_model is None else find_checkpoint(draft_model)
    if draft_checkpoint:
        _check_same_tokens(codec.table, Codec.load(draft_checkpoint).table, draft_checkpoint.name)

    target = load_runtime(
        checkpoint, backend, dtype, max_model_len=max_model_len, threads=threads, cache_size=cache_size
    )
    speculator: Speculator | None = PromptLookup() if prompt_lookup else None
    if draft_checkpoint:
        draft = load_runtime(draft_checkpoint, backend, dtype, threads=threads, cache_size=cache_size)
        speculator = DraftModel(draft.runtime, draft.window, target.runtime)
    engine = Engine(target.runtime, speculator, max_tracks=max_num_seqs)
    return Pipeline(checkpoint.name, codec, engine, target.window, target.backend, target.dtype, defaults)


def _check_same_tokens(target: TokenTable, draft: TokenTable, draft_name: str) -> None:
    for token, (ours, theirs) in enumerate(zip_longest(target.token_bytes, draft.token_bytes, fillvalue=b"")):
        if ours != theirs:
            raise TokenseamError(
                f"{draft_name} cannot draft for this model: id {token} is {theirs!r} there and {ours!r} here. "
                "Pick a draft with the same vocabulary"
            )
