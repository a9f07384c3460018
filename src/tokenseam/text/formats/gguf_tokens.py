"""The tokens in a GGUF file's metadata. They give the table, and so decoding, but they do not encode."""

from collections.abc import Mapping
from typing import Any, NoReturn

from tokenseam.errors import TokenseamError
from tokenseam.text.formats.vocabulary import Vocabulary, byte_level_bytes, spaced_bytes


def gguf_vocabulary(file: str, metadata: Mapping[str, Any]) -> Vocabulary:
    from gguf import TokenType

    def refuse(*_: object) -> NoReturn:
        raise TokenseamError(f"text cannot be encoded from {file} alone: name the original model with --tokenizer")

    kind, pieces = metadata.get("ggml.model"), metadata.get("ggml.tokens")
    if kind not in ("llama", "gpt2") or not pieces:
        refuse()
    token_bytes, markers, special_ids = [], {}, set()
    types = metadata.get("ggml.token_type") or [TokenType.NORMAL] * len(pieces)
    if len(types) != len(pieces):
        raise TokenseamError(f"{file} has {len(pieces)} tokens and {len(types)} token types: convert the model again")
    for token, (piece, token_type) in enumerate(zip(pieces, types, strict=True)):
        if token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            markers[piece] = token
            token_bytes.append(piece.encode())
            if token_type != TokenType.USER_DEFINED:
                special_ids.add(token)
        else:
            is_byte = token_type == TokenType.BYTE
            token_bytes.append(byte_level_bytes(piece) if kind == "gpt2" else spaced_bytes(piece, is_byte))
    own = {name: metadata.get(f"ggml.{name}_id") for name in ("bos_token", "eos_token")}
    return Vocabulary(
        token_bytes=token_bytes,
        markers=markers,
        special_ids=frozenset(special_ids),
        encode=refuse,
        parts_encoder=refuse,
        dummy_space=metadata.get("ggml.add_space_prefix", kind == "llama"),
        named={name: pieces[token] for name, token in own.items() if token in range(len(pieces))},
    )
