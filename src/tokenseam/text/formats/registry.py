"""Which vocabulary files a model has, and what loads each. A new format is a loader and a row in `FORMATS`."""

import importlib
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.lfs import refuse_lfs_pointer
from tokenseam.errors import TokenseamError, first_line
from tokenseam.text.formats.config import TokenizerConfig
from tokenseam.text.formats.vocabulary import Vocabulary


@dataclass(frozen=True)
class FileFormat:
    name: str
    file_name: str
    """A pattern for the whole name."""
    loader: str
    """`module.function` in this package, imported on use so that a model pays for its own library only."""
    start: bytes = b""
    """A pattern for the first bytes, where two formats share a file name."""


# The earlier row wins where a model has several.
FORMATS = (
    FileFormat("tokenizers", r"tokenizer\.json", "tokenizer_json.load_tokenizer_json"),
    FileFormat("Tekken", r".*tekken.*\.json", "mistral.load_tekken"),
    FileFormat("Mistral SentencePiece", r".*\.model\.v\d+(m\d+)?", "mistral.load_versioned_sentencepiece"),
    FileFormat("tiktoken", r".*\.tiktoken", "tiktoken_ranks.load_tiktoken"),
    FileFormat("tiktoken", r".*\.model", "tiktoken_ranks.load_tiktoken", start=rb"(\xef\xbb\xbf)?[\w+/=]+ \d+\r?\n"),
    FileFormat("SentencePiece", r".*\.model", "sentencepiece_model.load_sentencepiece"),
    FileFormat("vocab.json with merges.txt", r"vocab\.json", "tokenizer_json.load_vocab_and_merges"),
)


def vocabulary_files(source: Checkpoint) -> list[str]:
    """A model's vocabulary files in order of preference: those in its top folder first, then by format."""
    ranks = {
        file: (file.count("/"), min(rows), not PurePosixPath(file).name.startswith("tokenizer"), file)
        for file in source.files
        if (rows := [FORMATS.index(row) for row in _formats_by_name(file)]) and not file.startswith(".")
    }
    return sorted(ranks, key=ranks.__getitem__)


def load_vocabulary(source: Checkpoint, file: str, config: TokenizerConfig) -> tuple[FileFormat, Vocabulary]:
    path = source.path(file)
    try:
        refuse_lfs_pointer(path, "the vocabulary")
        with path.open("rb") as opened:
            start = opened.read(256)
        # A file that the user names may be a tokenizer.json under any name.
        chosen = next((row for row in _formats_by_name(file) if re.match(row.start, start)), FORMATS[0])
        module, function = chosen.loader.split(".")
        return chosen, getattr(importlib.import_module(f"{__package__}.{module}"), function)(source, file, config)
    except TokenseamError:
        raise
    except Exception as error:  # The libraries raise plain Exception, AssertionError and protobuf's own.
        raise TokenseamError(
            f"cannot use {path} as a vocabulary ({first_line(error)}): restore it, or name another with --tokenizer"
        ) from error


def _formats_by_name(file: str) -> list[FileFormat]:
    return [row for row in FORMATS if re.fullmatch(row.file_name, PurePosixPath(file).name)]
