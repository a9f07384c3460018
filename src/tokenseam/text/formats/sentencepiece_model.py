"""A SentencePiece model with the tokens that the configs add to it, run by `sentencepiece`."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.text.formats import chatglm
from tokenseam.text.formats.config import AddedEntry, TokenizerConfig
from tokenseam.text.formats.families import edge_ids
from tokenseam.text.formats.vocabulary import PartsEncoder, Vocabulary, by_id, spaced_bytes
from tokenseam.text.markers import Markers, Part

_Piece = ModelProto.SentencePiece

# The classes and model types that add BOS where the config has no add_bos_token.
_ADD_BOS = {
    *("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "InternLM2Tokenizer", "BaichuanTokenizer"),
    *("llama", "mistral", "mixtral", "gemma", "gemma2"),
}


def load_sentencepiece(source: Checkpoint, file: str, config: TokenizerConfig, adds_bos: bool = False) -> Vocabulary:
    data = source.path(file).read_bytes()
    model = ModelProto.FromString(data)
    # The first ChatGLM has a class of the same name, with other ids and another file name.
    if config.declared == chatglm.TOKENIZER_CLASS and file.endswith("tokenizer.model"):
        ids = chatglm.special_ids(len(model.pieces))
        return chatglm.with_prefix_and_ends(_vocabulary(data, model, chatglm.with_markers(config, ids), False), ids)
    return _vocabulary(data, model, config, adds_bos)


def _vocabulary(data: bytes, model: Any, config: TokenizerConfig, adds_bos: bool) -> Vocabulary:
    processor = SentencePieceProcessor(model_proto=data)
    spelled: dict[int, bytes] = {}
    user_defined: dict[str, int] = {}
    added: dict[int, AddedEntry] = {}
    for token, piece in enumerate(model.pieces):
        spelled[token] = spaced_bytes(piece.piece, piece.type == _Piece.BYTE)
        if piece.type in (_Piece.CONTROL, _Piece.UNKNOWN) or piece.piece in config.specials:
            added[token] = AddedEntry(piece.piece, special=True)
        elif piece.type == _Piece.USER_DEFINED:
            user_defined[piece.piece] = token
    special_ids = frozenset(added) | {token for token, entry in config.added.items() if entry.special}
    added |= config.added
    spelled |= {token: added[token].content.encode() for token in added if token in special_ids or token not in spelled}

    ids = {entry.content: token for token, entry in added.items()}
    own = {"bos_token": processor.bos_id(), "eos_token": processor.eos_id(), "unk_token": processor.unk_id()}
    named = {name: processor.id_to_piece(token) for name, token in own.items() if token >= 0}
    prefix, suffix = edge_ids(config, named, ids, adds_bos or config.declared in _ADD_BOS)
    parts_encoder = partial(_parts_encoder, data, processor, added, config.flag("legacy", True))
    encode = parts_encoder(frozenset(), True)
    return Vocabulary(
        token_bytes=by_id(spelled),
        markers=user_defined | ids,
        special_ids=special_ids,
        encode=lambda text: encode([text]),
        parts_encoder=parts_encoder,
        dummy_space=model.normalizer_spec.add_dummy_prefix,
        prefix_ids=prefix,
        suffix_ids=suffix,
        named=named,
    )


def _parts_encoder(
    data: bytes,
    own: Any,
    added: Mapping[int, AddedEntry],
    is_legacy: bool,
    forbidden: frozenset[int],
    dummy_space: bool,
) -> PartsEncoder:
    """An encoder for text and markers. With `legacy`, text after a marker gets a dummy space as well."""
    markers = Markers({entry.content: token for token, entry in added.items() if token not in forbidden})
    strips_left = {token for token, entry in added.items() if entry.lstrip}
    strips_right = {token for token, entry in added.items() if entry.rstrip}

    @cache
    def processor(spaced: bool) -> Any:
        return own if spaced and not forbidden else _changed_processor(data, forbidden, spaced)

    def encode(given: Sequence[Part]) -> list[int]:
        parts, ids = list(markers.split_parts(given)), []
        for index, part in enumerate(parts):
            if isinstance(part, int):
                ids.append(part)
                continue
            text = part.lstrip() if index and parts[index - 1] in strips_right else part
            text = text.rstrip() if index + 1 < len(parts) and parts[index + 1] in strips_left else text
            ids += processor(dummy_space and (is_legacy or not index)).encode(text)
        return ids

    return encode


def _changed_processor(data: bytes, forbidden: frozenset[int], dummy_space: bool) -> Any:
    model = ModelProto.FromString(data)
    for token in forbidden:
        # The library never makes a control piece out of text.
        if token < len(model.pieces) and model.pieces[token].type in (_Piece.NORMAL, _Piece.USER_DEFINED):
            model.pieces[token].type = _Piece.CONTROL
    if not dummy_space:
        model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
    return SentencePieceProcessor(model_proto=model.SerializeToString())
