"""A GGUF file as a vocabulary. The properties that every format has are in test_properties.py."""

import ctypes
import random
import sys

import pytest
from byte_model import write_byte_model
from gguf import TokenType
from gguf_models import byte_metadata, gguf_path, sentencepiece_metadata, write_gguf
from vocabularies import cached_codec, controls, user, write_byte_level
from watching import allows, watch

from tokenseam import Codec, StructuredOutputsParams, TokenseamError
from tokenseam.checkpoint.gguf_library import GgufModel
from tokenseam.watcher import Verdict

BYTES = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
# Merges reach <s>, and llama.cpp finds <tool> in any text.
PIECES = dict.fromkeys(["▁", "a", "▁a", "<", "s", ">", "<s"], TokenType.NORMAL) | {"<tool>": TokenType.USER_DEFINED}
TEMPLATE = {"tokenizer.chat_template": "<s><tool>{{ messages[0].content }}</s>"}


def spelled(codec, ids):
    return [codec.table.bytes_of(token).decode() for token in ids]


@pytest.fixture
def small(tmp_path):
    metadata = sentencepiece_metadata(BYTES | PIECES, bos_token_id=1, eos_token_id=2)
    return write_gguf(tmp_path / "model.gguf", metadata | TEMPLATE)


@pytest.mark.parametrize("name", ["baichuan", "deepseek-coder", "gpt-2", "llama-spm", "phi-3"])
def test_text_with_markers_gets_the_ids_that_llama_cpp_gives_it(shared, name):
    codec, model = cached_codec(gguf_path(shared, name), "chatml"), GgufModel(gguf_path(shared, name), vocab_only=True)
    rng, markers, ids = random.Random(0), list(codec.files.vocabulary.markers), (ctypes.c_int32 * 999)()
    atoms = [*markers[:30], *["a", " b", " ", "\n", "  ", "写", "\0", "<", "▁"] * 3]
    for _ in range(200):
        data = "".join(["x", *rng.choices(atoms, k=6)][rng.randrange(2) :]).encode()
        assert (
            codec.encode(data.decode(), False)
            == ids[: model.library.llama_tokenize(model.vocab, data, len(data), ids, 999, False, True)]
        ), data
    assert codec.encode("a") == ids[: model.library.llama_tokenize(model.vocab, b"a", 1, ids, 999, True, True)]


def test_content_spells_markers_in_characters_and_gains_no_space(small):
    codec = Codec.load(small)
    assert spelled(codec, codec.encode("a<tool>a")) == ["<s>", " a", "<tool>", " a"]
    ids = codec.encode_chat(user("a<s>a<tool>a"))
    assert spelled(codec, controls(codec, ids)) == ["<s>", "<tool>", "</s>"]
    assert codec.decode(ids) == "<s><tool> a<s>a<tool>a</s>"
    assert [spelled(codec, run) for run in codec.bad_words_token_ids(["a"])] == [["a"], [" a"]]


def test_grammars_and_bans_see_the_files_tokens(small):
    codec = Codec.load(small)
    shaped = watch(codec, "a", structured_outputs=StructuredOutputsParams(choice=["<s> a"]))
    assert not any(allows(shaped, token) for token in (1, 2, *codec.encode_literal("a")))
    assert all(allows(shaped, token) and shaped.push(token) for token in [*codec.encode_literal("<s> a"), 2])
    for text, is_banned in (("<a<", True), (" a<", True), ("<aa<", False)):
        banning = watch(codec, "<", bad_words=["a"])
        verdicts = (allows(banning, token) and banning.push(token) for token in codec.encode_literal(text))
        assert any(verdict is not Verdict.GO_ON for verdict in verdicts) == is_banned


def test_without_the_extra_all_but_encoding_works(small, monkeypatch):
    ids = Codec.load(small).encode("a a")
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    codec = Codec.load(small)
    assert (codec.decode(ids[1:]), codec.stop_token_ids) == ("a a", {2})
    assert codec.render_chat(user("a")) == "<s><tool>a</s>"
    for encode in (codec.encode, codec.encode_literal, lambda text: codec.encode_chat(user(text))):
        with pytest.raises(TokenseamError, match=r"pip install '\.\[llamacpp\]'"):
            encode("a")


