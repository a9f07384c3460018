"""Reads the tokens in a GGUF file's metadata, which are all that decoding needs."""

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import repeat, zip_longest
from typing import Any, NamedTuple

from tokenseam.errors import TokenseamError
from tokenseam.text.formats.vocabulary import Vocabulary, byte_level_bytes, spaced_bytes

SPELLED_KINDS = ("llama", "gpt2", "gemma4")
# What converters call the rows of an embedding table that lie beyond the vocabulary.
PADDING = re.compile(r"\[PAD\d+\]|<dummy\d+>")


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GgufTokens(NamedTuple):
    pieces: Sequence[str]
    token_bytes: Sequence[bytes]
    markers: dict[str, int]
    special_ids: frozenset[int]


def read_tokens(file: str, metadata: Mapping[str, Any]) -> GgufTokens:
    pieces = metadata.get("ggml.tokens", [])
    if not isinstance(pieces, list) or not all(isinstance(piece, str) for piece in pieces[:1]):
        raise TokenseamError(f"the tokens of {file} are not a list of texts: convert the model again")
    types = metadata.get("ggml.token_type") or [_Type.NORMAL] * len(pieces)
    if not isinstance(types, list) or len(types) != len(pieces):
        raise TokenseamError(f"{file} does not give a type for each of its tokens: convert the model again")
    # Some vocabularies with merges are spelled as SentencePiece's are.
    has_space_mark = "▁" in pieces and types[pieces.index("▁")] == _Type.NORMAL
    if metadata.get("ggml.model") == "gpt2" and not has_space_mark:
        token_bytes = list(map(byte_level_bytes, pieces))
    else:
        token_bytes = list(map(spaced_bytes, pieces, repeat(True)))
    markers, special_ids, normal = {}, set(), int(_Type.NORMAL)
    for token in [token for token, token_type in enumerate(types) if token_type != normal]:
        piece, token_type = pieces[token], types[token]
        if token_type in (_Type.CONTROL, _Type.UNKNOWN, _Type.USER_DEFINED):
            markers[piece], token_bytes[token] = token, piece.encode()
            if token_type != _Type.USER_DEFINED:
                special_ids.add(token)
        elif token_type == _Type.UNUSED and PADDING.fullmatch(piece):
            token_bytes[token] = b""
    return GgufTokens(pieces, token_bytes, markers, frozenset(special_ids))


def check_fit(vocabulary: Vocabulary, origin: str, file: str, metadata: Mapping[str, Any]) -> None:
    """Refuse a vocabulary from elsewhere whose ids do not mean what those of the model's GGUF file do."""
    own, added = read_tokens(file, metadata), set(vocabulary.markers.values())
    is_spelled = metadata.get("ggml.model") in SPELLED_KINDS
    rows = zip_longest(own.pieces, own.token_bytes, vocabulary.token_bytes) if own.pieces else ()
    for token, (piece, ours, theirs) in enumerate(rows):
        if ours == theirs or (piece and not is_spelled and not (piece.isascii() and piece.isalnum())):
            continue
        if piece is None or PADDING.fullmatch(piece):
            # A tokenizer may add tokens that the weights never got, such as one for images.
            fits = not theirs or token in added
        else:
            # Converters rewrite the spaces in added tokens, and lose those that are part of a character.
            fits = token in added and ("\ufffd" in piece or _plain(ours) == _plain(theirs))
        if not fits:
            raise TokenseamError(
                f"{origin} does not fit {file}: id {token} is {theirs or None!r:.60} there and {ours or None!r:.60} "
                "in the file. Give --tokenizer the model that the file was made from, or name the file alone"
            )


def _plain(data: bytes) -> bytes:
    return data.replace("▁".encode(), b" ")
