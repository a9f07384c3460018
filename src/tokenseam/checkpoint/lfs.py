"""A clone made without Git LFS holds a few lines of text in place of each large file."""

from pathlib import Path

from tokenseam.errors import TokenseamError

_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, wanted: str, data: bytes | None = None) -> None:
    """`data` is the file's start, where that has been read already."""
    if data is None:
        with path.open("rb") as file:
            data = file.read(len(_POINTER))
    if data.startswith(_POINTER):
        raise TokenseamError(f"{path} is a Git LFS pointer, not {wanted}: run git lfs pull")
