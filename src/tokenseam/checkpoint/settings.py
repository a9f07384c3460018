"""Numbers from a model's config, checked as they are read."""

from numbers import Integral, Real
from typing import Any

from tokenseam.params import check_number

WINDOW_NAMES = (
    *("max_position_embeddings", "n_positions", "max_seq_len"),
    *("max_target_positions", "seq_length", "model_max_length"),
)


def stated_window(config: dict[str, Any]) -> int | None:
    # Some configs write -1 for no limit.
    return next((size(config, name) for name in WINDOW_NAMES if config.get(name) not in (None, -1)), None)


def size(config: dict[str, Any], name: str, default: Any = None) -> int:
    return int(number(config, name, default, Integral, 1))


def number(config: dict[str, Any], name: str, default: Any = None, kind: type = Real, low: float = 0) -> float:
    value = default if config.get(name) is None else config[name]
    check_number(name, value, kind, low, 2**40)
    return float(value)
