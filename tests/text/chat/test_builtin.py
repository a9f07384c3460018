import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from vocabularies import MISTRAL_DATA, MISTRAL_V1, MISTRAL_V3, TEKKEN, cached_codec, said, user, write_byte_level

from tokenseam import Codec, TokenseamError

CHAT = [said("system", "Be brief."), *user("hi"), said("assistant", "Hello!"), *user("写一首诗")]


@pytest.mark.parametrize("template", [(), ("baichuan",)])
def test_baichuan_2(real, template):
    codec = real("baichuan2-13b-chat", *template)
    assert codec.encode_chat(user("hi")) == [195, 6508, 196]
    assert codec.encode_chat(CHAT) == [6363, 9116, 72, 195, 6508, 196, 23160, 73, 195, 93041, 15646, 93392, 196]
    with pytest.raises(TokenseamError, match="only user and assistant"):
        codec.encode_chat([*CHAT, said("tool", "5")])


def test_baichuan_1_has_the_same_role_ids_under_other_names(shared, tmp_path):
    (tmp_path / "model.gguf").symlink_to(shared / "tokenizers/gguf/ggml-vocab-baichuan.gguf")
    (tmp_path / "generation_config.json").write_text('{"user_token_id": 195, "assistant_token_id": 196}')
    codec = Codec.load(tmp_path)
    assert codec.render_chat(user("hi")) == "<reserved_102>hi<reserved_103>"
    assert codec.decode([195, 196]) == "<reserved_102><reserved_103>"
    assert ({195, 196} <= codec.table.control_ids, codec.stop_token_ids) == (True, {2})


def test_baichuan_is_refused_for_other_vocabularies(tmp_path):
    with pytest.raises(TokenseamError, match="role tokens"):
        Codec.load(write_byte_level(tmp_path), "baichuan")


def test_qwen_1_is_known_by_its_chat_format(tmp_path):
    codec = Codec.load(write_byte_level(tmp_path, generation_config={"chat_format": "chatml"}))
    turns = "<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert codec.render_chat(user("hi")) == "<|im_start|>system\nYou are a helpful assistant." + turns
    assert codec.render_chat(CHAT[:2]) == "<|im_start|>system\nBe brief." + turns
    assert codec.stop_token_ids == {2}
    assert Codec.load(write_byte_level(tmp_path, generation_config={"chat_format": "raw"})).chat_template is None


def test_chatml_equals_yis_own_template(real):
    assert real("yi-6b-chat", "chatml").encode_chat(CHAT) == real("yi-6b-chat").encode_chat(CHAT)


def test_llama_2_encodes_each_exchange_alone(real):
    codec = real("llama-2-7b", "llama-2")
    first = codec.encode("[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nhi [/INST] Hello! ")
    assert codec.encode_chat(CHAT) == [*first, 2, *codec.encode("[INST] 写一首诗 [/INST]")]


CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": '{"a": "é"}'}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds", "parameters": {"type": "object"}}}]


def test_mistrals_chats_go_through_its_library():
    library, codec = MistralTokenizer.from_file(MISTRAL_V3), cached_codec(MISTRAL_V3)
    used = [*user("hi"), said("assistant", None, tool_calls=[CALL]), said("tool", "5", tool_call_id="abcdefghi")]
    for messages, tools in ((CHAT, None), (used, TOOLS)):
        expected = library.encode_chat_completion(ChatCompletionRequest.from_openai(messages, tools)).tokens
        assert codec.encode_chat(messages, tools) == expected


def test_mistrals_last_turn_is_open_or_closed_as_asked():
    codec = cached_codec(TEKKEN)
    prompt, answered = codec.encode_chat(user("hi")), [*user("hi"), said("assistant", "Hello")]
    assert codec.encode_chat(answered, continue_final_message=True) == prompt + codec.encode_literal("Hello")
    assert codec.encode_chat(answered, None, False) == [*prompt, *codec.encode_literal("Hello"), 2]
    assert codec.encode_chat([*user("hi"), said("assistant", "")], continue_final_message=True) == prompt


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([said("tool", "5")], {}, "mistral-common refuses.*lacks 'tool_call_id'"),
        ([said("narrator", "hi")], {}, "mistral-common refuses"),
        (user("hi"), {"documents": [{"text": "a"}]}, "no place for 'documents'"),
        (user("hi"), {"template_kwargs": {"enable_thinking": True}}, "no place for 'enable_thinking'"),
    ],
)
def test_mistrals_refusals_are_ours(messages, options, cause):
    with pytest.raises(TokenseamError, match=cause):
        cached_codec(MISTRAL_V3).encode_chat(messages, **options)


@pytest.mark.parametrize("model", [MISTRAL_V3, TEKKEN], ids=["v3", "tekken"])
@pytest.mark.parametrize("prefill", ["Sure ", "Sure\n", "Sure  ", " "])
def test_mistrals_prefill_keeps_its_trailing_whitespace(model, prefill):
    codec = cached_codec(model)
    text = codec.render_chat([*user("hi"), said("assistant", prefill)], continue_final_message=True)
    assert text.removeprefix(codec.render_chat(user("hi"))) in (prefill, " " + prefill)


def test_mistrals_early_versions_lose_nothing_silently():
    with pytest.raises(TokenseamError, match="no place for 'tools'"):
        cached_codec(MISTRAL_V1).encode_chat(user("hi"), TOOLS)
    second = Codec.load(MISTRAL_DATA / "mistral_instruct_tokenizer_240216.model.v2")
    result = said("tool", "57", name="add", tool_call_id="abcdefghi")
    used = [*user("hi"), said("assistant", None, tool_calls=[CALL]), result]
    assert "57" in second.render_chat(used, TOOLS)
    with pytest.raises(TokenseamError, match="would drop message 2"):
        second.encode_chat([*used, said("assistant", "ok"), *user("more")], TOOLS)
