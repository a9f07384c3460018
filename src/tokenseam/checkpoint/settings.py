"""Settings from a model's config. Numbers are checked as they are read."""

from numbers import Integral, Real
from typing import Any

from tokenseam.params import check_number


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """A model with an image encoder keeps those of its text side apart."""
    return config | config["text_config"] if isinstance(config.get("text_config"), dict) else config


def size(config: dict[str, Any], name: str, default: Any = None) -> int:
    return int(number(config, name, default, Integral, 1))


def number(config: dict[str, Any], name: str, default: Any = None, kind: type = Real, low: float = 0) -> float:
    value = default if config.get(name) is None else config[name]
    check_number(name, value, kind, low, 2**40)
    return float(value)
