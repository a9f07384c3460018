"""The window that a model runs with: what its config states, what the user asks for, and what a backend gets right."""

import logging
from numbers import Integral
from typing import Any

from tokenseam.checkpoint.settings import size
from tokenseam.errors import TokenseamError
from tokenseam.params import check_number

WINDOW_NAMES = (
    *("max_position_embeddings", "n_positions", "max_seq_len"),
    *("max_target_positions", "seq_length", "model_max_length"),
)

log = logging.getLogger(__name__)


def stated_window(config: dict[str, Any]) -> int | None:
    # Some configs write -1 for no limit.
    return next((size(config, name) for name in WINDOW_NAMES if config.get(name) not in (None, -1)), None)


def asked_window(max_model_len: int | None, trained: int | None) -> int | None:
    if max_model_len is None:
        return None
    check_number("max_model_len", max_model_len, Integral, 2, trained or 2**24)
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
