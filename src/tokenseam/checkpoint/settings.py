"""Settings from a model's config. Numbers are checked as they are read."""

import re
from numbers import Integral, Real
from typing import Any

from tokenseam.params import check_number

TOWERS = re.compile(r"(^|\.)(visual|(vision|audio)_(tower|model))(\.|$)")
"""Finds a wrapper's encoders of images and sound in the name of a module or a tensor."""
NOT_FOR_TEXT = re.compile(rf"{TOWERS.pattern}|(^|\.)(mtp|embed_(vision|audio)|multi_modal_projector)\.")
"""Also finds their projections, and the layers that guess further tokens."""


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """A model with an image encoder keeps those of its text side apart."""
    return config | config["text_config"] if isinstance(config.get("text_config"), dict) else config


def size(config: dict[str, Any], name: str, default: Any = None) -> int:
    return int(number(config, name, default, Integral, 1))


def count_of(config: dict[str, Any], name: str) -> int:
    """A whole number that is 0 where the config has none."""
    return int(number(config, name, 0, Integral))


def number(config: dict[str, Any], name: str, default: Any = None, kind: type = Real, low: float = 0) -> float:
    value = default if config.get(name) is None else config[name]
    check_number(name, value, kind, low, 2**40)
    return float(value)
