"""A GGUF file's vocabulary, with llama.cpp's rules for markers and the dummy space."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from tokenseam.checkpoint.gguf_header import read_header
from tokenseam.checkpoint.gguf_metadata import under_prefix
from tokenseam.errors import TokenseamError
from tokenseam.text.formats.gguf_rules import GgufRules, own_encoder, own_rules, unknown_part
from tokenseam.text.formats.gguf_tokens import SPELLED_KINDS, GgufTokens, read_tokens
from tokenseam.text.formats.vocabulary import PartsEncoder, Vocabulary, single_ids, spelled_out
from tokenseam.text.markers import Markers, Part

_BLANKS = " \t\n\v\f\r"
_WAY_OUT = "name the model that it was made from with --tokenizer"

log = logging.getLogger(__name__)


def gguf_vocabulary(path: Path) -> Vocabulary:
    """A file's vocabulary. If it cannot encode, decoding still works, and encoding raises with the reason."""
    whole = read_header(path).metadata
    metadata = under_prefix(whole, "tokenizer.")
    kind, tokens = metadata.get("ggml.model"), read_tokens(path.name, metadata)
    if not tokens.pieces:
        raise TokenseamError(f"{path.name} has no vocabulary: {_WAY_OUT}")

    def refuse(*_: object) -> NoReturn:
        raise TokenseamError(obstacle)

    unknown, name = unknown_part(metadata), str(whole.get("general.name", ""))
    try:
        if unknown:
            rules, tokens = _ask_llama_cpp(path, metadata, tokens, unknown)
        else:
            rules = own_rules(path.name, metadata, tokens, name, own_encoder(path.name, metadata, tokens.pieces))
    except TokenseamError as error:
        obstacle = f"{error}; or {_WAY_OUT}"
        if kind not in SPELLED_KINDS:
            raise TokenseamError(obstacle) from error
        rules = own_rules(path.name, metadata, tokens, name, refuse)

    # A stop token must be special or appear in the template, since `</s>` is ordinary text in Qwen.
    template, pieces = str(metadata.get("chat_template", "")), tokens.pieces
    ends = {
        pieces[token]: token
        for token in sorted(rules.end_ids)
        if token in tokens.special_ids or (pieces[token].startswith("<") and pieces[token] in template)
    }
    starts_spaced = kind != "llama" and metadata.get("ggml.metaspace.prepend_scheme") == "first"
    own = {name: metadata.get(f"ggml.{name}_id") for name in ("bos_token", "eos_token")}
    vocabulary = Vocabulary(
        token_bytes=tokens.token_bytes,
        markers=tokens.markers | ends,
        special_ids=tokens.special_ids.union(ends.values()),
        encode=refuse,
        parts_encoder=refuse,
        dummy_space=starts_spaced or (kind == "llama" and bool(metadata.get("ggml.add_space_prefix", True))),
        prefix_ids=rules.prefix_ids,
        suffix_ids=rules.suffix_ids,
        named={name: pieces[token] for name, token in own.items() if type(token) is int and 0 <= token < len(pieces)},
        end_ids=list(ends.values()),
    )
    if rules.encode_text is refuse:
        return vocabulary
    encoder = _Encoder(rules, vocabulary, is_sentencepiece=kind == "llama")
    encode = encoder.parts_encoder(frozenset(), True)
    return replace(vocabulary, encode=lambda text: encode([text]), parts_encoder=encoder.parts_encoder)


def _ask_llama_cpp(
    path: Path, metadata: Mapping[str, Any], tokens: GgufTokens, why: str
) -> tuple[GgufRules, GgufTokens]:
    from tokenseam.text.formats.gguf_llamacpp import llama_cpp_rules

    try:
        found = llama_cpp_rules(path, metadata, tokens)
    except TokenseamError as error:
        raise TokenseamError(f"{path.name} {why}, and {error}") from error
    if metadata.get("ggml.model") == "gpt2" and metadata.get("ggml.pre", "") in ("", "default"):
        log.warning("%s does not say how text is split, so its ids may be wrong: %s.", path.name, _WAY_OUT)
    else:
        log.info("%s %s, so llama.cpp encodes its text.", path.name, why)
    return found


class _LongestFirst:
    """Where markers overlap, llama.cpp takes the one with more bytes, and other libraries the earlier one."""

    def __init__(self, markers: Markers) -> None:
        self._ids = markers.ids
        self._any = markers.pattern
        self._starts = re.compile(f"(?={markers.pattern.pattern})")
        self._by_size: dict[int, Markers] = {}

    def split(self, part: Part) -> Iterator[Part]:
        pending = [part]
        while pending:
            part = pending.pop()
            if isinstance(part, str) and (first := self._any.search(part)):
                size = max(len(each.encode()) for each in set(self._starts.findall(part, first.start())))
                pending += reversed(self._of_size(size).split(part))
            elif part != "":
                yield part

    def _of_size(self, size: int) -> Markers:
        if size not in self._by_size:
            self._by_size[size] = Markers({each: id_ for each, id_ in self._ids.items() if len(each.encode()) == size})
        return self._by_size[size]


class _Encoder:
    def __init__(self, rules: GgufRules, vocabulary: Vocabulary, is_sentencepiece: bool) -> None:
        self._rules = rules
        self._vocabulary = vocabulary
        self._is_sentencepiece = is_sentencepiece
        self._markers = Markers(vocabulary.markers)

    def parts_encoder(self, forbidden: frozenset[int], dummy_space: bool) -> PartsEncoder:
        allowed = _LongestFirst(self._markers.without(forbidden) if forbidden else self._markers)

        def encode_text(text: str) -> list[int]:
            ids = self._rules.encode_text(text)
            # Merges can produce a marker's id from text, which is then replaced by its characters.
            if forbidden.isdisjoint(ids):
                return ids
            return [each for token in ids for each in (self._spell_out(token) if token in forbidden else [token])]

        def encode(given: Sequence[Part]) -> list[int]:
            parts, ids = [part for each in given for part in allowed.split(each)], list[int]()
            for index, part in enumerate(parts):
                if isinstance(part, int):
                    ids.append(part)
                else:
                    ids += encode_text(self._spaced(part, parts, index) if dummy_space else part)
            return ids

        return encode

    def _spaced(self, text: str, parts: Sequence[Part], index: int) -> str:
        text = text.lstrip(_BLANKS) if index and parts[index - 1] in self._rules.strips_right else text
        text = text.rstrip(_BLANKS) if index + 1 < len(parts) and parts[index + 1] in self._rules.strips_left else text
        is_due = self._is_sentencepiece or (not index and not text.startswith((" ", "▁")))
        return f" {text}" if text and is_due and self._vocabulary.dummy_space else text

    def _spell_out(self, token: int) -> list[int]:
        ids = spelled_out(self._vocabulary.token_bytes[token], self._singles)
        if ids is None:
            raise ValueError(f"only the control id {token} spells part of it")
        return ids

    @cached_property
    def _singles(self) -> dict[bytes, int]:
        return single_ids(self._vocabulary.token_bytes, frozenset(self._markers.ids.values()))
