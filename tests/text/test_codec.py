import subprocess
import sys

import numpy as np
import pytest
from fakes import fake_llm, random_model
from vocabularies import GPT2, MISTRAL_V1, cached_codec, said, user
from watching import stream, watch

from tokenseam import Codec, SamplingParams, TokenseamError


@pytest.mark.parametrize("name", ["mistral-7b-instruct-v0.2", "llama-3.2-3b-instruct"])
def test_a_chat_has_one_bos_through_every_entry(real, name):
    codec = real(name)
    chat = [*user("hi"), said("assistant", "Hello"), *user("bye")]
    llm, params = fake_llm(codec, random_model(len(codec.table.token_bytes))), SamplingParams(max_tokens=1)
    text = codec.render_chat(chat)
    for ids in (
        codec.encode_chat(chat),
        llm.chat(chat, params)[0].prompt_token_ids,
        llm.generate(text, params)[0].prompt_token_ids,
        codec.encode_pair(text, " Bye")[0],
    ):
        assert (ids[0], ids.count(ids[0])) == (codec.bos_token_id, 1)


def test_plain_text_gets_bos_where_the_files_ask(real):
    assert real("llama-2-7b").encode("hi") == [1, *real("llama-2-7b").encode("hi", False)]
    assert real("llama-3.2-3b-instruct").encode("") == [128000]
    for name in ("yi-6b-chat", "baichuan2-13b-chat", "qwen-7b-chat", "phi-3-mini"):
        assert real(name).encode("") == []


def test_nothing_is_added_to_ids():
    llm = fake_llm(cached_codec(MISTRAL_V1), random_model(32000))
    assert llm.generate([5, 6], SamplingParams(max_tokens=1))[0].prompt_token_ids == [5, 6]


def test_markers_count_in_a_raw_prompt(real):
    assert real("yi-6b-chat").encode("<|im_start|><|endoftext|>") == [6, 2]
    assert real("qwen-7b-chat").encode("<|im_start|><|extra_204|>") == [151644, 151850]
    assert real("baichuan2-13b-chat").encode("<reserved_106>hi</s>") == [195, 6508, 2]


def test_an_output_keeps_its_leading_spaces(real):
    codec = real("llama-2-7b")
    assert "".join(stream(watch(codec, [1, 13], max_tokens=2), [1678, 736])) == "    return"
    assert codec.decode([1678, 736]) == "   return"


def test_a_character_over_several_tokens_is_streamed_whole():
    codec = cached_codec(MISTRAL_V1)
    ids = codec.encode_literal("🦩")
    assert stream(watch(codec, [1, 13], max_tokens=4), ids) == ["", "", "", "🦩"]
    assert b"".join(map(codec.table.bytes_of, ids)) == "🦩".encode()


def test_an_added_token_is_its_own_utf8(real):
    table = real("deepseek-coder-6.7b-instruct").table
    assert (table.bytes_of(32009), table.bytes_of(32013)) == ("ü".encode(), "<｜begin▁of▁sentence｜>".encode())


def test_decoding_skips_special_and_padding_ids():
    codec = cached_codec(MISTRAL_V1)
    assert codec.decode(np.array([*codec.encode("hi"), 2, 32005]), skip_special_tokens=True) == "hi"


def test_bad_words_have_no_dummy_space(real, smollm):
    assert real("llama-2-7b").bad_words_token_ids(["the", " the"]) == [[1552], [278]]
    assert list(map(len, cached_codec(smollm).bad_words_token_ids(["twice"]))) == [2, 1]


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("encode", [b"hi"], "must be a string"),
        ("encode", ["\ud83d"], "lone surrogate"),
        ("decode", [[-1]], "whole number"),
        ("decode", ["hi"], "whole number"),
        ("decode", [5], "list of ids"),
        ("decode", [np.array(5)], "list of ids"),
        ("decode", [b"hi"], "list of ids"),
        ("encode_pair", ["a", None], "must be a string"),
        ("encode_choices", ["a", "bc"], "list of strings"),
        ("bad_words_token_ids", [["a", " "]], "blank"),
    ],
)
def test_wrong_calls_are_refused(method, arguments, cause):
    with pytest.raises(TokenseamError, match=cause):
        getattr(cached_codec(GPT2), method)(*arguments)


@pytest.mark.parametrize("option", ["model", "chat_template", "tokenizer"])
@pytest.mark.parametrize(
    ("given", "cause"),
    [(5, "name or a path"), ("/" + "a" * 5000, "too long"), ("~no-such-user/a", "home directory")],
    ids=["number", "overlong", "unknown user"],
)
def test_a_wrong_location_is_refused(option, given, cause):
    with pytest.raises(TokenseamError, match=cause):
        Codec.load(**{"model": MISTRAL_V1, option: given})


def test_a_template_given_as_text_is_told_from_a_missing_file():
    with pytest.raises(TokenseamError, match="save it in a file"):
        Codec.load(MISTRAL_V1, "{{ messages }}" * 100)


def test_loading_imports_no_runtime_and_no_other_formats_library():
    script = f"import sys, tokenseam; tokenseam.Codec.load({str(MISTRAL_V1)!r}).encode('hi'); print(*sys.modules)"
    modules = set(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split())
    assert "sentencepiece" in modules
    assert not modules & {"openvino", "torch", "transformers", "tokenizers", "tiktoken", "mistral_common", "gguf"}
