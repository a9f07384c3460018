"""A GGUF model's weights, mapped into memory and never copied."""

import mmap
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.gguf_header import Header, TensorInfo
from tokenseam.checkpoint.gguf_types import block_dtype
from tokenseam.checkpoint.weights import FLOATS, page_out
from tokenseam.errors import TokenseamError, UnsupportedError, first_line


class GgufWeights:
    def __init__(self, model: str, header: Header, matrix_types: Collection[str] = FLOATS) -> None:
        """Vectors must be plain numbers, whatever `matrix_types` allows."""
        self.model = model
        self.paths: Sequence[Path] = sorted({tensor.path for tensor in header.tensors.values()})
        self.names: Collection[str] = header.tensors.keys()
        self._tensors = header.tensors
        self._matrix_types = matrix_types
        self._files = {path: _map(path) for path in self.paths}

    def check(self, name: str, *shape: int) -> TensorInfo:
        """Check from the header alone that the tensor is there, in a usable type and with this shape."""
        if name not in self._tensors:
            raise TokenseamError(f"{self.model} lacks the tensor {name}: convert or download the model again")
        tensor = self._tensors[name]
        if _without_ones(tensor.shape) != _without_ones(shape[::-1]):
            raise TokenseamError(
                f"{name} in {self.model} has shape {list(tensor.shape[::-1])}, but its metadata implies {list(shape)}: "
                "convert or download the model again"
            )
        if tensor.type not in (self._matrix_types if len(shape) > 1 else FLOATS):
            kind = "matrices" if len(shape) > 1 else "vectors"
            raise UnsupportedError(f"{name} in {self.model} is {tensor.type}, which is not supported for {kind}")
        return tensor

    def tensor(self, name: str, *shape: int) -> NDArray[Any]:
        """uint16 stands for bfloat16. A quantized matrix is [rows, blocks]."""
        tensor = self.check(name, *shape)
        dtype = np.dtype(FLOATS[tensor.type]) if tensor.type in FLOATS else block_dtype(tensor.type)
        count = (tensor.size or 0) // dtype.itemsize
        return np.ndarray(count, dtype, self._files[tensor.path], tensor.offset).reshape(*shape[:-1], -1)

    def page_out(self) -> None:
        page_out(self._files.values())


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Writers differ in which dimensions of 1 they list."""
    return tuple(each for each in shape if each != 1)


def _map(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise TokenseamError(f"cannot read {path}: {error.strerror or first_line(error)}") from error
