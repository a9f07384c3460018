"""What the name of a GGUF file tells."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_SHARD = re.compile(r"(.*)-(\d{5})(-of-(\d{5})\.gguf)", re.IGNORECASE)
# Projectors, drafts for speculation, importance matrices and macOS's hidden files lie beside a model.
_NOT_A_MODEL = re.compile(
    r"mmproj[^/]*$|(^|/)(mtp|dflash|dspark|eagle3)-[^/]*$|(^|/)imatrix[-_.][^/]*$|(^|/)\.", re.IGNORECASE
)
# A name that ends so is an importance matrix, unless it has a quantized type and so is a model made with one.
_MATRIX = re.compile(r"(^|/)((?![-_.]I?Q\d)[^/])*[-_.]imatrix\.gguf$", re.IGNORECASE)
USUAL_TAG = "Q4_K_M"


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def is_gguf_model(file: str) -> bool:
    """Of a split model, only the first shard counts, since only it holds the metadata."""
    found = _SHARD.fullmatch(file)
    is_first = not found or int(found[2]) == 1
    return is_gguf(file) and is_first and not _NOT_A_MODEL.search(file) and not _MATRIX.search(file)


def shards(file: str) -> list[str]:
    """All the files of a split model, given any of them. Any other file stands alone."""
    found = _SHARD.fullmatch(file)
    count = int(found[4]) if found else 0
    return [f"{found[1]}-{number:05}{found[3]}" for number in range(1, count + 1)] if found and count else [file]


def tagged(files: Iterable[str], tag: str) -> list[str]:
    """The models that a tag such as Q4_K_M or a file's name fits best. More than one means that it does not decide."""
    models, tag = sorted(filter(is_gguf_model, files)), tag.lower()
    if tag == "latest":
        return models if len(models) == 1 else tagged(models, USUAL_TAG)
    if named := [file for file in models if tag in (file.lower(), PurePosixPath(file).name.lower())]:
        return named
    # The tag is a whole word, so that F16 is not BF16 and Q4_K is not Q4_K_M. It may stand in the folder's name alone.
    word = re.compile(rf"(?:^|[-./]){re.escape(tag)}(?=[-./]|$)")
    in_name = {file: word.sub("", _stem(file)) for file in models if word.search(_stem(file))}
    rests = in_name or {file: _stem(file) for file in models if word.search(file.lower())}
    # Q4_K_M means the plain file, where UD-Q4_K_M or Q4_K_M-imat lies beside it.
    plain = [file for file, rest in rests.items() if all(_extends(other, rest) for other in rests.values())]
    # Some models are published both whole and split, side by side.
    is_one = len({(PurePosixPath(file).parent, _stem(file)) for file in plain}) == 1
    return plain[:1] if is_one else list(rests)


def _stem(file: str) -> str:
    """Without the folder, the shard's number and the suffix."""
    name = PurePosixPath(file).name.lower()
    return found[1] if (found := _SHARD.fullmatch(name)) else name.removesuffix(".gguf")


def _extends(name: str, start: str) -> bool:
    return re.match(rf"{re.escape(start)}([-.]|$)", name) is not None
