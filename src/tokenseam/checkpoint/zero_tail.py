"""Notices a file of weights whose end was never written.

A downloader that reserves the whole file first leaves zeros there when it breaks off, and the file still loads. A sound
file may end in zeros too: a bias, rows that pad a vocabulary, or a matrix that was never trained. But those begin with
a row, and take up at most one whole matrix.
"""

import json
import logging
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tokenseam.checkpoint.gguf_header import Header

log = logging.getLogger(__name__)

_BY_CHANCE = 64
"""Trained weights do not end in so many zero bytes by chance."""
_ONE_NUMBER = 8
_CHUNK = 2**20


class _Tensor(NamedTuple):
    start: int
    end: int
    rows: int
    name: str


def check_safetensors_tail(path: Path) -> None:
    # Whatever else is wrong with the file is for its reader to explain.
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if _zeros_begin(file, size - _BY_CHANCE, size) == size - _BY_CHANCE:
            file.seek(0)
            start = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(start, size) - 8))
            header.pop("__metadata__", None)
            tensors = []
            for name, entry in header.items():
                first, last = entry["data_offsets"]
                # Masks and tables of indices may hold anything.
                if entry["dtype"].startswith(("F", "BF")):
                    tensors.append(_Tensor(start + first, start + last, math.prod(entry["shape"][:-1]), name))
            _check(path, file, tensors)


def check_gguf_tails(header: Header) -> None:
    by_path: dict[Path, list[_Tensor]] = {}
    for name, each in header.tensors.items():
        if each.size:
            tensor = _Tensor(each.offset, each.offset + each.size, math.prod(each.shape[1:]), name)
            by_path.setdefault(each.path, []).append(tensor)
    for path, tensors in by_path.items():
        with path.open("rb") as file:
            _check(path, file, tensors)


def _check(path: Path, file: BinaryIO, tensors: Iterable[_Tensor]) -> None:
    blank: list[_Tensor] = []
    for tensor in sorted((each for each in tensors if each.end > each.start), reverse=True):
        begin = _zeros_begin(file, tensor.start, tensor.end)
        if begin > tensor.start:
            if _is_cut(file, tensor, begin, blank):
                _warn_once(path, tensor.name)
            return
        blank.append(tensor)
        if sum(each.rows > 1 for each in blank) > 1:
            _warn_once(path, tensor.name)
            return


def _is_cut(file: BinaryIO, tensor: _Tensor, begin: int, blank: list[_Tensor]) -> bool:
    """Whether zeros that begin inside this tensor, and fill the `blank` ones after it, were not meant."""
    zeros, row = tensor.end - begin, (tensor.end - tensor.start) // tensor.rows
    if zeros < _ONE_NUMBER or tensor.name.endswith("bias"):
        return False
    # Where columns are padded, the row before ends in zeros as well.
    before, rest_of_row = begin - row, zeros % row
    is_padded = before >= tensor.start and _zeros_begin(file, before, before + rest_of_row) == before
    if rest_of_row >= _ONE_NUMBER and is_padded:
        return False
    return rest_of_row >= _BY_CHANCE or any(not each.name.endswith("bias") for each in blank)


def _zeros_begin(file: BinaryIO, start: int, end: int) -> int:
    """Where the zeros begin that reach to `end`, or `start` if that is later. Without any, it reads a few bytes."""
    step = _BY_CHANCE
    while end > start:
        first = max(start, end - step)
        file.seek(first)
        if (data := file.read(end - first)) != bytes(len(data)):
            return first + len(data.rstrip(b"\0"))
        end, step = first, _CHUNK
    return start


@lru_cache(maxsize=256)
def _warn_once(path: Path, tensor: str) -> None:
    log.warning(
        "%s ends in zeros, which reach back to %r, as after a broken download. Delete it and download it again.",
        path,
        tensor[:80],
    )
