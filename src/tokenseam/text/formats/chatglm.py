"""The special tokens of ChatGLM 2 and 3. Only the tokenizer's code lists them, and their ids follow the last piece."""

from collections.abc import Sequence
from dataclasses import replace

from tokenseam.text.formats.config import AddedEntry, TokenizerConfig
from tokenseam.text.formats.vocabulary import PartsEncoder, Vocabulary
from tokenseam.text.markers import Markers, Part

TOKENIZER_CLASS = "ChatGLMTokenizer"
_SPECIALS = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
# These are not matched in text, where they would split words such as "people".
_PLAIN_WORDS = ("sop", "eop")


def special_ids(piece_count: int) -> dict[str, int]:
    return {spelling: token for token, spelling in enumerate(_SPECIALS, piece_count)}


def with_markers(config: TokenizerConfig, ids: dict[str, int]) -> TokenizerConfig:
    """The config with the special tokens that text can spell among its added ones."""
    added = {**config.added, **{token: AddedEntry(spelling, special=True) for spelling, token in ids.items()}}
    return replace(config, added={token: each for token, each in added.items() if each.content not in _PLAIN_WORDS})


def with_prefix_and_ends(vocabulary: Vocabulary, ids: dict[str, int]) -> Vocabulary:
    """The vocabulary in which every text starts with `[gMASK]sop`, and a reply ends where another turn opens."""
    mask, start = prefix = ids["[gMASK]"], ids["sop"]
    token_bytes = list(vocabulary.token_bytes)
    for word in _PLAIN_WORDS:
        token_bytes[ids[word]] = word.encode()

    def parts_encoder(forbidden: frozenset[int], dummy_space: bool) -> PartsEncoder:
        markers, encode = (
            Markers({"[gMASK]": mask}).without(forbidden),
            vocabulary.parts_encoder(forbidden, dummy_space),
        )

        def encode_parts(given: Sequence[Part]) -> list[int]:
            parts: list[Part] = []
            for part in markers.split_parts(given):
                if parts[-1:] == [mask] and isinstance(part, str) and part.startswith("sop"):
                    parts += [start, part.removeprefix("sop")]
                else:
                    parts.append(part)
            return encode(parts)

        return encode_parts

    whole = parts_encoder(frozenset(), True)
    return replace(
        vocabulary,
        token_bytes=token_bytes,
        special_ids=vocabulary.special_ids.union(ids.values()),
        encode=lambda text: whole([text]),
        parts_encoder=parts_encoder,
        prefix_ids=prefix,
        end_ids=(ids["<|user|>"], ids["<|observation|>"]),
    )
