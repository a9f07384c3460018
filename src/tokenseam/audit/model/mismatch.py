"""A model's vocabulary files, and the tokens that its configs list, must agree."""

import re
from collections.abc import Iterator
from pathlib import Path

from tokenseam.audit.checked_model import CheckedModel, open_checked_model
from tokenseam.audit.corpus import TEXTS
from tokenseam.audit.differences import counted, encoding_difference, respelled_ids, spelling_difference
from tokenseam.audit.probes import Evidence, Finding, Findings, Severity, Skip, probe
from tokenseam.checkpoint.gguf_names import is_gguf_model
from tokenseam.errors import TokenseamError
from tokenseam.text.formats.registry import vocabulary_files
from tokenseam.text.model_files import check_vocabulary_fits, read_model_files

# These formats do not say how text is split into words, so they are compared on single words only.
_WITHOUT_SPLIT = ("vocab.json with merges.txt", "tiktoken")
_WORDS = [f"a {word}" for text in TEXTS for word in re.findall(r"\b[a-z]{2,}\b", text)]
_TIDY = [" ".join(text.split()) for text in TEXTS]


@probe("tokenizer-mismatch", "the other vocabulary files")
def other_files(model: CheckedModel) -> Findings:
    source = model.files.source
    # Subfolders besides original/ are left out, since they hold such things as earlier checkpoints.
    files = [file for file in vocabulary_files(source) if "/" not in file.removeprefix("original/")]
    conversions = {
        path.name: path for path in sorted(Path(source.name).expanduser().glob("*")) if is_gguf_model(path.name)
    }
    for file in [*files, *conversions]:
        if file != model.files.vocabulary_file:
            try:
                is_own = file not in conversions
                other = (
                    CheckedModel(read_model_files(source, file))
                    if is_own
                    else open_checked_model(str(conversions[file]))
                )
                difference = next(_differences(model, other), None)
            except TokenseamError as error:
                yield Skip(str(error))
                continue
            if difference:
                severity, how, evidence = difference
                yield Finding(
                    severity,
                    f"{model.files.vocabulary_file} and {file} {how}. Engines and converters differ in which they "
                    "read, so some give the model the wrong ids.",
                    evidence,
                    "Keep the one that the model was trained with, and delete the other or make it again from that.",
                )


@probe("tokenizer-mismatch", "the added tokens in the configs")
def added_tokens(model: CheckedModel) -> Findings:
    files = model.files
    wrong = {
        token: entry.content
        for token, entry in files.config.added.items()
        if files.vocabulary.markers.get(entry.content) != token
        and not (files.is_id(token) and files.spelling_of(token) == entry.content.replace("▁", " "))
    }
    for token, content in list(wrong.items())[:1]:
        yield Finding(
            "error",
            f"The configs list {counted(len(wrong), 'added token')} that {files.vocabulary_file} lacks or has under "
            "another id. transformers goes by the configs and other engines by the file, so their ids differ.",
            Evidence(repr(content), f"the id {token}", model.tokens_of(content)),
            "Save the tokenizer again from the run that added the tokens, with save_pretrained.",
        )


@probe("tokenizer-mismatch", "the GGUF file's own tokens")
def given_tokenizer(model: CheckedModel) -> Findings:
    """With --tokenizer, all other probes of the vocabulary see the given one."""
    try:
        check_vocabulary_fits(model.files)
    except TokenseamError as error:
        yield Finding(
            "error",
            "The vocabulary that is given with --tokenizer is not the GGUF file's, so its ids mean other text there.",
            Evidence(model.files.vocabulary_file, "the tokens of the GGUF file", str(error).partition(". Give")[0]),
            "Give --tokenizer the model that the file was made from, or convert that model again.",
        )


def _differences(model: CheckedModel, other: CheckedModel) -> Iterator[tuple[Severity, str, Evidence]]:
    """How the two vocabularies differ, the most severe difference first."""
    ids = respelled_ids(model.codec.table.token_bytes, other.codec.table.token_bytes)
    # Ignore a piece such as `ü` that is an added token in one file and stands for one byte in the other.
    added = set(model.files.vocabulary.markers.values()) ^ set(other.files.vocabulary.markers.values())
    ids = [token for token in ids if token not in added or not _is_a_byte(token, model, other)]
    special = model.codec.table.special_ids | other.codec.table.special_ids
    if plain := [token for token in ids if token not in special]:
        yield "error", f"spell {counted(len(plain), 'id')} differently", spelling_difference(plain, model, other)
    is_whole = other.files.vocabulary_format not in _WITHOUT_SPLIT
    if evidence := encoding_difference(model, model.encode, other.encode, _TIDY if is_whole else _WORDS, other):
        yield "error", "encode text differently", evidence
    if is_whole and (evidence := encoding_difference(model, model.encode, other.encode, TEXTS, other)):
        yield "warning", "encode whitespace differently", evidence
    if ids:
        yield "warning", f"spell {counted(len(ids), 'special id')} differently", spelling_difference(ids, model, other)


def _is_a_byte(token: int, *models: CheckedModel) -> bool:
    return any(len(each.codec.table.bytes_of(token)) == 1 for each in models)
