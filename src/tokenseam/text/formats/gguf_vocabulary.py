"""A GGUF file's vocabulary, run by llama.cpp without the weights.

llama.cpp cannot be told which markers a text may yield, nor to leave the dummy space out of one text. So it is loaded
without that space and gets only the text between markers, and its rules for both are kept here.
"""

import ctypes
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from tokenseam.checkpoint.gguf_library import GgufModel
from tokenseam.errors import TokenseamError
from tokenseam.text.deep_stack import with_stack
from tokenseam.text.formats.gguf_tokens import SPELLED_KINDS, read_tokens
from tokenseam.text.formats.vocabulary import PartsEncoder, Vocabulary, single_ids, spelled_out
from tokenseam.text.markers import Markers, Part

# llama.cpp splits most byte-level text with std::regex, which recurses on each character of a match.
_STACK_PER_CHARACTER = 2048
_SHORT_TEXT = 1024
_OVERRIDES: dict[str, bool | int | str] = {
    "tokenizer.ggml.add_space_prefix": False,
    "tokenizer.ggml.metaspace.prepend_scheme": "never",
    # The other shards hold only weights, and may not be downloaded yet.
    "split.count": 1,
}
_BLANKS = " \t\n\v\f\r"
_WAY_OUT = "name the model that it was made from with --tokenizer"

log = logging.getLogger(__name__)


def gguf_vocabulary(path: Path, metadata: Mapping[str, Any]) -> Vocabulary:
    """Where llama.cpp is missing or refuses the file, all but encoding works, and encoding says why it does not."""
    kind, tokens = metadata.get("ggml.model"), read_tokens(path.name, metadata)
    if kind not in SPELLED_KINDS or not tokens.pieces:
        held = f"a vocabulary of the kind {kind!r:.40}, which is not supported" if tokens.pieces else "no vocabulary"
        raise TokenseamError(f"{path.name} has {held}: {_WAY_OUT}")

    def refuse(*_: object) -> NoReturn:
        raise TokenseamError(obstacle)

    starts_spaced = kind != "llama" and metadata.get("ggml.metaspace.prepend_scheme") == "first"
    own = {name: metadata.get(f"ggml.{name}_id", -1) for name in ("bos_token", "eos_token")}
    vocabulary = Vocabulary(
        token_bytes=tokens.token_bytes,
        markers=tokens.markers,
        special_ids=tokens.special_ids,
        encode=refuse,
        parts_encoder=refuse,
        dummy_space=starts_spaced or (kind == "llama" and bool(metadata.get("ggml.add_space_prefix", True))),
        named={name: tokens.pieces[token] for name, token in own.items() if token in range(len(tokens.pieces))},
    )
    try:
        model = GgufModel(path, vocab_only=True, overrides=_OVERRIDES)
    except TokenseamError as error:
        obstacle = f"{error}; or {_WAY_OUT}"
        return vocabulary
    if kind == "gpt2" and not metadata.get("ggml.pre"):
        log.warning("%s does not say how text is split, so its ids may be wrong: %s.", path.name, _WAY_OUT)
    vocabulary = _with_edges(vocabulary, model, metadata)
    encoder = _Encoder(model, vocabulary, is_sentencepiece=kind == "llama")
    encode = encoder.parts_encoder(frozenset(), True)
    return replace(vocabulary, encode=lambda text: encode([text]), parts_encoder=encoder.parts_encoder)


def _with_edges(vocabulary: Vocabulary, model: GgufModel, metadata: Mapping[str, Any]) -> Vocabulary:
    """What llama.cpp knows by a vocabulary's family: what is added to a text, and what ends one."""
    library, vocab, pieces = model.library, model.vocab, metadata["ggml.tokens"]
    bos, eos = library.llama_vocab_bos(vocab), library.llama_vocab_eos(vocab)
    template = str(metadata.get("chat_template", ""))
    infill = {getattr(library, f"llama_vocab_fim_{name}")(vocab) for name in ("pad", "rep", "sep")}
    # It goes by spelling alone, and so would end on Qwen's ordinary token `</s>` and on the separators of source files.
    ends = {
        piece: token
        for token, piece in enumerate(pieces)
        if (token in vocabulary.special_ids or (piece.startswith("<") and piece in template))
        and token not in infill
        and library.llama_vocab_is_eog(vocab, token)
    }
    return replace(
        vocabulary,
        markers={**vocabulary.markers, **ends},
        special_ids=vocabulary.special_ids.union(ends.values()),
        prefix_ids=[bos] if bos >= 0 and library.llama_vocab_get_add_bos(vocab) else [],
        suffix_ids=[eos] if eos >= 0 and library.llama_vocab_get_add_eos(vocab) else [],
        end_ids=list(ends.values()),
    )


