"""A model's weights, mapped into memory and never copied."""

import json
import mmap
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.lfs import refuse_lfs_pointer
from tokenseam.checkpoint.zero_tail import check_safetensors_tail
from tokenseam.errors import TokenseamError, first_line, import_extra

# The first that a model has is read. Each may instead be split into shards, which `NAME.index.json` lists.
MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
# NumPy has no bfloat16, so those tensors are held as their bits.
FLOATS: dict[str, Any] = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
_ALL_FLOATS = FLOATS | {"F64": np.float64}
_TORCH_NAMES = {"torch.bfloat16": "BF16", "torch.float16": "F16", "torch.float32": "F32", "torch.float64": "F64"}


@dataclass(frozen=True)
class _Stored:
    buffer: Any
    offset: int
    dtype: str
    shape: tuple[int, ...]


class MappedWeights(Protocol):
    """Tensors by name, in any format of file."""

    model: str
    paths: Sequence[Path]
    names: Collection[str]

    def tensor(self, name: str, *shape: int) -> NDArray[Any]: ...

    def page_out(self) -> None: ...


class Weights:
    def __init__(self, model: str, paths: Sequence[Path], types: dict[str, Any] = _ALL_FLOATS) -> None:
        self.model = model
        self.paths = paths
        self._types = types
        self._stored: dict[str, _Stored] = {}
        for path in paths:
            self._stored |= _read(path)
        self.names: Collection[str] = self._stored.keys()
        self._files = {stored.buffer for stored in self._stored.values() if isinstance(stored.buffer, mmap.mmap)}

    def tensor(self, name: str, *shape: int, types: dict[str, Any] | None = None) -> NDArray[Any]:
        """The named tensor, which must have the shape, if one is given. uint16 stands for bfloat16."""
        types = types or self._types
        if name not in self._stored:
            raise TokenseamError(f"the weights of {self.model} lack {name}: export or download the model again")
        stored = self._stored[name]
        if shape and stored.shape != shape:
            raise TokenseamError(
                f"{name} in {self.model} has shape {list(stored.shape)}, but config.json implies {list(shape)}: "
                "use the config that was saved with these weights"
            )
        if stored.dtype not in types:
            raise TokenseamError(f"{name} in {self.model} is stored as {stored.dtype}: use 16- or 32-bit weights")
        return np.ndarray(stored.shape, types[stored.dtype], stored.buffer, stored.offset)

    def page_out(self) -> None:
        """Give back the memory of the pages read so far. Those that are needed again come back from the file."""
        page_out(self._files)


def page_out(files: Iterable[mmap.mmap]) -> None:
    if hasattr(mmap, "MADV_DONTNEED"):
        for file in files:
            file.madvise(mmap.MADV_DONTNEED)


def as_float32(tensor: NDArray[Any]) -> NDArray[np.float32]:
    if tensor.dtype == np.uint16:
        return (tensor.astype(np.uint32) << 16).view(np.float32)
    return tensor.astype(np.float32)


def as_bfloat16(tensor: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Rounded to the nearest, and to even on a tie."""
    bits = tensor.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def has_weights(checkpoint: Checkpoint) -> bool:
    return any(checkpoint.files & {name, f"{name}.index.json"} for name in MODEL_FILES)


def weight_paths(checkpoint: Checkpoint, names: Sequence[str] = MODEL_FILES) -> list[Path]:
    """The files of one set of weights, fetched."""
    paths = _fetched(checkpoint, names)
    for path in paths:
        with _explained(path):
            refuse_lfs_pointer(path, "the weights")
        if path.suffix == ".safetensors":
            check_safetensors_tail(path)
    return paths


def _fetched(checkpoint: Checkpoint, names: Sequence[str]) -> list[Path]:
    for name in names:
        if name in checkpoint.files:
            return [checkpoint.path(name)]
        if (index := f"{name}.index.json") in checkpoint.files:
            weight_map = checkpoint.config(index).get("weight_map")
            if not isinstance(weight_map, dict) or not weight_map:
                raise TokenseamError(f"{index} of {checkpoint.name} has no weight_map: restore the file")
            return [checkpoint.path(shard) for shard in sorted(set(map(str, weight_map.values())))]
    others = sorted(file for file in checkpoint.files if file.endswith(".safetensors"))
    way_out = f"restore the index, or rename {others[0]} if it is whole" if others else "give a model that has one"
    raise TokenseamError(f"{checkpoint.name} has no {' or '.join(names)}, whole or with an index: {way_out}")


def _read(path: Path) -> dict[str, _Stored]:
    with _explained(path), path.open("rb") as opened:
        return _unpickle(path) if path.suffix == ".bin" else _map(path, opened.fileno())


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TokenseamError(f"cannot read {path}: {error.strerror or first_line(error)}") from error


def _map(path: Path, descriptor: int) -> dict[str, _Stored]:
    # The library checks the header against the file's size, but hands out neither offsets nor bfloat16 arrays.
    try:
        with safe_open(path, "numpy"):
            # A private mapping, because OpenVINO shares only writable arrays.
            file = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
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


def _unpickle(path: Path) -> dict[str, _Stored]:
    torch = import_extra("torch", "torch", f"{path.name}, which is pickled,")
    try:
        # Files from before torch 1.6 are no archives, and cannot be mapped.
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {
            name: _Stored(
                tensor.detach().contiguous().view(-1).view(torch.uint8).numpy(),
                0,
                _TORCH_NAMES.get(str(tensor.dtype), str(tensor.dtype)),
                tuple(tensor.shape),
            )
            for name, tensor in tensors.items()
        }
    except Exception as error:  # Unpickling raises almost anything.
        raise TokenseamError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}): "
            "download it again, or use a copy in safetensors"
        ) from error
