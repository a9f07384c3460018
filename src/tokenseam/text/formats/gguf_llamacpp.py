"""A GGUF vocabulary that tokenseam does not know, run by llama.cpp without the weights.

llama.cpp cannot be told which markers a text may yield, nor to leave the dummy space out of one text. So it is loaded
without that space, and gets only the text between markers.
"""

import ctypes
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tokenseam.checkpoint.gguf_library import GgufModel
from tokenseam.errors import TokenseamError
from tokenseam.text.deep_stack import with_stack
from tokenseam.text.formats.gguf_rules import GgufRules
from tokenseam.text.formats.gguf_tokens import SPELLED_KINDS, GgufTokens
from tokenseam.text.markers import Markers

# llama.cpp splits most byte-level text with std::regex, which recurses on each character of a match.
_STACK_PER_CHARACTER = 2048
_SHORT_TEXT = 1024
_OVERRIDES: dict[str, bool | int | str] = {
    "tokenizer.ggml.add_space_prefix": False,
    "tokenizer.ggml.metaspace.prepend_scheme": "never",
    # The other shards hold only weights, and may not be downloaded yet.
    "split.count": 1,
}
_SAMPLE = "Two  Words,\n 3."


def llama_cpp_rules(path: Path, metadata: Mapping[str, Any], tokens: GgufTokens) -> tuple[GgufRules, GgufTokens]:
    """llama.cpp's rules for the file, and its tokens, whose bytes llama.cpp supplies for an unknown kind."""
    model = GgufModel(path, vocab_only=True, overrides=_OVERRIDES)
    library, vocab = model.library, model.vocab
    if metadata.get("ggml.model") not in SPELLED_KINDS:
        tokens = tokens._replace(token_bytes=_token_bytes(model, path.name, metadata))
    flags = {token: library.llama_vocab_get_attr(vocab, token) for token in tokens.markers.values()}
    strips_left, strips_right, always_found = (
        frozenset(token for token, attributes in flags.items() if attributes & getattr(library, flag))
        for flag in ("LLAMA_TOKEN_ATTR_LSTRIP", "LLAMA_TOKEN_ATTR_RSTRIP", "LLAMA_TOKEN_ATTR_USER_DEFINED")
    )
    hidden = Markers({piece: token for piece, token in tokens.markers.items() if token in always_found})

    def encode(text: str) -> list[int]:
        # A cut after its first character keeps llama.cpp from finding a marker.
        cuts = [found.start() + 1 for found in hidden.pattern.finditer(text)]
        stretches = (text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))
        return [token for stretch in stretches for token in _tokenize(model, stretch)]

    bos, eos = library.llama_vocab_bos(vocab), library.llama_vocab_eos(vocab)
    prefix = [bos] if bos >= 0 and library.llama_vocab_get_add_bos(vocab) else []
    suffix = [eos] if eos >= 0 and library.llama_vocab_get_add_eos(vocab) else []
    ends = frozenset(token for token in range(len(tokens.pieces)) if library.llama_vocab_is_eog(vocab, token))
    # llama.cpp also ends on the infill separators between source files, which we leave out.
    infill = {getattr(library, f"llama_vocab_fim_{name}")(vocab) for name in ("pad", "rep", "sep")}
    return GgufRules(encode, prefix, suffix, ends - infill, strips_left, strips_right), tokens


def _token_bytes(model: GgufModel, file: str, metadata: Mapping[str, Any]) -> list[bytes]:
    """Each token's bytes. They must join to the text for streaming, stops and bans, which WordPiece's do not."""
    library, pieces = model.library, metadata["ggml.tokens"]
    # Where there is no tokenizer, llama.cpp would abort the process.
    if library.llama_vocab_type(model.vocab) != library.LLAMA_VOCAB_TYPE_NONE:
        buffer = ctypes.create_string_buffer(4 * max(map(len, pieces)) + 64)
        spell = partial(library.llama_token_to_piece, model.vocab)
        sizes = (max(spell(token, buffer, len(buffer), 0, True), 0) for token in range(len(pieces)))
        spelled = [ctypes.string_at(buffer, size) for size in sizes]
        sample = b"".join(spelled[token] for token in _tokenize(model, _SAMPLE) if token >= 0)
        if sample == _SAMPLE.encode() and not metadata.get("ggml.add_space_prefix"):
            return spelled
    raise TokenseamError(f"the tokens that llama.cpp gives a text by {file} do not spell that text")


def _tokenize(model: GgufModel, text: str) -> list[int]:
    data = text.encode()
    # A space is three bytes in SentencePiece's spelling, and may come out as those.
    ids = (ctypes.c_int32 * (len(data) + 2 * text.count(" ")))()
    call = partial(model.library.llama_tokenize, model.vocab, data, len(data), ids, len(ids), False, False)
    megabytes = 8 + len(text) * _STACK_PER_CHARACTER // 2**20
    count = call() if len(text) <= _SHORT_TEXT else with_stack(megabytes * 2**20, call)
    if count < 0:
        raise ValueError("llama.cpp gives more ids than it has bytes")
    return ids[:count]
