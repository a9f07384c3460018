import pytest

from tokenseam.text.replies.call_form import Slot
from tokenseam.text.replies.format import reply_format
from tokenseam.text.reply import Reasoning

THINK = Reasoning("<think>", "</think>", False)
OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
HERMES = ("<tool_call>\n", OBJECT, "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
LLAMA = ("", '{"name": "NAME", "parameters": ARGUMENTS}', None, "")
MISTRAL_LIST = ("[TOOL_CALLS][", '{"name": "NAME", "arguments": ARGUMENTS, "id": "ID"}', ", ", "]")
MISTRAL_MARKERS = ("[TOOL_CALLS]", "NAME[CALL_ID]ID[ARGS]ARGUMENTS", "[TOOL_CALLS]", "")
IGNORED, UNPARSED = "ignored", "unparsed"


def reasoning_of(codec):
    """The same with tools and without."""
    (reasoning,) = {reply_format(codec, with_tools).reasoning for with_tools in (False, True)}
    return reasoning


def calls_of(codec):
    found = reply_format(codec, with_tools=True)
    if not (form := found.calls):
        return UNPARSED if found.shows_tools else IGNORED
    call = "".join(part.name if isinstance(part, Slot) else part for part in form.call)
    return form.opening, call, form.between, form.closing


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize(
    ("form", "expected"),
    [("tags", HERMES), ("bare", LLAMA), ("list", MISTRAL_LIST), ("markers", MISTRAL_MARKERS), ("python", UNPARSED)],
)
def test_each_form_is_found(form_codec, form, expected, thinks):
    codec = form_codec(form, thinks)
    assert calls_of(codec) == expected
    assert reasoning_of(codec) == (THINK if thinks else None)


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("'<think>\\n'", THINK),
        ("'[THINK]'", Reasoning("[THINK]", "[/THINK]", False)),
        ("('<think>\\n\\n</think>\\n' if enable_thinking is false else '')", THINK),
        ("('<think>' if enable_thinking else '')", THINK),
    ],
)
def test_reasoning_is_found_in_the_generation_prompt(form_codec, start, expected):
    codec = form_codec("tags", start=start)
    assert reasoning_of(codec) == expected
    assert calls_of(codec) == HERMES


def test_reasoning_is_found_where_old_turns_lose_it(byte_codec):
    codec = byte_codec("{% for m in messages %}<|turn|>{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}")
    assert reasoning_of(codec) == THINK


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{{ raise_exception('no') }}",
        "{% for m in messages %}{{ m.content }}{{ '<AI>' * loop.first }}{% endfor %}",
    ],
)
def test_a_model_with_neither_has_a_plain_format(byte_codec, template, caplog):
    codec = byte_codec(template)
    reply_format(codec, with_tools=False)
    assert not caplog.records
    assert (calls_of(codec), reasoning_of(codec)) == (IGNORED, None)


def test_a_model_is_probed_once(form_codec):
    codec = form_codec("tags")
    assert reply_format(codec, True) is reply_format(codec, True)


@pytest.mark.parametrize(
    ("template", "calls", "reasoning"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", HERMES, None),
        ("Qwen-Qwen3-0.6B", HERMES, THINK),
        ("NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use", HERMES, None),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", HERMES, None),
        ("ibm-granite-granite-4.0", HERMES, None),
        ("meta-llama-Llama-3.1-8B-Instruct", LLAMA, None),
        ("meta-llama-Llama-3.2-3B-Instruct", LLAMA, None),
        ("meta-llama-Llama-3.3-70B-Instruct", LLAMA, None),
        ("mistralai-Mistral-Nemo-Instruct-2407", MISTRAL_LIST, None),
        ("Mistral-Small-3.2-24B-Instruct-2506", MISTRAL_MARKERS, None),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", IGNORED, THINK),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", IGNORED, THINK),
        ("HuggingFaceTB-SmolLM3-3B", IGNORED, THINK),
        ("GLM-4.6", UNPARSED, THINK),
        ("Qwen3-Coder", UNPARSED, None),
        ("CohereForAI-c4ai-command-r-plus-tool_use", UNPARSED, None),
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", UNPARSED, None),
        ("meetkai-functionary-medium-v3.2", UNPARSED, None),
        ("openai-gpt-oss-120b", UNPARSED, None),
        ("google-gemma-2-2b-it", IGNORED, None),
        ("microsoft-Phi-3.5-mini-instruct", IGNORED, None),
        ("template_alpaca", IGNORED, None),
        ("template_baichuan", IGNORED, None),
        ("template_chatml", IGNORED, None),
    ],
)
def test_real_templates(shared, byte_codec, template, calls, reasoning):
    codec = byte_codec((shared / "templates" / f"{template}.jinja").read_text())
    assert (calls_of(codec), reasoning_of(codec)) == (calls, reasoning)
