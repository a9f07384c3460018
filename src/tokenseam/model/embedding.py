"""A step's first tensor, read from the mapped tables, so that only the rows in use take memory."""

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.weights import as_float32
from tokenseam.model.architecture import Architecture
from tokenseam.model.parts import Parts


class Embedding:
    def __init__(self, shape: Architecture, parts: Parts) -> None:
        self._tokens = parts.matrix("embedding")
        self._positions = parts.matrix("positions") if "positions" in parts else None
        self._scale = np.float32(shape.hidden_size**0.5) if shape.family.scaled_embedding else None

    def rows(self, ids: NDArray[np.int32], positions: NDArray[np.int32]) -> NDArray[np.float32]:
        embedded = as_float32(self._tokens[ids])
        if self._scale:
            embedded *= self._scale
        if self._positions is not None:
            embedded += as_float32(self._positions[positions])
        return embedded
