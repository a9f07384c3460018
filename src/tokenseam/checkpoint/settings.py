"""Numbers from a model's config, checked as they are read."""

from numbers import Integral, Real
from typing import Any

from tokenseam.params import check_number


def size(config: dict[str, Any], name: str, default: Any = None) -> int:
    return int(number(config, name, default, Integral, 1))


def number(config: dict[str, Any], name: str, default: Any = None, kind: type = Real, low: float = 0) -> float:
    value = default if config.get(name) is None else config[name]
    check_number(name, value, kind, low, 2**40)
    return float(value)
