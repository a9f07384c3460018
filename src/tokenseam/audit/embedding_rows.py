"""The size of a model's embedding table, from its configs and from the headers of weights that are already on disk."""

import re
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.probes import Abort, Skip
from tokenseam.checkpoint.gguf_header import read_gguf
from tokenseam.checkpoint.lora import ADAPTER_CONFIG
from tokenseam.checkpoint.settings import text_settings
from tokenseam.errors import first_line

# PEFT puts its wrappers between a module's name and its weight. Its LoRA factor has a column for each token.
_TABLE = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|token_embd)"
    r"(\.(base_layer|modules_to_save|token_adapter|default))*\.(weight|(?P<transposed>lora_embedding_A))$"
)
# Trainers and converters round the number of rows up to a multiple of one of these.
_MULTIPLES = [2**power for power in range(3, 11)]


class TableSize(NamedTuple):
    size: int
    origin: str


def embedding_rows(model: CheckedModel) -> TableSize:
    return stored_rows(model) or declared_rows(model)


def stored_rows(model: CheckedModel) -> TableSize | None:
    """For an adapter, these are the rows that it was trained with, if it saved them."""
    if file := model.gguf_file:
        tensors = read_gguf(model.files.model, file).tensors
        shapes = (tensors[name].shape for name in filter(_TABLE.search, tensors))
        return next((TableSize(shape[-1], file) for shape in shapes if shape), None)
    for path in sorted(Path(model.name).expanduser().glob("[!.]*.safetensors")):
        try:
            with safe_open(path, "numpy") as weights:
                for found in filter(None, map(_TABLE.search, weights.keys())):
                    if shape := weights.get_slice(found.string).get_shape():
                        return TableSize(shape[-1 if found["transposed"] else 0], path.name)
        except (OSError, SafetensorError) as error:
            raise Skip(f"{path} cannot be read ({first_line(error)})") from error
    return None


def declared_rows(model: CheckedModel) -> TableSize:
    """For an adapter, these are the rows of its base."""
    rows = text_settings(model.files.model.config("config.json")).get("vocab_size")
    if type(rows) is int and rows > 0:
        return TableSize(rows, "vocab_size in config.json")
    raise Skip("neither weights nor a config.json give the size of the embedding table")


def trained_ids(model: CheckedModel) -> set[int]:
    """The single rows that an adapter trains. PEFT lists them for the embedding table, or for each of some modules."""
    given = model.files.model.config(ADAPTER_CONFIG).get("trainable_token_indices")
    lists = list(given.values()) if isinstance(given, dict) else [given or []]
    if not all(isinstance(each, list) and all(type(token) is int and token >= 0 for token in each) for each in lists):
        raise Abort(f"trainable_token_indices in {ADAPTER_CONFIG} of {model.name} is no list of ids: restore the file")
    return {token for each in lists for token in each}


def lost_rows(model: CheckedModel, rows: int, original_rows: int) -> range:
    """The rows of a resized table that lie beyond the vocabulary, unless they only round its size up."""
    table = model.codec.table.token_bytes
    size = next((token + 1 for token in reversed(range(len(table))) if table[token]), 0)
    is_padded = any(rows == each + -each % multiple for multiple in _MULTIPLES for each in (size, original_rows))
    return range(0) if rows == original_rows or is_padded else range(size, rows)
