"""Encodes plain text by a GGUF file's merges, with `tokenizers`."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from tokenseam.text.formats.gguf_splits import Split

_LINES = re.compile(r"[^\n]+|\n+")


def bpe_encoder(ids: Mapping[str, int], size: int, merges: Sequence[str], split: Split) -> Callable[[str], list[int]]:
    pairs = _pairs(merges)
    # A byte may have no token, and a merge may name a piece that is none. Such pieces get ids beyond the vocabulary,
    # which keep their place among the merges and are then replaced by the tokens of their characters.
    absent = set(pre_tokenizers.ByteLevel.alphabet() if split.is_byte_level else ()).difference(ids)
    # `tokenizers` panics on a merge longer than every token, so add a long token of spaces, which no text can reach.
    longest = " " * 4 * max(map(len, merges), default=1)

    def build() -> tuple[Tokenizer, dict[int, list[int]]]:
        added = {piece: token for token, piece in enumerate(sorted(absent), size)}
        known = {longest: size + len(added), **ids, **added}
        model = models.BPE(known, pairs, ignore_merges=split.whole_words, byte_fallback=not split.is_byte_level)
        return Tokenizer(model), {token: _characters(piece, ids, split) for piece, token in added.items()}

    try:
        tokenizer, replacements = build()
    except Exception:  # It raises plain Exception. Looking for absent pieces first would slow every sound file.
        absent |= set(chain(chain.from_iterable(pairs), map("".join, pairs))).difference(ids)
        tokenizer, replacements = build()

    def encode(text: str) -> list[int]:
        found: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [token for each in found for token in replacements.get(each, (each,))] if replacements else found

    def encode_lines(text: str) -> list[int]:
        lines = _LINES.findall(text.replace(" ", "▁"))
        return [token for each in lines for token in ([ids[each]] if each[0] == "\n" and each in ids else encode(each))]

    if not split.is_byte_level:
        return encode_lines
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    return encode


def _pairs(merges: Sequence[str]) -> list[Any]:
    # `tokenizers` gives a repeated merge its last rank, and llama.cpp its first.
    distinct = merges if len(set(merges)) == len(merges) else dict.fromkeys(merges)
    sound = [merge for merge in distinct if merge.count(" ") == 1]
    halves = iter(" ".join(sound).split(" ") if sound else ())
    return list(zip(halves, halves, strict=True))


def _characters(piece: str, ids: Mapping[str, int], split: Split) -> list[int]:
    """A byte with no token is left out, as in llama.cpp and in the source's tokenizer.json. SmolLM2 has such bytes."""
    spellings = piece if split.is_byte_level else [f"<0x{byte:02X}>" for byte in piece.encode()]
    return [ids[each] for each in spellings if each in ids]