def test_llama_cpps_ends_stop_where_the_file_marks_or_writes_them(tmp_path):
    pieces = {"<|eom_id|>": TokenType.CONTROL, "<|im_end|>": TokenType.NORMAL, "<|end|>": TokenType.NORMAL}
    metadata = sentencepiece_metadata(pieces | {"<|repo_name|>": TokenType.CONTROL} | BYTES)
    metadata |= {"tokenizer.chat_template": "<|im_end|>"}
    codec = Codec.load(write_gguf(tmp_path / "model.gguf", metadata))
    assert spelled(codec, sorted(codec.stop_token_ids)) == ["</s>", "<|eom_id|>", "<|im_end|>"]
    assert codec.encode("<|im_end|>", False) == [4]


def test_what_would_end_the_process_is_refused(tmp_path):
    no_bytes = Codec.load(write_gguf(tmp_path / "a.gguf", sentencepiece_metadata(PIECES)))
    assert spelled(no_bytes, no_bytes.encode("a a", False)) == [" a", " a"]
    with pytest.raises(TokenseamError, match="no token for 'b'"):
        no_bytes.encode("a b")
    twice = sentencepiece_metadata({"a": 1, "b": 1}, tokens=["<unk>", "<s>", "</s>", "a", "a"])
    with pytest.raises(TokenseamError, match="lists the token 'a' twice"):
        Codec.load(write_gguf(tmp_path / "b.gguf", twice)).encode("a")


@pytest.mark.parametrize("unit", ["aa", "  ", "--", "/\n"])
def test_a_long_run_does_not_overflow_llama_cpps_stack(tmp_path, unit):
    metadata = byte_metadata(write_byte_model(tmp_path)) | {"tokenizer.ggml.pre": "gpt-4o"}
    codec = Codec.load(write_gguf(tmp_path / "model.gguf", metadata))
    for text in (unit * 512, unit * 50_000):
        assert codec.encode(text, False) == list(text.encode())


def test_a_file_that_does_not_say_how_text_is_split_is_warned_of(tmp_path, caplog):
    metadata = byte_metadata(write_byte_model(tmp_path))
    del metadata["tokenizer.ggml.pre"]
    Codec.load(write_gguf(tmp_path / "model.gguf", metadata))
    assert "its ids may be wrong" in caplog.text


def test_another_tokenizer_must_spell_the_same_ids(tmp_path):
    metadata = byte_metadata(source := write_byte_model(tmp_path / "source"))
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]

    def load(tokens, types, tokenizer=source):
        changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
        return Codec.load(write_gguf(tmp_path / f"{random.random()}.gguf", metadata | changes), tokenizer=tokenizer)

    assert load([*tokens, "[PAD262]"], [*types, int(TokenType.UNUSED)]).files.vocabulary_file == "tokenizer.json"
    for arguments, token in [
        ((tokens, types, write_byte_level(tmp_path / "other")), 0),
        (([*tokens[:-1], "<|stop|>"], types), 261),
        (([*tokens, "<|tool|>"], [*types, int(TokenType.CONTROL)]), 262),
        ((tokens[:200], types[:200]), 200),
    ]:
        with pytest.raises(TokenseamError, match=f"does not fit .*: id {token} is"):
            load(*arguments)


@pytest.mark.parametrize(
    ("name", "folder"),
    [("llama-spm", "llama-2-7b"), ("phi-3", "phi-3-mini"), ("deepseek-coder", "deepseek-coder-6.7b-instruct")],
)
def test_real_files_fit_their_sources(shared, name, folder):
    codec = Codec.load(gguf_path(shared, name), tokenizer=shared / "tokenizers" / folder)
    assert codec.files.vocabulary_format != "GGUF"
    with pytest.raises(TokenseamError, match="does not fit"):
        Codec.load(gguf_path(shared, name), tokenizer=gguf_path(shared, "baichuan"))
