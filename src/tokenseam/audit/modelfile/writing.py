"""The text of a Modelfile: the GGUF file, its chat format, its stops and its window."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.modelfile.chat_format import (
    EDGE,
    PADDED,
    ChatFormat,
    NoModelfileError,
    learn_format,
    roles_that_differ,
)
from tokenseam.audit.modelfile.go_template import go_template
from tokenseam.audit.probes import Finding
from tokenseam.checkpoint.gguf_header import read_header
from tokenseam.checkpoint.gguf_names import shards
from tokenseam.text.formats.gguf_vocabulary import gguf_vocabulary
from tokenseam.text.replies.format import reply_format

# Ollama sets aside the memory for a whole window at once.
_LONGEST_WINDOW = 2**15


def modelfile(model: CheckedModel) -> str:
    file = model.gguf_file
    if file is None:
        raise NoModelfileError("only its vocabulary is in that file", "name the GGUF file as the model")
    if len(shards(file)) > 1:
        raise NoModelfileError("Ollama reads no shards", "join them with llama-gguf-split --merge")
    if not model.codec.chat_template_origin and not model.template_error:
        raise NoModelfileError("it has no chat template", "give the one that it was trained on with --chat-template")
    if not model.stop_ids:
        raise NoModelfileError("it names no stop token", "give one with --eos-token")
    format, path = learn_format(model), model.files.model.path(file)
    notes = ["Make the model with: ollama create NAME -f Modelfile", *_differences(model, format)]

    # Ollama adds BOS to every prompt if the file asks for one, whatever the template writes.
    vocabulary = model.files.vocabulary if model.files.vocabulary_file == file else gguf_vocabulary(path)
    if bos := b"".join(vocabulary.token_bytes[token] for token in vocabulary.prefix_ids).decode(errors="replace"):
        unprefixed = _without_prefix(format, bos)
        if unprefixed == format:
            notes.append("Ollama starts each chat with BOS, which the file asks for and its template does not write.")
        format = unprefixed

    is_local = model.files.model.commit is None
    if not is_local:
        notes.append("Download the GGUF file into this folder first.")
    parameters = [f"stop {_quoted(model.files.spelling_of(token), 'a stop token')}" for token in model.stop_ids]
    metadata = read_header(path).metadata
    window = metadata.get(f"{metadata.get('general.architecture')}.context_length")
    if type(window) is int and window > 0:
        parameters.append(f"num_ctx {min(window, _LONGEST_WINDOW)}")
        if window > _LONGEST_WINDOW:
            notes.append(f"Ollama silently cuts what exceeds num_ctx. Raise it up to {window}, if memory allows.")
    lines = [
        *(f"# {note}" for note in notes),
        f"FROM {_quoted(str(path.absolute()) if is_local else f'./{PurePath(file).name}', 'its path')}",
        f'TEMPLATE """{go_template(format)}"""',
        *(f"PARAMETER {each}" for each in parameters),
    ]
    return "\n".join(lines) + "\n"


def mends(model: CheckedModel, finding: Finding) -> bool:
    """Whether a fault of the file is gone in Ollama, where the Modelfile lists every stop and leaves BOS to it."""
    if finding.code == "eos-end-of-turn":
        return model.end_of_turn is not None
    return finding.code == "eos-conflict" or (finding.code, finding.severity) == ("bos-doubled", "warning")


def _differences(model: CheckedModel, format: ChatFormat) -> Iterator[str]:
    """What the Jinja template does and the Modelfile's does not."""
    if not model.why_no_encoder and reply_format(model.codec, with_tools=True).shows_tools:
        yield "Tools are left out, so Ollama refuses requests that have them."
    if roles := roles_that_differ(format, model, PADDED):
        yield f"Blanks around {' and '.join(roles)} messages are not trimmed as the Jinja template trims them."
    if roles_that_differ(format, model, "<think>\na\n</think>\n\nb"):
        yield "The Jinja template rewrites reasoning in an earlier answer. This one does not: send answers without it."


def _without_prefix(format: ChatFormat, prefix: str) -> ChatFormat:
    texts = dict(format.texts)
    for place, pieces in format.texts.items():
        if place.before == EDGE and pieces and isinstance(pieces[0], str):
            texts[place] = (pieces[0].removeprefix(prefix), *pieces[1:])
    return replace(format, texts=texts)


def _quoted(value: str, what: str) -> str:
    """A Modelfile has no escapes, and Ollama drops the characters of a value that are not printable."""
    if not value or '"' in value or not value.isprintable():
        raise NoModelfileError(
            f"{what}, {value!r:.200}, is empty or holds a quote or a character that is not printable",
            "a Modelfile has no way to spell that",
        )
    return f'"{value}"'
