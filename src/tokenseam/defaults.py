"""Fills a request's unset sampling options from generation_config.json or a GGUF file, for the engine's sampler."""

import logging
import secrets
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_metadata import own_gguf_file, read_gguf_metadata
from tokenseam.engine.sampling import Sampling
from tokenseam.errors import TokenseamError
from tokenseam.params import SamplingParams, check_number
from tokenseam.text.model_files import GENERATION_CONFIG, read_generation_config

_NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "length_penalty": 1.0,
}
# Settings of transformers or llama.cpp that tokenseam does not apply, each with the value that turns it off.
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
    "xtc_probability": 0,
    "mirostat": 0,
    "penalty_last_n": -1,
    "sequence": "",
}
_PENALTIES = ("presence_penalty", "frequency_penalty")
_GGUF_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}

log = logging.getLogger(__name__)


def read_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    origin, config = _read_settings(checkpoint)
    defaults = {name: config.get(name, neutral) for name, neutral in _NEUTRAL.items()}
    if not isinstance(samples := config.get("do_sample", True), bool):
        raise TokenseamError(f"{origin} of {checkpoint.name}: do_sample must be true or false, not {samples!r}")
    if not samples:
        defaults["temperature"] = 0.0
    _check_defaults(defaults, f"{origin} of {checkpoint.name}")
    if ignored := [name for name, off in _NOT_APPLIED.items() if config.get(name, off) != off]:
        log.warning("%s of %s sets %s, which is not applied.", origin, checkpoint.name, ", ".join(ignored))
    return defaults


def read_overrides(config: dict[str, Any], origin: str) -> tuple[dict[str, Any], dict[str, float], int | None]:
    """An operator's generation config: sampling defaults, the penalties that no model sets, and a cap on outputs."""
    defaults = {name: value for name, value in config.items() if value is not None}
    if unknown := defaults.keys() - (known := [*_NEUTRAL, *_PENALTIES, "max_new_tokens"]):
        raise TokenseamError(f"{origin} cannot set {', '.join(sorted(unknown))}: use {', '.join(known)}")
    if (cap := defaults.pop("max_new_tokens", None)) is not None:
        check_number(f"{origin}: max_new_tokens", cap, Integral, 1)
    _check_defaults(defaults, origin)
    penalties = {name: defaults.pop(name) for name in _PENALTIES if name in defaults}
    return defaults, penalties, cap


def _check_defaults(defaults: dict[str, Any], origin: str) -> None:
    try:
        SamplingParams(**{name: value for name, value in defaults.items() if name != "length_penalty"})
        SamplingParams(num_beams=2, length_penalty=defaults.get("length_penalty"))
    except TokenseamError as error:
        raise TokenseamError(f"{origin}: {error}") from error


def _read_settings(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """Where the model's sampling settings are, and what they say. Those beside another --tokenizer do not count."""
    if GENERATION_CONFIG in checkpoint.files or not (file := own_gguf_file(checkpoint)):
        config = read_generation_config(checkpoint)
        return GENERATION_CONFIG, {name: value for name, value in config.items() if value is not None}
    # Fractions are stored in 32 bits, which makes 0.699999988 of 0.7.
    config = {
        _GGUF_NAMES.get(name, name): float(f"{value:.6g}") if isinstance(value, float) else value
        for name, value in read_gguf_metadata(checkpoint, file, "general.sampling.").items()
    }
    suppressed = read_gguf_metadata(checkpoint, file).get("ggml.suppress_tokens", [])
    return "GGUF metadata", config | {"suppress_tokens": suppressed}


def resolve(params: SamplingParams, defaults: dict[str, Any], name: str) -> Any:
    value = getattr(params, name)
    return defaults.get(name, _NEUTRAL[name]) if value is None else value


def resolve_sampling(params: SamplingParams, defaults: dict[str, Any], vocab_size: int) -> Sampling:
    return Sampling(
        seed=secrets.randbits(64) if params.seed is None else int(params.seed),
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias={int(token): float(bias) for token, bias in (params.logit_bias or {}).items()},
        allowed=_mask(params.allowed_token_ids, vocab_size) if params.allowed_token_ids else None,
        **{name: resolve(params, defaults, name) for name in _NEUTRAL if name != "length_penalty"},
    )


@lru_cache(maxsize=8)
def _mask(ids: tuple[int, ...], vocab_size: int) -> NDArray[np.bool_]:
    """The allowed ids as a mask. It is cached, so that the prompts of a batch share one."""
    allowed = np.zeros(vocab_size, bool)
    allowed[list(ids)] = True
    return allowed
