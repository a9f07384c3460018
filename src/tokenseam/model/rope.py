"""The frequencies of rotary position embeddings, under each kind of scaling."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.settings import number
from tokenseam.errors import TokenseamError, UnsupportedError


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """One for each pair of a head's rotated values. The rest of the head is not rotated."""
    gain: float = 1.0
    query_growth: tuple[float, int] | None = None
    """Ministral 3 makes queries longer by this share of the logarithm of how many such periods have begun."""

    def cos_sin(self, positions: NDArray[np.int32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Each is [positions, frequencies]."""
        # Angles are rounded to float32, as in training. NumPy's cosine in float32 differs between processors.
        angles = (positions.astype(np.float32)[:, np.newaxis] * np.array(self.frequencies, np.float32)).astype(float)
        gain: Any = self.gain
        if self.query_growth:
            share, period = self.query_growth
            gain = gain * (1 + share * np.log1p(positions // period))[:, np.newaxis]
        return (np.cos(angles) * gain).astype(np.float32), (np.sin(angles) * gain).astype(np.float32)


def read_rope(config: dict[str, Any], layer_type: str, head_size: int, window: int) -> Rope:
    """`window` is the longest sequence that will run. Cached keys are already rotated, so it settles LongRoPE."""
    rope = _settings(config, layer_type)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    share = number(rope, "partial_rotary_factor", 1)
    rotated = head_size if kind == "proportional" else int(head_size * share)
    if rotated % 2 or not 0 < rotated <= head_size:
        raise UnsupportedError(f"its RoPE turns {rotated} of a head's {head_size} values, which is not supported")
    if share != 1 and kind != "proportional" and not config["rotates_part"]:
        raise UnsupportedError("its family turns whole heads, and would ignore its partial_rotary_factor")
    # A family's own default is in the config by now, so a null must not become Llama's.
    theta = number(rope, "rope_theta", None if "rope_theta" in config else 10_000, low=1.001)
    frequencies = theta ** (-np.arange(0, rotated, 2) / rotated)
    trained = int(number(rope, "original_max_position_embeddings", config["max_position_embeddings"], Integral, 2))
    factor = number(rope, "factor", config["max_position_embeddings"] / trained, low=0.001)
    gain = 1.0
    # Early Phi-3 configs call LongRoPE "su" or "yarn".
    if kind in ("longrope", "su") or (kind == "yarn" and "long_factor" in rope):
        name = "long_factor" if window > trained else "short_factor"
        if not isinstance(rope.get(name), list) or len(rope[name]) != len(frequencies):
            raise TokenseamError(f"{name} must be a list of {len(frequencies)} numbers: restore the file")
        frequencies /= [number({name: each}, name, low=0.001) for each in rope[name]]
        gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
    elif kind == "linear":
        frequencies /= factor
    elif kind == "proportional":
        frequencies /= number(rope, "factor", 1, low=0.001)
        frequencies[int(share * head_size // 2) :] = 0
    elif kind == "llama3":
        # Waves that turn often within the trained window stay, slow ones stretch, and those between are blended.
        band = [number(rope, "low_freq_factor"), number(rope, "high_freq_factor")]
        frequencies *= np.interp(frequencies * trained / math.tau, band, [1 / factor, 1])
    elif kind == "yarn":
        # The same idea, with the blend running over the waves' indices.
        turns = np.array([number(rope, "beta_fast", 0) or 32, number(rope, "beta_slow", 0) or 1])
        first, last = np.log(trained / (turns * math.tau)) / math.log(theta) * rotated / 2
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        band = [max(first, 0), min(last, rotated - 1) + 1e-9]
        if band[0] > band[1]:
            raise UnsupportedError("its YaRN settings leave no band of frequencies to blend")
        frequencies *= np.interp(range(len(frequencies)), band, [1, 1 / factor])
        shares = number(rope, "mscale", 0), number(rope, "mscale_all_dim", 0)
        over, under = (1 + 0.1 * each * math.log(max(factor, 1)) for each in (shares if all(shares) else (1, 0)))
        gain = over / under
    # Dynamic scaling begins beyond the model's window, where nothing runs.
    elif kind not in ("default", "dynamic"):
        raise UnsupportedError(f"its RoPE scaling of type {kind!r} is not supported")
    growth = (number(rope, "llama_4_scaling_beta"), trained) if config.get("scales_queries") else None
    return Rope(tuple(frequencies.tolist()), number(rope, "attention_factor", gain), growth)


def _settings(config: dict[str, Any], layer_type: str) -> dict[str, Any]:
    """transformers 4 kept these beside `rope_scaling`. Version 5 keeps them together, by layer type if they differ."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise TokenseamError("its RoPE settings must be an object: restore the file")
    outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    is_local = layer_type == "sliding_attention" and "rope_local_base_freq" in config
    if is_local:
        outer["rope_theta"] = config["rope_local_base_freq"]
    if isinstance(own := rope.get(layer_type), dict):
        return outer | own
    trained = config.get("original_max_position_embeddings")
    return outer | ({} if is_local else rope) | ({"original_max_position_embeddings": trained} if trained else {})
