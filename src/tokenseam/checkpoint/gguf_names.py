"""What the name of a GGUF file tells."""

import re

_SHARD = re.compile(r"(.*)-\d{5}(-of-(\d{5})\.gguf)", re.IGNORECASE)
# Only the first shard holds metadata. Projectors, importance matrices and macOS's hidden files are no language models.
_NOT_A_MODEL = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$|mmproj[^/]*$|(^|[/.])imatrix\.gguf$|(^|/)\.", re.IGNORECASE)


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def is_gguf_model(file: str) -> bool:
    return is_gguf(file) and not _NOT_A_MODEL.search(file)


def shards(file: str) -> list[str]:
    """All the files of a split model, given any of them. Any other file stands alone."""
    found = _SHARD.fullmatch(file)
    count = int(found[3]) if found else 0
    return [f"{found[1]}-{number:05}{found[2]}" for number in range(1, count + 1)] if found and count else [file]
