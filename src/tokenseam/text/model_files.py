"""Everything that a model's files say about its text, read once."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenseam.checkpoint.files import Checkpoint, find_checkpoint, given_path
from tokenseam.checkpoint.gguf_metadata import gguf_files, own_gguf_file, read_gguf_metadata, require_gguf_file
from tokenseam.checkpoint.gguf_names import is_gguf
from tokenseam.checkpoint.rt_info import read_rt_info
from tokenseam.errors import TokenseamError
from tokenseam.params import Location
from tokenseam.text.formats.config import TokenizerConfig, read_tokenizer_config
from tokenseam.text.formats.gguf_tokens import check_fit
from tokenseam.text.formats.registry import load_vocabulary, vocabulary_files
from tokenseam.text.formats.vocabulary import Vocabulary

GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True, eq=False)
class ModelFiles:
    model: Checkpoint
    source: Checkpoint
    """Where the tokenizer's configs and templates lie: the model, unless the user names another tokenizer."""
    config: TokenizerConfig
    vocabulary: Vocabulary
    vocabulary_file: str
    vocabulary_format: str
    gguf: Mapping[str, Any]
    rt_info: Mapping[str, str]

    @cached_property
    def named(self) -> dict[str, str]:
        return {**self.vocabulary.named, **self.config.named}

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_generation_config(self.model) or read_generation_config(self.source)

    @cached_property
    def role_ids(self) -> tuple[int, ...]:
        """The ids that open the user's and the assistant's turn, where the model names them as Baichuan does."""
        ids: list[Any] = [self.generation_config.get(f"{role}_token_id") for role in ("user", "assistant")]
        return tuple(ids) if all(map(self.is_id, ids)) else ()

    def is_id(self, value: object) -> bool:
        return type(value) is int and 0 <= value < len(self.vocabulary.token_bytes)

    def id_of(self, spelling: str | None) -> int | None:
        """The one token that is spelled so, if there is one."""
        if not spelling:
            return None
        if spelling in self.vocabulary.markers:
            return self.vocabulary.markers[spelling]
        data, table = spelling.encode(errors="surrogatepass"), self.vocabulary.token_bytes
        # Search from the end, since SentencePiece lists its byte tokens before the pieces that encoding prefers.
        return next((token for token in reversed(range(len(table))) if table[token] == data), None)

    def spelling_of(self, token: int) -> str:
        return self.vocabulary.token_bytes[token].decode(errors="replace")


def read_generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The one reader of this file, which holds both special ids and sampling defaults."""
    return checkpoint.config(GENERATION_CONFIG)


def read_model_files(model: Checkpoint, tokenizer: Location | None = None) -> ModelFiles:
    """Read a model's text files. `tokenizer` is one of them, another vocabulary file, a folder or a Hub id."""
    if tokenizer is None and (path := _vocabulary_among_its_files(model)):
        model, tokenizer = find_checkpoint(path.parent), path.name
    source, holder, file = _choose_vocabulary(model, tokenizer)
    config = read_tokenizer_config(source)
    gguf_holder, gguf_file = (holder, file) if is_gguf(file) else (model, own_gguf_file(model))
    gguf = read_gguf_metadata(gguf_holder, gguf_file) if gguf_file else {}
    if is_gguf(file):
        from tokenseam.text.formats.gguf_vocabulary import gguf_vocabulary

        name, vocabulary = "GGUF", gguf_vocabulary(holder.path(file))
    else:
        chosen, vocabulary = load_vocabulary(holder, file, config)
        name = chosen.name
    return ModelFiles(model, source, config, vocabulary, file, name, gguf, read_rt_info(model) or read_rt_info(source))


def check_vocabulary_fits(files: ModelFiles) -> None:
    """Refuse a vocabulary from elsewhere that disagrees with the tokens in the model's GGUF file."""
    if file := own_gguf_file(files.model):
        own = read_gguf_metadata(files.model, file)
        if files.vocabulary_format != "GGUF" or own.get("ggml.tokens") != files.gguf["ggml.tokens"]:
            check_fit(files.vocabulary, files.vocabulary_file, file, own)


def _vocabulary_among_its_files(model: Checkpoint) -> Path | None:
    """The vocabulary file that the model was named by, if configs beside it decide BOS, EOS and the template."""
    path = Path(model.name).expanduser()
    is_named = vocabulary_files(model) == [path.name] and path.is_file()
    beside = ("tokenizer_config.json", "merges.txt")
    return path if is_named and any(path.with_name(file).is_file() for file in beside) else None


def _choose_vocabulary(model: Checkpoint, tokenizer: Location | None) -> tuple[Checkpoint, Checkpoint, str]:
    """Where the configs lie, where the vocabulary lies, and its file."""
    if tokenizer is not None:
        path = given_path(tokenizer, "tokenizer")
        if os.fspath(tokenizer) in model.files:
            return model, model, os.fspath(tokenizer)
        if path.is_file():
            folder = find_checkpoint(path.parent)
            return folder if "tokenizer_config.json" in folder.files else model, folder, path.name
    source = model if tokenizer is None else find_checkpoint(tokenizer)
    if files := vocabulary_files(source):
        return source, source, files[0]
    if gguf_files(source):
        return source, source, require_gguf_file(source)
    raise TokenseamError(
        f"{source.name} has no vocabulary (tokenizer.json, a SentencePiece, tiktoken or Tekken file, or vocab.json): "
        "name a model that has it with --tokenizer"
    )
