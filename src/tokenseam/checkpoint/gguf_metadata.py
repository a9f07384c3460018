"""Which of a checkpoint's GGUF files is the model, and what it says about its tokenizer."""

from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_header import read_header
from tokenseam.checkpoint.gguf_names import USUAL_TAG, is_gguf, is_gguf_model, shards, tagged
from tokenseam.errors import TokenseamError


def gguf_files(checkpoint: Checkpoint) -> list[str]:
    """A file that the user names is taken for a model, whatever it is called."""
    named = shards(PurePath(checkpoint.name).name)
    by_name = {PurePath(file).name: file for file in checkpoint.files}
    if is_gguf(checkpoint.name) and named[0] in by_name and by_name.keys() <= set(named):
        return [by_name[named[0]]]
    return sorted(filter(is_gguf_model, checkpoint.files))


def own_gguf_file(checkpoint: Checkpoint) -> str | None:
    """The GGUF file that speaks for the model. One that lies beside other weights is only an export of them."""
    files = gguf_files(checkpoint)
    is_spare = any(file.endswith((".safetensors", "model.bin", "model.bin.index.json")) for file in checkpoint.files)
    return files[0] if len(files) == 1 and not is_spare else None


def require_gguf_file(checkpoint: Checkpoint) -> str:
    if file := own_gguf_file(checkpoint):
        return file
    name, files = checkpoint.name, gguf_files(checkpoint)
    if not files:
        raise TokenseamError(f"{name} holds no GGUF model, or lacks its first shard: name a .gguf file or its folder")
    held = f"{len(files)} GGUF files" if len(files) > 1 else "other weights beside its GGUF file"
    usual = tagged(files, USUAL_TAG)
    example = f":{USUAL_TAG}" if checkpoint.commit and len(usual) == 1 else f"/{(usual or files)[0]}"
    raise TokenseamError(f"{name} holds {held}: name one, such as {name.rstrip('/')}{example}")


def read_gguf_metadata(checkpoint: Checkpoint, file: str, prefix: str = "tokenizer.") -> dict[str, Any]:
    """The values under a prefix. Merges and scores, which only an encoder needs and which are large, are left."""
    values = under_prefix(read_header(checkpoint.path(file)).metadata, prefix)
    return {key: value for key, value in values.items() if not key.endswith((".merges", ".scores"))}


def under_prefix(metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def check_tokens_differ(file: str, tokens: object) -> None:
    """A repeated token has no one id, and llama.cpp aborts the process over it. Empty ones are never encoded to."""
    counts = Counter(token for token in tokens if token and isinstance(token, str)) if isinstance(tokens, list) else {}
    if repeated := next((token for token, count in counts.items() if count > 1), None):
        raise TokenseamError(f"{file} lists the token {repeated!r:.60} twice: convert the model again")
