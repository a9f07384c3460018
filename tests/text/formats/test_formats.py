import base64
import json
import shutil

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from vocabularies import (
    GPT2,
    MISTRAL_V1,
    byte_level_tokenizer,
    cached_codec,
    said,
    user,
    write_byte_level,
    write_configs,
    write_sentencepiece,
)

from tokenseam import Codec, TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.text.formats.registry import vocabulary_files


def llama_cpp_cases(shared, name):
    folder = shared / "tokenizers" / "gguf"
    texts = (folder / f"ggml-vocab-{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = (folder / f"ggml-vocab-{name}.gguf.out").read_text().split("\n")[:-1]
    assert len(texts) > 40
    return [(text, list(map(int, line.split()))) for text, line in zip(texts, lines, strict=True)]


@pytest.mark.parametrize(
    ("folder", "file", "name"),
    [
        ("llama-2-7b", None, "llama-spm"),
        ("llama-2-7b", "tokenizer.model", "llama-spm"),
        ("phi-3-mini", None, "phi-3"),
        ("deepseek-coder-6.7b-instruct", None, "deepseek-coder"),
        ("falcon", None, "falcon"),
        ("llama-3.2-3b-instruct", None, "llama-bpe"),
        ("qwen2.5-7b-instruct", None, "qwen2"),
        ("qwen-7b-chat", None, "qwen2"),
        (GPT2, None, "gpt-2"),
        (GPT2, "vocab.json", "gpt-2"),
        *((f"gguf/ggml-vocab-{name}.gguf", None, name) for name in ("llama-spm", "phi-3", "deepseek-coder", "gpt-2")),
    ],
)
def test_ids_equal_llama_cpps(shared, real, folder, file, name):
    codec = (cached_codec if folder == GPT2 else real)(folder, **({"tokenizer": file} if file else {}))
    for text, ids in llama_cpp_cases(shared, name):
        assert codec.encode(text, add_special_tokens=False) == ids, text


@pytest.mark.parametrize("name", ["baichuan2-13b-chat", "yi-6b-chat"])
def test_ids_equal_sentencepieces(shared, real, name):
    library = SentencePieceProcessor(model_file=str(shared / "tokenizers" / name / "tokenizer.model"))
    for text, _ in llama_cpp_cases(shared, "llama-spm"):
        assert real(name).encode(text) == library.encode(text)


def test_two_files_of_one_vocabulary_agree(real):
    fast, slow = real("mistral-7b-instruct-v0.2"), real("mistral-7b-instruct-v0.2", tokenizer="tokenizer.model")
    assert (fast.files.vocabulary_file, slow.files.vocabulary_file) == ("tokenizer.json", "tokenizer.model")
    assert fast.table.token_bytes == slow.table.token_bytes
    assert fast.encode("[INST] a</s>b </s> c") == slow.encode("[INST] a</s>b </s> c")


def test_the_reference_is_tokenizer_json(smollm):
    library = Tokenizer.from_file(str(find_checkpoint(smollm).path("tokenizer.json")))
    assert cached_codec(smollm).encode("a\n\n5") == library.encode("a\n\n5").ids


def test_the_order_of_preference(tmp_path):
    files = ["tokenizer.json", "tekken.json", "tokenizer.model.v3", "a.tiktoken", "tokenizer.model", "vocab.json"]
    files.append("original/tokenizer.model")
    (tmp_path / "original").mkdir()
    for file in (*files, "config.json", "model.safetensors"):
        (tmp_path / file).touch()
    assert vocabulary_files(find_checkpoint(tmp_path)) == files


def test_a_named_file_takes_the_configs_beside_it(tmp_path):
    model = write_byte_level(tmp_path / "model", config={"eos_token_id": 5})
    other = write_sentencepiece(tmp_path / "other", tokenizer_config={"add_bos_token": True, "eos_token": "</s>"})
    for tokenizer in (other, other / "tokenizer.model"):
        codec = Codec.load(model, tokenizer=tokenizer)
        assert (codec.encode(""), codec.stop_token_ids) == ([1], {2, 5})


def test_a_model_named_by_its_vocabulary_file_keeps_the_files_beside_it(tmp_path):
    configs = {"tokenizer_config": {"add_bos_token": True}, "config": {"eos_token_id": 5}}
    codec = Codec.load(write_sentencepiece(write_byte_level(tmp_path / "both"), **configs) / "tokenizer.model")
    assert (codec.files.vocabulary_file, codec.encode(""), codec.stop_token_ids) == ("tokenizer.model", [1], {2, 5})
    byte_level_tokenizer().model.save(str(write_configs(tmp_path / "merges", config={"model_type": "gpt2"})))
    assert Codec.load(tmp_path / "merges/vocab.json").encode("the") == byte_level_tokenizer().encode("the").ids


def test_a_quoted_false_is_not_read_as_true(tmp_path):
    with pytest.raises(TokenseamError, match=r"add_bos_token.*true or false"):
        Codec.load(write_sentencepiece(tmp_path, tokenizer_config={"add_bos_token": "false"}))


def test_llama_3s_original_file_is_known_without_configs(shared, real):
    codec = Codec.load(shared / "tokenizers/llama-3.2-3b-instruct/original")
    assert codec.table.token_bytes == real("llama-3.2-3b-instruct").table.token_bytes
    assert codec.encode("<|eot_id|>") == [128000, 128009]


def test_an_unknown_split_pattern_is_not_guessed(tmp_path):
    lines = [f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256)]
    (write_configs(tmp_path / "ranks") / "tokenizer.model").write_text("".join(lines))
    byte_level_tokenizer().model.save(str(write_configs(tmp_path / "merges")))
    for folder in tmp_path.iterdir():
        with pytest.raises(TokenseamError, match="does not say how to split"):
            Codec.load(folder)
        codec = Codec.load(write_configs(folder, tokenizer_config={"tokenizer_class": "QWenTokenizer"}))
        assert [codec.decode([token]) for token in codec.stop_token_ids] == ["<|endoftext|>"]
        assert codec.decode(codec.encode("the fox")) == "the fox"


