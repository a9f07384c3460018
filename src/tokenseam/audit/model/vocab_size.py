"""Finds ids that the model has no embedding for. Spare rows in the embedding table are fine."""

import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.differences import counted
from tokenseam.audit.probes import Evidence, Finding, Findings, Skip, probe
from tokenseam.checkpoint.gguf_header import read_gguf
from tokenseam.checkpoint.gguf_metadata import own_gguf_file
from tokenseam.checkpoint.settings import text_settings
from tokenseam.errors import first_line

_EMBEDDINGS = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|token_embd)\.weight$")


@probe("vocab-size", "the embedding table")
def vocab_size(model: CheckedModel) -> Findings:
    rows, origin = _stored_rows(model) or _declared_rows(model)
    table = model.codec.table.token_bytes
    if beyond := [token for token in range(rows, len(table)) if table[token]]:
        yield Finding(
            "error",
            f"The vocabulary has {counted(len(beyond), 'id')} beyond the {rows:,} rows of the embedding table (by "
            f"{origin}). A prompt that holds one fails, or takes the server down.",
            Evidence(repr(model.files.spelling_of(beyond[0])), f"an id below {rows}", model.tokens(beyond[:1])),
            f"Use the tokenizer that was saved with these weights, or call resize_token_embeddings({len(table)}) and "
            "train the new rows.",
        )


def _stored_rows(model: CheckedModel) -> tuple[int, str] | None:
    """The embedding table's rows and their source, from the headers of weights that are already on disk."""
    if file := own_gguf_file(model.files.model):
        tensors = read_gguf(model.files.model, file).tensors
        shapes = (tensors[name].shape for name in filter(_EMBEDDINGS.search, tensors))
        return next(((shape[-1], file) for shape in shapes if shape), None)
    for path in sorted(Path(model.name).expanduser().glob("[!.]*.safetensors")):
        try:
            with safe_open(path, "numpy") as weights:
                for name in filter(_EMBEDDINGS.search, weights.keys()):
                    return weights.get_slice(name).get_shape()[0], path.name
        except (OSError, SafetensorError) as error:
            raise Skip(f"{path} cannot be read ({first_line(error)})") from error
    return None


def _declared_rows(model: CheckedModel) -> tuple[int, str]:
    rows = text_settings(model.files.model.config("config.json")).get("vocab_size")
    if type(rows) is int and rows > 0:
        return rows, "vocab_size in config.json"
    raise Skip("neither weights nor a config.json give its size")
