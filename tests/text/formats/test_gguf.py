"""A GGUF file as a vocabulary. Its ids are compared with llama.cpp's in test_gguf_ids.py."""

import random
import sys

import pytest
from byte_model import BOS, END, LO, write_byte_model
from gguf import TokenType
from gguf_models import byte_metadata, gguf_path, sentencepiece_metadata, write_gguf
from vocabularies import controls, user, write_byte_level
from watching import allows, watch

from tokenseam import Codec, StructuredOutputsParams, TokenseamError
from tokenseam.watcher import Verdict

BYTES = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
# Merges reach <s>.
PIECES = dict.fromkeys(["▁", "a", "▁a", "<", "s", ">", "<s"], TokenType.NORMAL) | {"<tool>": TokenType.USER_DEFINED}
# llama.cpp splits by it with std::regex, and tokenseam does not know it.
LLAMA_CPPS_OWN = "youtu"
TEMPLATE = {"tokenizer.chat_template": "<s><tool>{{ messages[0].content }}</s>"}


def spelled(codec, ids):
    return [codec.table.bytes_of(token).decode() for token in ids]


@pytest.fixture
def small(tmp_path):
    metadata = sentencepiece_metadata(BYTES | PIECES, bos_token_id=1, eos_token_id=2)
    return write_gguf(tmp_path / "model.gguf", metadata | TEMPLATE)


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


def byte_file(folder, **changes):
    metadata = byte_metadata(write_byte_model(folder / "source"))
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return write_gguf(folder / "model.gguf", {key: value for key, value in metadata.items() if value is not None})


def test_known_vocabularies_need_no_llama_cpp(small, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    codec = Codec.load(small)
    assert spelled(codec, codec.encode("a a")) == ["<s>", " a", " a"]
    assert Codec.load(byte_file(tmp_path)).encode("hello<|end|>") == [BOS, *b"hel", LO, END]


@pytest.mark.parametrize(
    ("pre", "why"), [(LLAMA_CPPS_OWN, "by the pattern 'youtu'"), (None, "does not say"), ("default", "does not say")]
)
def test_an_unknown_split_goes_to_llama_cpp_and_without_it_all_but_encoding_works(tmp_path, monkeypatch, pre, why):
    ids = Codec.load(path := byte_file(tmp_path, pre=pre)).encode("hello<|end|>")
    assert ids == [BOS, *b"hel", LO, END]
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    codec = Codec.load(path)
    assert (codec.decode(ids), codec.stop_token_ids) == ("<s>hello<|end|>", {END})
    assert codec.render_chat(user("a")) == "<s><|user|>a<|end|><|assistant|>"
    for encode in (codec.encode, codec.encode_literal, lambda text: codec.encode_chat(user(text))):
        with pytest.raises(TokenseamError, match=rf"{why}.*pip install '\.\[llamacpp\]'.*--tokenizer"):
            encode("a")


def test_content_spells_a_marker_that_llama_cpp_would_find_in_any_text(tmp_path):
    types = [int(TokenType.NORMAL)] * BOS + [int(TokenType.USER_DEFINED)] * 5
    codec = Codec.load(byte_file(tmp_path, pre=LLAMA_CPPS_OWN, token_type=types))
    assert codec.encode_literal("a<|end|>") == list(b"a<|end|>")


def test_an_unknown_kind_goes_to_llama_cpp_if_its_tokens_spell_their_text(tmp_path, monkeypatch):
    def write(kind, pieces):
        metadata = sentencepiece_metadata(dict.fromkeys(pieces, TokenType.NORMAL), model=kind, eos_token_id=2)
        return write_gguf(tmp_path / f"{kind}.gguf", metadata)

    rwkv = write("rwkv", [*(f"\\x{byte:02x}" for byte in range(256)), "a\\tb"])
    codec = Codec.load(rwkv)
    assert spelled(codec, codec.encode("a\tb c</s>")) == ["a\tb", " ", "c", "</s>"]
    for kind, message in [("bert", "do not spell that text"), ("none", "do not spell"), ("new", "unknown tokenizer")]:
        with pytest.raises(TokenseamError, match=f"the kind '{kind}'.*{message}.*--tokenizer"):
            Codec.load(write(kind, ["▁two", "▁words"]))
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(TokenseamError, match=r"the kind 'rwkv'.*llamacpp.*--tokenizer"):
        Codec.load(rwkv)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"model": "gpt2", "pre": "gpt-2"}, "no list of merges"),
        ({"model": "gpt2", "pre": "gpt-2", "merges": [1, 2]}, "no list of merges"),
        ({"scores": [0.5]}, "lacks a score"),
        ({"scores": ["a"] * 4}, "cannot use the vocabulary"),
    ],
)
def test_a_damaged_vocabulary_is_explained(tmp_path, metadata, message):
    codec = Codec.load(write_gguf(tmp_path / "model.gguf", sentencepiece_metadata({"a": 1}, **metadata)))
    with pytest.raises(TokenseamError, match=f"{message}.*convert the model again"):
        codec.encode("a")


def test_a_bos_that_is_called_for_and_not_named_is_not_guessed(tmp_path, caplog):
    assert Codec.load(byte_file(tmp_path, bos_token_id=None)).encode("a") == [ord("a")]
    assert "calls for BOS" in caplog.text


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
@pytest.mark.parametrize("pre", ["gpt-4o", LLAMA_CPPS_OWN])
def test_a_long_run_overflows_no_stack(tmp_path, unit, pre):
    metadata = byte_metadata(write_byte_model(tmp_path)) | {"tokenizer.ggml.pre": pre}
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
