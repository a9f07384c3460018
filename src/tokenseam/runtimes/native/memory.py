"""The memory that kernels work in. It starts as zeros, and costs nothing until it is touched."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_ALIGNMENT = 128
_SLAB_BYTES = 2**28


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike, huge_pages: bool = False) -> NDArray[Any]:
    """Huge pages are quicker to read, and each takes 2 MiB at the first touch."""
    count = shape if isinstance(shape, int) else math.prod(shape)
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        mapped = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), **private)
    except (OSError, OverflowError) as error:
        raise MemoryError(str(error)) from error
    with suppress(AttributeError, OSError):  # Only Linux has them, and only if it was built with them.
        mapped.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapped, dtype, count).reshape(shape)


def address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


class Arena:
    """Lays arrays end to end in huge pages, so that few of those are partly empty."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._slab_bytes = 2**20

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._slab_bytes = min(4 * self._slab_bytes, _SLAB_BYTES)
            self._free = zeros(max(size, self._slab_bytes), np.uint8, huge_pages=True)
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).reshape(shape)
