"""Whether a GGUF file is long enough for the tensors that its header lists. No weights are read."""

import math
import mmap
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tokenseam.checkpoint.gguf_header import _Reader, read_header
from tokenseam.errors import TokenseamError

_ALIGNMENT = 32


class _Tensor(NamedTuple):
    offset: int
    kind: int
    size: int


def require_whole(path: Path) -> None:
    """A download that broke off after the header has a sound vocabulary, and must not pass for a sound model."""
    header = read_header(path)
    if not header.shapes:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        reader, tensors = _Reader(data, ">" if data[4:5] == b"\0" else "<"), []
        _, count, entries = reader.numbers("IQQ")
        for _ in range(entries):
            reader.strings(1)
            reader.values(reader.numbers("I")[0], 1)
        for _ in range(count):
            reader.strings(1)
            *shape, kind, offset = reader.numbers(f"{reader.numbers('I')[0]}QIQ")
            tensors.append(_Tensor(offset, kind, math.prod(shape)))
        held = len(data) - reader._position
    alignment = header.metadata.get("general.alignment")
    needed = _least_bytes(sorted(tensors), alignment if type(alignment) is int else _ALIGNMENT)
    if held < needed:
        raise TokenseamError(
            f"{path} is not a whole GGUF file (at least {needed - held:,} bytes are missing): download it again"
        )


def _least_bytes(tensors: list[_Tensor], alignment: int) -> int:
    """Tensors follow each other, so those of the last one's type show how much room it takes, whatever the type."""
    last = tensors[-1]
    like = [(after.offset - each.offset, each.size) for each, after in pairwise(tensors) if each.kind == last.kind]
    sizes = [(room - alignment) * last.size // size for room, size in like if size]
    return last.offset + max([last.size // 8, *sizes])
