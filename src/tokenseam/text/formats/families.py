"""What tiktoken and vocab.json files leave out: the split pattern, the special tokens and the BOS rule."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenseam.errors import TokenseamError
from tokenseam.text.formats.config import AddedEntry, TokenizerConfig


@dataclass(frozen=True, kw_only=True)
class TokenizerFamily:
    declared_as: tuple[str, ...]
    """Tokenizer classes and model types."""
    fingerprint: str | None
    pattern: str
    nfc: bool = False
    specials: Sequence[str]
    """In the order of their ids, which follow the vocabulary's."""
    named: Mapping[str, str]
    adds_bos: bool = False


def _pattern(digits: str) -> str:
    contraction, word = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?\p{L}+"
    return "|".join([contraction, word, digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


_CHATML = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_RESERVED = [f"reserved_special_token_{number}" for number in range(248)]
_LLAMA_3 = [
    *("begin_of_text", "end_of_text", *_RESERVED[:2], "finetune_right_pad_id", _RESERVED[2]),
    *("start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag", *_RESERVED[3:]),
]

FAMILIES = (
    TokenizerFamily(
        declared_as=("GPT2Tokenizer", "gpt2"),
        fingerprint="7db3ecccc3244b0f",
        pattern=r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
        specials=["<|endoftext|>"],
        named={"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"},
    ),
    TokenizerFamily(
        declared_as=("QWenTokenizer", "qwen"),
        fingerprint=None,
        pattern=_pattern(r"\p{N}"),
        nfc=True,
        specials=[*_CHATML, *(f"<|extra_{number}|>" for number in range(205))],
        named={"eos_token": "<|endoftext|>"},
    ),
    TokenizerFamily(
        declared_as=("Qwen2Tokenizer", "qwen2", "qwen3"),
        fingerprint="d35fe9472ee64cf9",
        pattern=_pattern(r"\p{N}"),
        nfc=True,
        specials=_CHATML,
        named={"eos_token": "<|endoftext|>"},
    ),
    TokenizerFamily(
        declared_as=(),
        fingerprint="8ebd67384575e28b",
        pattern=_pattern(r"\p{N}{1,3}"),
        specials=[f"<|{name}|>" for name in _LLAMA_3],
        named={"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"},
        adds_bos=True,
    ),
)


def fingerprint(token_bytes: Sequence[bytes]) -> str:
    """A hash that identifies a vocabulary by its tokens, whichever file holds them."""
    return hashlib.sha256(b"\n".join(token_bytes)).hexdigest()[:16]


def find_family(file: str, token_bytes: Sequence[bytes], config: TokenizerConfig) -> TokenizerFamily:
    own = fingerprint(token_bytes)
    found = [family for family in FAMILIES if config.declared in family.declared_as]
    found += [family for family in FAMILIES if family.fingerprint == own]
    if not found:
        classes = ", ".join(family.declared_as[0] for family in FAMILIES if family.declared_as)
        raise TokenseamError(
            f"{file} does not say how to split text, and neither it nor its class ({config.declared or 'none'}) is "
            f"known: add the model's tokenizer.json, or set tokenizer_class to one of {classes} if that is right"
        )
    return found[0]


def added_tokens(
    family: TokenizerFamily, config: TokenizerConfig, token_bytes: Sequence[bytes]
) -> dict[int, AddedEntry]:
    """The tokens that the configs list, else the family's, with the named ones that the vocabulary holds."""
    added = dict(config.added)
    listed = {token.content for token in added.values()}
    wanted = {spelling.encode() for spelling in {*family.specials, *config.specials} - listed}
    held = {token: data.decode() for token, data in enumerate(token_bytes) if data in wanted}
    if not config.added:
        missing = [spelling for spelling in family.specials if spelling not in held.values()]
        held |= dict(enumerate(missing, len(token_bytes)))
    return {token: AddedEntry(spelling, special=True) for token, spelling in held.items()} | added


def edge_ids(
    config: TokenizerConfig, defaults: Mapping[str, str], ids: Mapping[str, int], adds_bos: bool
) -> tuple[list[int], list[int]]:
    """The ids to put before and after a text, as `add_bos_token` and `add_eos_token` say."""
    named = {**defaults, **config.named}

    def edge(name: str, default: bool) -> list[int]:
        if not config.flag(f"add_{name}", default):
            return []
        if named.get(name) not in ids:
            raise TokenseamError(f"texts get a {name}, but the vocabulary has none: name it in tokenizer_config.json")
        return [ids[named[name]]]

    return edge("bos_token", adds_bos), edge("eos_token", False)
