"""What a GGUF vocabulary does beyond spelling its tokens, from the metadata and llama.cpp's conventions."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenseam.checkpoint.gguf_metadata import check_tokens_differ
from tokenseam.errors import TokenseamError, first_line
from tokenseam.text.formats.gguf_splits import SPLITS, Split
from tokenseam.text.formats.gguf_tokens import GgufTokens

TextEncoder = Callable[[str], list[int]]

# A GGUF file can name only three stop ids, so llama.cpp recognizes these further ones by their spelling.
END_SPELLINGS = frozenset(
    (
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
        *("<EOT>", "_<EOT>", "[EOT]", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "[e~["),
        *("<|im_end|>", "<|ifm|im_end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    )
)
_SENTENCEPIECE_IDS = {"bos": 1, "eos": 2}

log = logging.getLogger(__name__)


class GgufRules(NamedTuple):
    encode_text: TextEncoder
    """Encodes the text between markers. It adds no dummy space."""
    prefix_ids: Sequence[int]
    suffix_ids: Sequence[int]
    end_ids: frozenset[int]
    """The stop ids. Some are found by their spelling, so an ordinary token may be among them."""
    strips_left: frozenset[int] = frozenset()
    strips_right: frozenset[int] = frozenset()
    """The markers that remove the blanks after them."""


def unknown_part(metadata: Mapping[str, Any]) -> str | None:
    """Why only llama.cpp can encode with this vocabulary, if so, in words that follow the file's name."""
    kind, name = metadata.get("ggml.model"), metadata.get("ggml.pre")
    if kind == "llama" or _split(metadata):
        return None
    if kind != "gpt2":
        return f"has a vocabulary of the kind {kind!r:.40}, which tokenseam does not know"
    if not name or name == "default":
        return "does not say how text is split"
    return f"splits text by the pattern {name!r:.40}, which tokenseam does not know"


def own_rules(
    file: str, metadata: Mapping[str, Any], tokens: GgufTokens, model_name: str, encode: TextEncoder
) -> GgufRules:
    ids = {piece: token for token, piece in enumerate(tokens.pieces) if piece in END_SPELLINGS}
    # In gpt-oss and Solar, a reply is several messages, and `<|end|>` closes each.
    if ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}:
        ids.pop("<|end|>", None)
    # In Gemma 4, `</s>` is an HTML tag.
    if "<|tool_response>" in ids:
        ids.pop("</s>", None)
    named = {name: _named_id(metadata, name, len(tokens.pieces)) for name in ("bos", "eos", "eot", "eom")}
    ends = frozenset([*ids.values(), *named["eos"], *named["eot"], *named["eom"]])

    split = _split(metadata)
    adds_bos = metadata.get("ggml.add_bos_token", split.adds_bos if split else metadata.get("ggml.model") == "llama")
    # Early conversions of Gemma 4 say that it takes no BOS, and it does.
    adds = {"bos": adds_bos or split == SPLITS["gemma4"], "eos": metadata.get("ggml.add_eos_token", False)}
    for name in adds:
        if adds[name] and not named[name]:
            log.warning("%s calls for %s on each text, but names no such token, so none is added.", file, name.upper())
    prefix, suffix = (named[name] if adds[name] else [] for name in adds)

    # GGUF has no field for markers that strip. Phi-3's do, and the name in the file is the only sign of that.
    is_phi3 = "phi-3" in model_name.lower() or "phi3" in model_name.lower()
    stripping = (token for piece, token in tokens.markers.items() if piece not in ("<unk>", "<s>", "<|endoftext|>"))
    return GgufRules(encode, prefix, suffix, ends, strips_right=frozenset(stripping if is_phi3 else ()))


def own_encoder(file: str, metadata: Mapping[str, Any], pieces: Sequence[str]) -> TextEncoder:
    """The encoder for a vocabulary that tokenseam knows. Only the library that it needs is imported."""
    ids = dict(zip(pieces, range(len(pieces)), strict=True))
    if len(ids) < len(pieces):
        check_tokens_differ(file, pieces)
    try:
        if split := _split(metadata):
            from tokenseam.text.formats.gguf_bpe import bpe_encoder

            merges = metadata.get("ggml.merges")
            if not isinstance(merges, list) or not all(isinstance(merge, str) for merge in merges[:1]):
                raise ValueError("it has no list of merges")
            return bpe_encoder(ids, len(pieces), merges, split)
        from tokenseam.text.formats.gguf_sentencepiece import sentencepiece_encoder

        scores = metadata.get("ggml.scores", [0.0] * len(pieces))
        if not isinstance(scores, list) or len(scores) < len(pieces):
            raise ValueError("it lacks a score for each token")
        return sentencepiece_encoder(pieces, scores[: len(pieces)])
    except Exception as error:  # The libraries raise plain Exception, and protobuf's own.
        raise TokenseamError(
            f"cannot use the vocabulary of {file} ({first_line(error)[:200]}): convert the model again"
        ) from error


def _split(metadata: Mapping[str, Any]) -> Split | None:
    kind = metadata.get("ggml.model")
    if kind == "gemma4":
        return SPLITS[kind]
    return SPLITS.get(str(metadata.get("ggml.pre"))) if kind == "gpt2" else None


def _named_id(metadata: Mapping[str, Any], name: str, size: int) -> list[int]:
    """A list of the named token's id, which is empty if it has none."""
    usual = _SENTENCEPIECE_IDS.get(name) if metadata.get("ggml.model") == "llama" else None
    given = metadata.get(f"ggml.{name}_token_id")
    return [token for token in (given, usual) if type(token) is int and 0 <= token < size][:1]
