"""A model's safetensors weights, mapped into memory and never copied."""

import json
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.errors import TokenseamError, first_line

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"
# NumPy has no bfloat16, so those tensors are held as their bits.
_STORAGE = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}


@dataclass(frozen=True)
class _Stored:
    file: mmap.mmap
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.model = checkpoint.name
        self._stored: dict[str, _Stored] = {}
        for shard in _shards(checkpoint):
            self._stored |= _map(checkpoint.path(shard))
        self.names = self._stored.keys()

    def tensor(self, name: str, *shape: int) -> NDArray[Any]:
        """The named tensor, which must have the shape that the config implies. uint16 stands for bfloat16."""
        if name not in self._stored:
            raise TokenseamError(f"the weights of {self.model} lack {name}: export or download the model again")
        stored = self._stored[name]
        if stored.shape != shape:
            raise TokenseamError(
                f"{name} in {self.model} has shape {list(stored.shape)}, but config.json implies {list(shape)}: "
                "use the config that was saved with these weights"
            )
        if stored.dtype not in _STORAGE:
            raise TokenseamError(f"{name} in {self.model} is stored as {stored.dtype}: use 16- or 32-bit weights")
        return np.ndarray(shape, _STORAGE[stored.dtype], stored.file, stored.offset)

    def page_out(self) -> None:
        """Give back the memory of the pages read so far. Those that are needed again come back from the file."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for file in {stored.file for stored in self._stored.values()}:
                file.madvise(mmap.MADV_DONTNEED)


def as_float32(tensor: NDArray[Any]) -> NDArray[np.float32]:
    if tensor.dtype == np.uint16:
        return (tensor.astype(np.uint32) << 16).view(np.float32)
    return tensor.astype(np.float32)


def _shards(checkpoint: Checkpoint) -> list[str]:
    if _SINGLE in checkpoint.files:
        return [_SINGLE]
    if _INDEX not in checkpoint.files:
        others = sorted(file for file in checkpoint.files if file.endswith(".safetensors"))
        way_out = f"restore the index, or rename {others[0]} if it is whole" if others else "give a model that has one"
        raise TokenseamError(f"{checkpoint.name} has no {_SINGLE} or {_INDEX}: {way_out}")
    weight_map = checkpoint.config(_INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise TokenseamError(f"{_INDEX} of {checkpoint.name} has no weight_map: restore the file")
    return sorted(set(map(str, weight_map.values())))


def _map(path: Path) -> dict[str, _Stored]:
    # The library checks the header against the file's size, but hands out neither offsets nor bfloat16 arrays.
    try:
        with path.open("rb") as opened:
            if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise TokenseamError(f"{path} is a Git LFS pointer, not the weights: run git lfs pull")
            with safe_open(path, "numpy"):
                # A private mapping, because OpenVINO shares only writable arrays.
                file = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise TokenseamError(f"cannot read {path}: {error.strerror or first_line(error)}") from error
    except SafetensorError as error:
        raise TokenseamError(
            f"{path} is truncated or not a safetensors file ({first_line(error)}): delete it and download it again"
        ) from error
    data_start = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(file[8:data_start])
    header.pop("__metadata__", None)
    return {
        name: _Stored(file, data_start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }
