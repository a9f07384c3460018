"""Fills a request's unset options from the model's generation_config.json, and turns them into the engine's."""

import logging
import secrets
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.engine.sampling import Sampling, sparse_bias
from tokenseam.errors import TokenseamError
from tokenseam.params import SamplingParams

_NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "length_penalty": 1.0,
}
# Settings of transformers that change its output and have no effect here, each with the value that turns it off.
_NOT_APPLIED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}

log = logging.getLogger(__name__)


def read_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    config = {name: value for name, value in checkpoint.config("generation_config.json").items() if value is not None}
    defaults = {name: config.get(name, neutral) for name, neutral in _NEUTRAL.items()}
    if not isinstance(samples := config.get("do_sample", True), bool):
        raise TokenseamError(
            f"generation_config.json of {checkpoint.name}: do_sample must be true or false, not {samples!r}"
        )
    if not samples:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**{name: value for name, value in defaults.items() if name != "length_penalty"})
        SamplingParams(num_beams=2, length_penalty=defaults["length_penalty"])
    except TokenseamError as error:
        raise TokenseamError(f"generation_config.json of {checkpoint.name}: {error}") from error
    if ignored := [name for name, off in _NOT_APPLIED.items() if config.get(name, off) != off]:
        log.warning("generation_config.json of %s sets %s, which is not applied.", checkpoint.name, ", ".join(ignored))
    return defaults


def resolve(params: SamplingParams, defaults: dict[str, Any], name: str) -> Any:
    value = getattr(params, name)
    return defaults.get(name, _NEUTRAL[name]) if value is None else value


def resolve_sampling(params: SamplingParams, defaults: dict[str, Any], vocab_size: int) -> Sampling:
    return Sampling(
        seed=secrets.randbits(64) if params.seed is None else int(params.seed),
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=sparse_bias(params.logit_bias) if params.logit_bias else None,
        allowed=_mask(params.allowed_token_ids, vocab_size) if params.allowed_token_ids else None,
        **{name: resolve(params, defaults, name) for name in _NEUTRAL if name != "length_penalty"},
    )


@lru_cache(maxsize=8)
def _mask(ids: tuple[int, ...], vocab_size: int) -> NDArray[np.bool_]:
    """Cached, so that the prompts of a batch share one."""
    allowed = np.zeros(vocab_size, bool)
    allowed[list(ids)] = True
    return allowed
