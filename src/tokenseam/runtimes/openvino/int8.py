"""A model's matrices in 8 bits, with a scale and a zero point for each row. They are made once, and kept on disk."""

import hashlib
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from tokenseam.checkpoint.cache import cache_folder, replacing
from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.lora import ADAPTER_CONFIG
from tokenseam.checkpoint.weights import Weights, as_float32
from tokenseam.errors import TokenseamError, first_line
from tokenseam.model.parts import Parts

# Part of each file's name, so a file in another version's format is made again.
FORMAT_VERSION = 1
_TYPES = {"U8": np.uint8, "F32": np.float32}
_ROWS_AT_ONCE = 1024

log = logging.getLogger(__name__)


class QuantizedMatrix(NamedTuple):
    """The matrix is (levels - zeros) × scales. Without the zeros, the divergence from float32 grows by half."""

    levels: NDArray[np.uint8]
    zeros: NDArray[np.uint8]
    scales: NDArray[np.float32]


class Int8Matrices:
    def __init__(self, checkpoint: Checkpoint, parts: Parts) -> None:
        self._parts = parts
        self._in_memory: dict[str, NDArray[Any]] = {}
        path = _cache_path(checkpoint, parts)
        self._file = _open(path)
        if self._file:
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Workers that start together wait for the first, and read its file.
            with FileLock(path.with_name("lock")):
                self._file = _open(path) or self._make(checkpoint.name, path)
        except (OSError, SafetensorError) as error:
            log.warning("Cannot keep int8 weights in %s (%s), so each load makes them.", path.parent, first_line(error))
            self._in_memory = self._in_memory or self._quantize_all()

    def get(self, part: str, layer: int | None) -> QuantizedMatrix:
        self._parts.pass_over(part, layer)
        read = self._file.tensor if self._file else self._in_memory.__getitem__
        return QuantizedMatrix(*(read(f"{part}.{layer}.{field}") for field in QuantizedMatrix._fields))

    def page_out(self) -> None:
        if self._file:
            self._file.page_out()

    def _make(self, model: str, path: Path) -> Weights | None:
        log.info("Quantizing %s to int8, once. The result is kept in %s.", model, path.parent)
        self._in_memory = self._quantize_all()
        for outdated in path.parent.glob("*.safetensors*"):
            outdated.unlink()
        with replacing(path) as partial:
            save_file(self._in_memory, partial)
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
        self._in_memory = {}
        return Weights(model, [path], _TYPES)

    def _quantize_all(self) -> dict[str, NDArray[Any]]:
        tensors: dict[str, NDArray[Any]] = {}
        for part, layer in self._parts.linears():
            matrix = quantize(self._parts.matrix(part, layer))
            if not np.isfinite(matrix.scales).all():
                raise TokenseamError(f"the {part} weights of layer {layer} hold NaN or infinity: save the model again")
            tensors |= {f"{part}.{layer}.{field}": value for field, value in matrix._asdict().items()}
            self._parts.page_out()
        return tensors


def quantize(matrix: NDArray[Any]) -> QuantizedMatrix:
    column = (len(matrix), 1)
    result = QuantizedMatrix(np.empty(matrix.shape, np.uint8), np.empty(column, np.uint8), np.empty(column, np.float32))
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        values = as_float32(matrix[rows])
        low, high = values.min(1, keepdims=True, initial=0), values.max(1, keepdims=True, initial=0)
        with np.errstate(invalid="ignore"):
            result.scales[rows] = scales = np.maximum((high - low) / 255, np.finfo(np.float32).tiny)
            result.zeros[rows] = zeros = np.rint(-low / scales)
            values /= scales
            values += zeros
            result.levels[rows] = np.rint(values, out=values).clip(0, 255, out=values)
    return result


def _open(path: Path) -> Weights | None:
    try:
        return Weights(path.name, [path], _TYPES)
    except TokenseamError:
        return None


def _cache_path(checkpoint: Checkpoint, parts: Parts) -> Path:
    """A folder for each place that weights lie in, and in it a name that changes whenever they do."""
    configs = [checkpoint.path(name) for name in ("config.json", ADAPTER_CONFIG) if name in checkpoint.files]
    sources = [path.resolve() for path in (*parts.paths, *configs)]
    # The change time too, since a copy may keep the size and the modification time of the file that it replaces.
    states = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, sources)]
    return cache_folder() / "int8" / _digest(sources) / f"v{FORMAT_VERSION}-{_digest(states)}.safetensors"


def _digest(values: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(map(str, values))).encode()).hexdigest()[:20]
