"""Reads a list of words to ban."""

from pathlib import Path

from tokenseam.checkpoint.files import read_text


def read_words(path: str | Path) -> list[str]:
    return [line.strip() for line in read_text(Path(path)).split("\n") if line.strip()]
