"""Mistral's own files: Tekken, run by mistral-common, and SentencePiece with a version in its name."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.errors import TokenseamError, first_line, import_extra
from tokenseam.text.formats.config import TokenizerConfig
from tokenseam.text.formats.vocabulary import Vocabulary, segmented_vocabulary


def load_tekken(source: Checkpoint, file: str, config: TokenizerConfig) -> Vocabulary:
    opened = _open(source, file)
    tekken = opened.instruct_tokenizer.tokenizer
    specials = {tekken.id_to_piece(token): token for token in range(tekken.num_special_tokens)}
    ordinary = [tekken.id_to_byte_piece(token) for token in range(tekken.num_special_tokens, tekken.n_words)]
    return segmented_vocabulary(
        [*(spelling.encode() for spelling in specials), *ordinary],
        specials,
        partial(tekken.encode, bos=False, eos=False),
        special_ids=frozenset(specials.values()),
        prefix_ids=[tekken.bos_id],
        named={"bos_token": tekken.id_to_piece(tekken.bos_id), "eos_token": tekken.id_to_piece(tekken.eos_id)},
        mistral_tokenizer=lambda: opened,
    )


def load_versioned_sentencepiece(source: Checkpoint, file: str, config: TokenizerConfig) -> Vocabulary:
    from tokenseam.text.formats.sentencepiece_model import load_sentencepiece

    # mistral-common encodes each stretch of text alone, whatever a config for another library says.
    config = replace(config, options={}, added={})
    vocabulary = load_sentencepiece(source, file, config, adds_bos=True)
    return replace(vocabulary, mistral_tokenizer=cache(partial(_open, source, file)))


def _open(source: Checkpoint, file: str) -> Any:
    library = import_extra("mistral_common.tokens.tokenizers.mistral", "mistral", file)
    path = source.path(file)
    try:
        return library.MistralTokenizer.from_file(path)
    except Exception as error:  # It raises AssertionError, KeyError and its own.
        raise TokenseamError(
            f"mistral-common cannot use {path} ({first_line(error)}): restore it, or name another with --tokenizer"
        ) from error
