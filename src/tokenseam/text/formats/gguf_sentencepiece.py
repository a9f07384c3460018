"""Encodes plain text by the scores of a GGUF file's pieces, with `sentencepiece`."""

from collections.abc import Callable, Sequence

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

_Piece = ModelProto.SentencePiece
_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))


def sentencepiece_encoder(pieces: Sequence[str], scores: Sequence[float]) -> Callable[[str], list[int]]:
    """As in llama.cpp, the best-scored pair of neighbours is merged first, whatever the source model's algorithm."""
    model = ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = TrainerSpec.BPE, True
    model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
    add, nul = model.pieces.add, None
    for token, (piece, score) in enumerate(zip(pieces, scores, strict=True)):
        if piece in _BYTES:
            add(piece=piece, type=_Piece.BYTE)
        elif piece and "\0" not in piece:
            add(piece=piece, score=score)
        else:
            # The library refuses such a piece. No text reaches a name with a space, since spaces become `▁`.
            add(piece=f" piece {token}")
            nul = token if piece == "\0" else nul
    # The library needs every byte and an unknown piece. What the file lacks lies beyond its ids.
    for piece in sorted(_BYTES.difference(pieces)):
        add(piece=piece, type=_Piece.BYTE)
    add(piece=" unknown piece", type=_Piece.UNKNOWN)
    processor, size = SentencePieceProcessor(model_proto=model.SerializeToString()), len(pieces)
    nul_byte = processor.piece_to_id("<0x00>")

    def encode_known(text: str) -> list[int]:
        ids: list[int] = processor.encode(text)
        return ids if nul is None else [nul if token == nul_byte else token for token in ids]

    def encode(text: str) -> list[int]:
        ids = encode_known(text)
        if max(ids, default=0) >= size:
            raise ValueError(f"it has no token for {next(each for each in text if max(encode_known(each)) >= size)!r}")
        return ids

    return encode
