"""What every vocabulary format provides, and the spellings of pieces that several share."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenseam.text.markers import Markers, Part

PartsEncoder = Callable[[Sequence[Part]], list[int]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Vocabulary:
    token_bytes: Sequence[bytes]
    markers: Mapping[str, int]
    """The tokens that are matched whole: special, added and user-defined ones."""
    special_ids: frozenset[int]
    encode: Callable[[str], list[int]]
    """The library's ids for a text. A marker's spelling becomes its id, and no BOS or EOS is added."""
    parts_encoder: Callable[[frozenset[int], bool], PartsEncoder]
    """Makes an encoder for text and markers, given the ids barred from text and whether to add a dummy space."""
    dummy_space: bool = False
    prefix_ids: Sequence[int] = ()
    suffix_ids: Sequence[int] = ()
    named: Mapping[str, str] = field(default_factory=dict)
    """The `bos_token` and `eos_token` that the format itself defines, for where the configs name none."""
    end_ids: Sequence[int] = ()
    """The special ids that llama.cpp ends on in a GGUF file, or that the tokenizer's class ends on elsewhere."""
    mistral_tokenizer: Callable[[], Any] | None = None
    """For Mistral's own files, a function that opens them in mistral-common, which encodes their chats."""


def segmented_vocabulary(
    token_bytes: Sequence[bytes], specials: Mapping[str, int], encode_text: Callable[[str], list[int]], **rest: Any
) -> Vocabulary:
    """The vocabulary of a library that encodes plain text only, and so never yields a marker."""
    markers = Markers(specials)

    def parts_encoder(forbidden: frozenset[int], dummy_space: bool) -> PartsEncoder:
        allowed = markers.without(forbidden)
        return lambda parts: encode_parts(allowed.split_parts(parts))

    def encode_parts(parts: Iterable[Part]) -> list[int]:
        return [token for part in parts for token in (encode_text(part) if isinstance(part, str) else [part])]

    return Vocabulary(
        token_bytes=token_bytes,
        markers=specials,
        encode=lambda text: encode_parts(markers.split(text)),
        parts_encoder=parts_encoder,
        **rest,
    )


def by_id(spelled: Mapping[int, bytes]) -> list[bytes]:
    if not spelled or min(spelled) < 0 or max(spelled) > 2 * len(spelled) + 100_000:
        raise ValueError("its ids are missing, negative or far beyond its size")
    return [spelled.get(token, b"") for token in range(max(spelled) + 1)]


def single_ids(token_bytes: Sequence[bytes], forbidden: frozenset[int]) -> dict[bytes, int]:
    """The ids that are short enough to be one character or byte."""
    return {data: token for token, data in enumerate(token_bytes) if len(data) <= 4 and token not in forbidden}


def spelled_out(data: bytes, ids: Mapping[bytes, int]) -> list[int] | None:
    """An id for each character, or else for each of its bytes."""
    characters = [each.encode(errors="surrogateescape") for each in data.decode(errors="surrogateescape")]
    pieces = [piece for each in characters for piece in ([each] if each in ids else [bytes([b]) for b in each])]
    return [ids[piece] for piece in pieces] if all(piece in ids for piece in pieces) else None


_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_MOVED_BYTES = dict(enumerate((byte for byte in range(256) if byte not in _PRINTABLE), 256))
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


def byte_level_bytes(piece: str) -> bytes:
    """Undo GPT-2's alphabet, which writes each byte as one printable character."""
    # Most pieces take this quicker way.
    if (plain := piece.replace("Ġ", " ")).isascii():
        return plain.encode()
    try:
        return piece.translate(_MOVED_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def spaced_bytes(piece: str, byte_fallback: bool) -> bytes:
    """Undo SentencePiece's spelling: `▁` for a space, and `<0x0A>` for a byte."""
    if byte_fallback and len(piece) == 6 and _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()
