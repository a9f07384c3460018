"""Each token's row of a table, read from the mapped file, so that only the rows in use take memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.weights import as_float32
from tokenseam.model.parts import Parts

Widen = Callable[[NDArray[Any]], NDArray[np.float32]]
"""Turns rows as they are stored into floats."""


class Embedding:
    def __init__(self, parts: Parts, part: str = "embedding", widen: Widen = as_float32) -> None:
        shape = parts.architecture
        self._widen = widen
        self._tokens = parts.matrix(part)
        self._positions = parts.matrix("positions") if "positions" in shape.shapes(None) else None
        self._scale = np.float32(shape.embedding_scale if part == "embedding" else shape.layers[0].input_size ** 0.5)

    def rows(self, ids: NDArray[np.int32], positions: NDArray[np.int32]) -> NDArray[np.float32]:
        embedded = self._widen(self._tokens[ids])
        if self._scale != 1:
            embedded *= self._scale
        if self._positions is not None:
            embedded += self._widen(self._positions[positions])
        return embedded
