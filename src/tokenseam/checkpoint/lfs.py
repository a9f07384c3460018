"""A clone made without Git LFS holds a few lines of text in place of each large file."""

from pathlib import Path

from tokenseam.errors import TokenseamError

_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, wanted: str) -> None:
    with path.open("rb") as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise TokenseamError(f"{path} is a Git LFS pointer, not {wanted}: run git lfs pull")
