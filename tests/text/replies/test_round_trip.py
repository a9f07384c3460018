"""What a template writes for random calls and reasoning comes back, and passes the grammar."""

import pytest
from round_trip import (
    FRAGMENTS,
    QUESTION,
    SCHEMAS,
    check_round_trips,
    codec_of,
    parsed,
    prompt_and_reply,
    tools_of,
    written_text,
)
from small_templates import FORMS, MARKERS, UNREADABLE

from tokenseam import StructuredOutputsParams, TokenseamError
from tokenseam.text.replies.format import reply_format
from tokenseam.text.replies.plan import plan_reply

# A string with no quotes around it cannot hold what ends it, or start as a quoted one does.
PLAIN = [each for each in FRAGMENTS if not set(each) & set(",)\"'")]
REFUSED = {
    "LFM2.5-Instruct": "does not write a call's name and arguments",
    "fireworks-ai-llama-3-firefunction-v2": "fails on a chat with ordinary tools",
    **dict.fromkeys(
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"), "ignores"
    ),
    **dict.fromkeys(("HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct"), "ignores"),
    **{f"template_{name}": "ignores" for name in ("alpaca", "baichuan", "baichuan.old-2024-01", "chatml")},
}
THINK = ("<think>", "</think>")
REASONING = {
    **dict.fromkeys(("GLM-4.6", "GLM-4.7-Flash", "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "Kimi-K2-Thinking"), THINK),
    **dict.fromkeys(("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"), THINK),
    **dict.fromkeys(("deepseek-ai-DeepSeek-V3.2", "llama-cpp-deepseek-r1", "HuggingFaceTB-SmolLM3-3B"), THINK),
    "LFM2.5-Instruct": THINK,
    "Apertus-8B-Instruct": ("<|inner_prefix|>", "<|inner_suffix|>"),
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": ("<|START_THINKING|>", "<|END_THINKING|>"),
    "google-gemma-4-31B-it": ("<|channel>thought\n", "<channel|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[THINK]", "[/THINK]"),
    "openai-gpt-oss-120b": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "upstage-Solar-Open-100B": ("<|think|>", "<|end|><|begin|>assistant<|content|>"),
}


@pytest.fixture(scope="module")
def real_codecs(shared, tmp_path_factory):
    paths = sorted((shared / "templates").rglob("*.jinja"))
    assert len(paths) >= 38
    return {path.stem: codec_of(tmp_path_factory.mktemp("model"), path.read_text()) for path in paths}


@pytest.mark.parametrize("markers", [MARKERS, ()], ids=["tokens", "text"])
@pytest.mark.parametrize("form", [each for each in FORMS if each not in UNREADABLE])
def test_each_form(form_codec, form, markers):
    codec = form_codec(form, thinks=True, markers=markers)
    assert "thought" in check_round_trips(codec, 5, 3, PLAIN if form == "unquoted" else FRAGMENTS)


def test_channels(form_codec):
    assert check_round_trips(form_codec("channels"), 6) == {"thought"}


def test_every_real_template_is_read_back_or_refused(real_codecs):
    for name, codec in real_codecs.items():
        if name in REFUSED:
            with pytest.raises(TokenseamError, match=REFUSED[name]):
                plan_reply(codec, [], tools_of(SCHEMAS))
        else:
            check_round_trips(codec, 6, 1, PLAIN if "pythonic" in name else FRAGMENTS)


def test_every_real_template_has_its_reasoning_set_apart(real_codecs):
    assert {name for name, codec in real_codecs.items() if reply_format(codec, False).layout.reasoning} == {*REASONING}
    for name, (opener, closer) in REASONING.items():
        codec = real_codecs[name]
        prompt = codec.encode_chat([QUESTION], template_kwargs={"enable_thinking": True, "thinking": True})
        plan = plan_reply(codec, prompt)
        text = ("" if plan.reply.reasoning.opened_by_prompt else opener) + f"Hm.{closer}Yes."
        reply = [*codec.encode(text, False), min(codec.stop_token_ids)]
        assert parsed(plan, *written_text(codec, prompt, plan, reply)) == ("Hm.", "Yes.", []), name


@pytest.mark.parametrize("thought", ["", "Hm."])
def test_a_format_takes_every_real_template_s_own_answer(real_codecs, thought):
    for name in REASONING:
        codec, turn = real_codecs[name], {"role": "assistant", "content": "yes", "reasoning": thought}
        prompt, reply = prompt_and_reply(codec, turn, None)
        plan = plan_reply(codec, prompt, shape=StructuredOutputsParams(choice=["yes", "no"]))
        expected = thought if thought in codec.decode(reply) else ""
        assert parsed(plan, written_text(codec, prompt, plan, reply)) == (expected, "yes", []), name
