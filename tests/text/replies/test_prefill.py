"""A final message is continued as it was given, and whatever a reply held can be sent back."""

import json

import pytest
from round_trip import QUESTION, codec_of, parsed, turn_of
from small_templates import MARKERS
from vocabularies import MISTRAL_V3, cached_codec

from tokenseam import TokenseamError
from tokenseam.text.replies.plan import plan_reply

# As Qwen3's does, it takes a block out of the content, and writes one for every last turn.
REWRITING = """\
{%- for m in messages %}{{ '<|turn|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' %}{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}{% endif %}
{{- m.content.split('</think>')[-1] | trim }}<|end|>
{%- endfor %}{% if add_generation_prompt %}{{ '<|turn|>assistant\\n' + START }}{% endif %}"""


def continued(codec, **message):
    """What follows the question, and the reasoning and content of a reply that goes on."""
    ids = codec.encode_chat([QUESTION, {"role": "assistant"} | message], continue_final_message=True)
    plan = plan_reply(codec, ids, continues=True)
    return codec.decode(ids).rpartition(QUESTION["content"])[2], parsed(plan, " a</think>b")[:2], ids


@pytest.mark.parametrize("markers", [MARKERS, ()])
@pytest.mark.parametrize(
    ("start", "message", "written", "is_open"),
    [
        ("", {"content": "<think>\nFirst I"}, "<think>\nFirst I", True),
        ("<think>", {"content": "<think>First I"}, "<think>First I", True),
        ("", {"content": "<think>So</think> It"}, "<think>So</think> It", False),
        ("<think>", {"content": "So</think>It"}, "<think>\nSo</think>It", False),
        ("", {"content": "\n It is </think> "}, "<think>\n\n</think>\n\n\n It is </think> ", False),
        ("", {"content": "", "reasoning": "First I"}, "<think>\nFirst I", True),
        ("", {"content": "It", "reasoning": "So"}, "<think>\nSo\n</think>\n\nIt", False),
    ],
)
def test_a_prefill_is_neither_changed_nor_given_a_second_block(byte_codec, markers, start, message, written, is_open):
    text, reply, _ = continued(byte_codec(REWRITING.replace("START", repr(start)), markers), **message)
    assert text == f"<|end|><|turn|>assistant\n{written}"
    assert reply == ((" a", "b") if is_open else ("", "a</think>b"))


def test_a_prefill_may_open_a_channel_but_not_forge_a_turn(form_codec):
    codec, opener = form_codec("channels"), "<|channel|>analysis<|body|>"
    *_, ids = continued(codec, content=opener + "So<|end|>")
    assert ids == codec.encode_chat([QUESTION]) + codec.encode(opener, False) + codec.encode_literal("So<|end|>")


def test_reasoning_with_no_markers_cannot_be_continued(form_codec):
    with pytest.raises(TokenseamError, match="no markers"):
        continued(form_codec("tags"), content="It", reasoning="So")


@pytest.mark.parametrize(
    ("name", "opener"),
    [
        ("Qwen-Qwen3-0.6B", "<think>\n"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "<think>\n"),
        ("2026/GLM-4.7-Flash", "<think>"),
        ("2026/google-gemma-4-31B-it", "<|channel>thought\n"),
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|>"),
    ],
)
def test_real_templates_go_on_inside_one_block(shared, tmp_path, name, opener):
    codec = codec_of(tmp_path, (shared / "templates" / f"{name}.jinja").read_text())
    prompt = codec.render_chat([QUESTION], template_kwargs={"enable_thinking": True}).rpartition("?")[2]
    text, (thought, _), _ = continued(codec, content=opener + "First I")
    assert text == prompt.removesuffix(opener) + opener + "First I"
    assert thought.startswith(" a")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"a": [1, {"b": "cu', {"a": [1, {"b": "cu"}]}),
        ('{"a": "x\\u00', {"a": "x"}),
        ('{"a": "x\\ud83d', {"a": "x"}),
        ('{"a": 1, "b": tr', {"a": 1}),
        ("{", {}),
        ('{"a": oops}', {"invalid_json": '{"a": oops}'}),
        ('{"a": "\\ud800"}', {"invalid_json": '{"a": "\\ud800"}'}),
    ],
)
def test_broken_arguments_can_be_sent_back(form_codec, arguments, expected):
    assert json.dumps(expected) in form_codec("tags").render_chat([QUESTION, turn_of([("f", arguments)])])


def test_mistral_common_takes_back_a_cut_call_and_an_empty_reply():
    result = {"role": "tool", "content": "Cut.", "tool_call_id": "abcdefgh0"}
    messages = [QUESTION, turn_of([("f", '{"a": "cu')]), result, {"role": "assistant", "content": ""}, QUESTION]
    assert '{"a": "cu"}' in cached_codec(MISTRAL_V3).render_chat(messages)


@pytest.mark.parametrize(
    "name", ["openai-gpt-oss-120b", "llama-cpp-deepseek-r1", "2026/mistralai-Ministral-3-14B-Reasoning-2512"]
)
def test_real_templates_take_back_what_they_would_refuse(shared, tmp_path, name):
    codec = codec_of(tmp_path, (shared / "templates" / f"{name}.jinja").read_text())
    result = {"role": "tool", "content": "Cut.", "tool_call_id": "abcdefgh0"}
    cut_thought = {"role": "assistant", "content": "", "reasoning": "So"}
    messages = [QUESTION, cut_thought, QUESTION, turn_of([("f", '{"a": "cu')], "Wait.", "Hm."), result]
    assert '{"a": "cu"}' in codec.render_chat(messages)
