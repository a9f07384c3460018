"""The window that a model runs with: what its config states, what the user asks for, and what a backend gets right."""

import logging
from numbers import Integral
from typing import Any

from tokenseam.checkpoint.settings import number, size
from tokenseam.errors import TokenseamError
from tokenseam.params import check_number

WINDOW_NAMES = (
    *("max_position_embeddings", "n_positions", "max_seq_len"),
    *("max_target_positions", "seq_length", "model_max_length"),
)
_LONGEST = 2**24

log = logging.getLogger(__name__)


def stated_window(config: dict[str, Any]) -> int | None:
    # Some configs write -1 for no limit.
    stated = next((size(config, name) for name in WINDOW_NAMES if config.get(name) not in (None, -1)), None)
    return stated and max(stated, yarn_window(config))


def yarn_window(config: dict[str, Any]) -> int:
    """What YaRN stretches the trained window to, or 0. As in vLLM, adding it to a config is enough to extend it."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    rope = rope.get("full_attention", rope) if isinstance(rope, dict) else None
    # Early Phi-3 configs call LongRoPE "yarn".
    if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) != "yarn" or "long_factor" in rope:
        return 0
    name = "original_max_position_embeddings"
    trained = size(config, name, rope.get(name) or config.get("max_position_embeddings"))
    return min(int(trained * number(rope, "factor", 0)), _LONGEST)


def asked_window(max_model_len: int | None, trained: int | None) -> int | None:
    if max_model_len is None:
        return None
    check_number("max_model_len", max_model_len, Integral, 2, trained or _LONGEST)
    return int(max_model_len)


def cut_window(model: str, window: int, is_asked: bool, limit: object, why: str) -> int:
    """Beyond `limit`, if it is a number, the model would give wrong logits."""
    if not isinstance(limit, int) or not 0 < limit < window:
        return window
    problem = f"{model} is exact only up to {limit} tokens, since {why}"
    if is_asked:
        raise TokenseamError(f"{problem}: lower max_model_len, or name its source model")
    log.warning("%s, so that is the window.", problem)
    return limit
