"""A step's first tensor, read from the mapped tables, so that only the rows in use take memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.weights import as_float32
from tokenseam.model.architecture import Architecture
from tokenseam.model.parts import Parts

Widen = Callable[[NDArray[Any]], NDArray[np.float32]]
"""Turns rows as they are stored into floats."""


class Embedding:
    def __init__(self, shape: Architecture, parts: Parts, widen: Widen = as_float32) -> None:
        self._widen = widen
        self._tokens = parts.matrix("embedding")
        self._positions = parts.matrix("positions") if "positions" in parts else None
        self._scale = np.float32(shape.hidden_size**0.5) if shape.family.scaled_embedding else None

    def rows(self, ids: NDArray[np.int32], positions: NDArray[np.int32]) -> NDArray[np.float32]:
        embedded = self._widen(self._tokens[ids])
        if self._scale:
            embedded *= self._scale
        if self._positions is not None:
            embedded += self._widen(self._positions[positions])
        return embedded