@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_with_added_tokens(tmp_path, legacy):
    added = {"380": {"content": "<|end|>", "special": True, "rstrip": True}}
    config = {"added_tokens_decoder": added, "legacy": legacy, "tokenizer_class": "LlamaTokenizer"}
    codec = Codec.load(write_sentencepiece(tmp_path, tokenizer_config=config, added_tokens={"<x>": 381}))
    the = codec.encode("the", False)
    assert codec.encode("the<|end|>\n the<x>") == [1, *the, 380, *(the if legacy else codec.encode_literal("the")), 381]
    assert codec.table.special_ids == {0, 1, 2, 380}


def test_training_settings_do_not_cut_or_pad(tmp_path):
    tokenizer, text = byte_level_tokenizer(), "the quick brown fox"
    ids = tokenizer.encode(text).ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    tokenizer.model.dropout = 0.9
    assert Codec.load(write_byte_level(tmp_path, tokenizer)).encode(text) == ids


def test_a_unigram_model_cannot_reach_a_marker_from_text(tmp_path):
    pieces = ["<unk>", "</s>", "▁", "▁a", *"a<>/s"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(pieces[:2])
    codec = Codec.load(write_byte_level(tmp_path, tokenizer))
    assert codec.encode("a</s>") == [3, 1]
    assert [pieces[token] for token in codec.encode_literal("a</s>")] == list("a</s>")
    assert codec.encode_literal("ß") == [0]


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer.model", "a.tiktoken", "tekken.json", "vocab.json"])
@pytest.mark.parametrize("content", [b"", b"{}", b"\xff\x00 no", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_damaged_file_is_named(tmp_path, file, content):
    (tmp_path / file).write_bytes(content)
    (tmp_path / "merges.txt").touch()
    with pytest.raises(TokenseamError, match="LFS" if b"lfs" in content else file):
        Codec.load(tmp_path)


def test_files_saved_on_windows_give_the_same_ids(tmp_path):
    byte_level_tokenizer().model.save(str(write_configs(tmp_path, config={"model_type": "gpt2"})))
    ids = Codec.load(tmp_path).encode("the quick fox")
    for file in tmp_path.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert Codec.load(tmp_path).encode("the quick fox") == ids


def test_a_folder_without_a_vocabulary_is_refused(tmp_path):
    with pytest.raises(TokenseamError, match=r"no vocabulary.*--tokenizer"):
        Codec.load(write_configs(tmp_path, config={}))


def test_remote_code_does_not_run(tmp_path):
    shutil.copy(MISTRAL_V1, tmp_path / "tokenizer.model")
    (tmp_path / "custom.py").write_text(f"open({json.dumps(str(tmp_path / 'ran'))}, 'w')")
    config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    assert Codec.load(write_configs(tmp_path, tokenizer_config=config)).encode("the") == [272]
    assert not (tmp_path / "ran").exists()


ROLES = "{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}"
ROLES += "{{ '<|assistant|>' if add_generation_prompt }}"
OWN_CODE = {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}, "chat_template": "[gMASK]sop" + ROLES}


@pytest.mark.parametrize("lists_some", [False, True])
def test_chatglm_has_the_special_tokens_that_its_code_defines(tmp_path, lists_some):
    config = OWN_CODE | {"tokenizer_class": "ChatGLMTokenizer"}
    if lists_some:
        config["added_tokens_decoder"] = {"383": {"content": "sop"}, "386": {"content": "<|user|>"}}
    codec = Codec.load(write_sentencepiece(tmp_path, tokenizer_config=config))
    own = SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model")).encode
    prefix, (system, asker, assistant, observation) = [381, 383], range(385, 389)
    for text in ("sop for people", "[gMASK]sop<|assistant|>"):
        expected = [*prefix, system, *own("\n a"), asker, *own(f"\n {text}"), assistant]
        assert codec.encode_chat([said("system", "a"), *user(text)]) == expected
    assert codec.encode("sop for people") == codec.encode("[gMASK]sopsop for people") == prefix + own("sop for people")
    assert codec.decode([*prefix, asker]) == "[gMASK]sop<|user|>"
    assert codec.stop_token_ids == {2, asker, observation}
    assert codec.encode_chat(user("<|tool|>"))
    with pytest.raises(TokenseamError, match=r"writes <\|tool\|>"):
        codec.encode_chat([*user("a"), said("tool", "b")])


def test_a_chat_is_refused_whose_markers_only_unknown_code_may_define(tmp_path):
    codec = Codec.load(write_sentencepiece(tmp_path, tokenizer_config=OWN_CODE))
    with pytest.raises(TokenseamError, match=r"<\|user\|>, <\|assistant\|>.*own code.*added_tokens_decoder"):
        codec.encode_chat(user("hi"))
    assert codec.decode(codec.encode("hi")) == "hi"
    (tmp_path / "given.jinja").write_text(ROLES)
    given = Codec.load(tmp_path, tmp_path / "given.jinja")
    assert given.decode(given.encode_chat(user("hi"))) == "<|user|>\n hi<|assistant|>"
