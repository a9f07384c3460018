"""A GGUF file's RoPE, as the settings of a config. The converter stores some scalings as a divisor for each wave."""

import math
from numbers import Integral

from tokenseam.checkpoint.gguf_header import Header
from tokenseam.checkpoint.gguf_weights import GgufWeights
from tokenseam.checkpoint.settings import number, size
from tokenseam.checkpoint.weights import as_float32
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.family import Config
from tokenseam.model.gguf.families import InGguf

ROPE_KEYS = (
    *("rope.dimension_count", "rope.freq_base", "rope.scale_linear", "rope.scaling.type", "rope.scaling.factor"),
    *("rope.scaling.attn_factor", "rope.scaling.original_context_length", "rope.scaling.finetuned"),
    *("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
    *("rope.scaling.yarn_truncate", "rope.scaling.yarn_attn_factor"),
)
_FIXED, _SHORT, _LONG = ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# A wave with a divisor beyond this stands still.
_STILL = 1e20


def rope_config(header: Header, keys: Config, head_size: int, in_gguf: InGguf) -> Config:
    rotated = size(keys, "rope.dimension_count", head_size)
    if rotated % 2 or rotated > head_size:
        raise TokenseamError(f"RoPE cannot turn {rotated} of a head's {head_size} values: convert the model again")
    if in_gguf.interleaved and rotated < head_size:
        raise UnsupportedError("its RoPE over a part of each head is not supported")
    trained = number(keys, "rope.scaling.original_context_length", keys["context_length"], Integral, 2)
    scaling = _scaling(keys, _divisors(header, rotated // 2), in_gguf)
    if scaling["rope_type"] == "proportional" and rotated < head_size:
        raise UnsupportedError("its still waves in a RoPE over a part of each head are not supported")
    if growth := number(keys, "attention.temperature_scale", 0):
        scaling["llama_4_scaling_beta"] = growth
    return {
        "rotates_part": True,
        "rope_theta": number(keys, "rope.freq_base", 10_000, low=1.001),
        # Rounded up, so that the share of a head gives the same count again.
        "partial_rotary_factor": math.nextafter(rotated / head_size, 1),
        "original_max_position_embeddings": int(trained),
        "rope_scaling": scaling,
    }


def _scaling(keys: Config, divisors: dict[str, list[float]], in_gguf: InGguf) -> Config:
    kind = keys.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise UnsupportedError(f"its RoPE scaling of type {kind!r:.40} is not supported")
    if kind == ("yarn" if divisors else "longrope"):
        raise UnsupportedError(
            f"its {kind} scaling {'with' if divisors else 'without'} stored factors is not supported"
        )
    # A factor of 0 stands for none.
    stated = number(keys, "rope.scaling.factor", keys.get("rope.scale_linear", 0))
    factor, gain = stated if stated and kind != "none" else 1.0, number(keys, "rope.scaling.attn_factor", 1)
    # The converter writes this key both for a gain and for a factor on the usual gain, and llama.cpp reads neither.
    usual = _yarn_gain(keys, factor) if kind == "yarn" else 1
    if not math.isclose(own := number(keys, "rope.scaling.yarn_attn_factor", usual), usual, rel_tol=1e-5):
        raise UnsupportedError(f"its rope.scaling.yarn_attn_factor of {own:g} is not supported")
    if divisors and max(short := divisors["short_factor"]) > _STILL:
        # Gemma 4 turns only its first waves.
        turning = short.count(1)
        if short != divisors["long_factor"] or min(short[turning:]) <= _STILL:
            raise UnsupportedError("its RoPE factors both stretch and stop waves, which is not supported")
        share = math.nextafter(turning / len(short), 1)
        return {"rope_type": "proportional", "factor": factor, "attention_factor": gain, "partial_rotary_factor": share}
    if divisors:
        # Llama 3's scaling is then LongRoPE's, with the same factors for every window.
        scaled = {name: [each * factor for each in values] for name, values in divisors.items()}
        return {"rope_type": "longrope", "attention_factor": gain, **scaled}
    if kind != "yarn":
        return {"rope_type": "linear", "factor": factor, "attention_factor": gain}
    return {
        "rope_type": "yarn",
        "factor": factor,
        "attention_factor": gain * usual,
        "truncate": bool(keys.get("rope.scaling.yarn_truncate", in_gguf.truncates_yarn)),
        "beta_fast": number(keys, "rope.scaling.yarn_beta_fast", 32, low=1e-6),
        "beta_slow": number(keys, "rope.scaling.yarn_beta_slow", 1, low=1e-6),
    }


def _yarn_gain(keys: Config, factor: float) -> float:
    step = 0.1 * math.log(max(factor, 1))
    return (1 + step) / (1 + step * number(keys, "rope.scaling.yarn_log_multiplier", 0))


def _divisors(header: Header, count: int) -> dict[str, list[float]]:
    stored = [tensor for tensor in ROPE_TENSORS if tensor in header.tensors]
    if not stored:
        return {}
    if _FIXED in stored and len(stored) > 1:
        raise UnsupportedError("its two kinds of RoPE factors are not supported together")
    weights, divisors = GgufWeights("the file", header), {}
    for setting, own in (("short_factor", _SHORT), ("long_factor", _LONG)):
        tensor = _FIXED if _FIXED in stored else own
        divisors[setting] = as_float32(weights.tensor(tensor, count)).tolist()
        if not all(0 < each < math.inf for each in divisors[setting]):
            raise TokenseamError(f"{tensor} must hold positive numbers: convert or download the model again")
    return divisors