class _Encoder:
    def __init__(self, model: GgufModel, vocabulary: Vocabulary, is_sentencepiece: bool) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._is_sentencepiece = is_sentencepiece
        self._markers = Markers(vocabulary.markers)
        library = model.library
        flags = {token: library.llama_vocab_get_attr(model.vocab, token) for token in vocabulary.markers.values()}
        self._strips_left, self._strips_right, self._always_found = (
            frozenset(token for token, attributes in flags.items() if attributes & getattr(library, flag))
            for flag in ("LLAMA_TOKEN_ATTR_LSTRIP", "LLAMA_TOKEN_ATTR_RSTRIP", "LLAMA_TOKEN_ATTR_USER_DEFINED")
        )

    def parts_encoder(self, forbidden: frozenset[int], dummy_space: bool) -> PartsEncoder:
        allowed = self._markers.without(forbidden)
        hidden = Markers({each: token for each, token in self._markers.ids.items() if token in self._always_found})

        def encode_text(text: str) -> Iterator[int]:
            # A cut after its first character keeps llama.cpp from finding a marker. Merges may still reach one.
            cuts = [found.start() + 1 for found in hidden.pattern.finditer(text)]
            for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
                for token in self._tokenize(text[start:end]):
                    yield from self._spell_out(token) if token in forbidden else [token]

        def encode(given: Sequence[Part]) -> list[int]:
            parts, ids = list(allowed.split_parts(given)), list[int]()
            for index, part in enumerate(parts):
                if isinstance(part, int):
                    ids.append(part)
                else:
                    ids += encode_text(self._spaced(part, parts, index) if dummy_space else part)
            return ids

        return encode

    def _spaced(self, text: str, parts: Sequence[Part], index: int) -> str:
        text = text.lstrip(_BLANKS) if index and parts[index - 1] in self._strips_right else text
        text = text.rstrip(_BLANKS) if index + 1 < len(parts) and parts[index + 1] in self._strips_left else text
        is_due = self._is_sentencepiece or (not index and not text.startswith((" ", "▁")))
        return f" {text}" if text and is_due and self._vocabulary.dummy_space else text

    def _tokenize(self, text: str) -> list[int]:
        if self._is_sentencepiece and self._lacks_bytes:
            # llama.cpp would throw an exception that nothing catches.
            for character in set(text):
                if spelled_out(character.encode(), self._singles) is None:
                    raise ValueError(f"it has no token for {character!r}")
        data = text.encode()
        # A space is three bytes in SentencePiece's spelling, and may come out as those.
        ids = (ctypes.c_int32 * (len(data) + 2 * text.count(" ")))()
        library, vocab = self._model.library, self._model.vocab
        call = partial(library.llama_tokenize, vocab, data, len(data), ids, len(ids), False, False)
        is_shallow = self._is_sentencepiece or len(text) <= _SHORT_TEXT
        megabytes = 8 + len(text) * _STACK_PER_CHARACTER // 2**20
        count = call() if is_shallow else with_stack(megabytes * 2**20, call)
        if count < 0:
            raise ValueError("llama.cpp gives more ids than it has bytes")
        return ids[:count]

    def _spell_out(self, token: int) -> list[int]:
        ids = spelled_out(self._vocabulary.token_bytes[token], self._singles)
        if ids is None:
            raise ValueError(f"only the control id {token} spells part of it")
        return ids

    @cached_property
    def _singles(self) -> dict[bytes, int]:
        return single_ids(self._vocabulary.token_bytes, frozenset(self._markers.ids.values()))

    @cached_property
    def _lacks_bytes(self) -> bool:
        return not all(bytes([byte]) in self._singles for byte in range(256))
