"""What a GGUF header says about a model: the keys of its architecture, and which tensors it has."""

from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tokenseam.checkpoint.settings import count_of, number
from tokenseam.errors import TokenseamError
from tokenseam.model.family import Config


@dataclass(frozen=True)
class Description:
    keys: Config
    """Without the architecture's name before each."""
    tensors: Collection[str]

    @property
    def layers(self) -> int:
        """Those that run. The ones after them guess further tokens."""
        return self.count("block_count") - self.count("nextn_predict_layers")

    def count(self, key: str) -> int:
        return count_of(self.keys, key)

    def has(self, stem: str, layer: int) -> bool:
        return f"{stem.format(layer)}.weight" in self.tensors

    def has_anywhere(self, stem: str) -> bool:
        return any(self.has(stem, layer) for layer in range(self.layers))

    def each_layer(self, key: str) -> list[Any]:
        """A key may have one value for all layers, or a list."""
        if not isinstance(values := self.keys.get(key), list):
            return [values] * self.layers
        if len(values) != self.keys["block_count"]:
            raise TokenseamError(f"{key} must list {self.keys['block_count']} layers: convert the model again")
        return values[: self.layers]

    def counts(self, key: str, default: int = 0) -> list[int]:
        return [int(number({key: each}, key, default, Integral)) for each in self.each_layer(key)]
