"""The shape of a model, from its config.json. A feature that the runtime lacks is refused, never ignored."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.errors import TokenseamError
from tokenseam.params import check_number


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    window: int
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_frequencies: NDArray[np.float32]
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    checkpoint.path("config.json")
    config = checkpoint.config("config.json")
    try:
        return _llama(config)
    except TokenseamError as error:
        raise TokenseamError(f"config.json of {checkpoint.name}: {error}") from error


def _llama(config: dict[str, Any]) -> Architecture:
    if config.get("model_type") != "llama":
        raise TokenseamError(f"the architecture {config.get('model_type')!r} is not supported: give a 'llama' model")
    neutral = {"hidden_act": "silu", "quantization_config": None, "sliding_window": None, "partial_rotary_factor": 1}
    for name, value in neutral.items():
        if config.get(name) not in (None, value):
            raise TokenseamError(f"its {name} is not supported: give a plain, unquantized Llama model")
    hidden_size, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    head_size = _size(config, "head_dim", hidden_size // heads)
    return Architecture(
        vocab_size=_size(config, "vocab_size"),
        window=_size(config, "max_position_embeddings"),
        layers=_size(config, "num_hidden_layers"),
        hidden_size=hidden_size,
        mlp_size=_size(config, "intermediate_size"),
        heads=heads,
        kv_heads=_size(config, "num_key_value_heads", heads),
        head_size=head_size,
        norm_epsilon=_number(config, "rms_norm_eps", 1e-6),
        rope_frequencies=_rope_frequencies(config, head_size),
        attention_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
        tied_head=bool(config.get("tie_word_embeddings")),
    )


def _rope_frequencies(config: dict[str, Any], head_size: int) -> NDArray[np.float32]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise TokenseamError("its RoPE settings must be an object: restore the file")
    theta = _number(rope, "rope_theta", config.get("rope_theta", 10_000))
    frequencies = theta ** (-np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "linear":
        frequencies /= _number(rope, "factor")
    elif kind == "llama3":
        # Waves that turn often within the original window stay, slow ones stretch, and those between are blended.
        turns = frequencies * _size(rope, "original_max_position_embeddings") / (2 * np.pi)
        band = [_number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")]
        frequencies *= np.interp(turns, band, [1 / _number(rope, "factor"), 1])
    elif kind != "default":
        raise TokenseamError(f"RoPE scaling of type {kind!r} is not supported: only linear and llama3 are")
    return np.asarray(frequencies, np.float32)


def _size(config: dict[str, Any], name: str, default: int | None = None) -> int:
    return int(_number(config, name, default, Integral, 1))


def _number(config: dict[str, Any], name: str, default: Any = None, kind: type = Real, low: float = 0) -> float:
    value = default if config.get(name) is None else config[name]
    check_number(name, value, kind, low)
    return float(value)
