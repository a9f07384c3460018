"""Tool calls and reasoning as the official client sees them, from a scripted model."""

import json
from contextlib import contextmanager

import pytest
from byte_model import write_byte_model
from openai import BadRequestError
from server.tool_model import CITY, LIMA, OSLO, QUESTION, TEMPLATE
from serving import Script, fake_pipeline, serve_pipeline

from tokenseam import Codec

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY | {"additionalProperties": False}}}
    for name in ("weather", "time")
]


@contextmanager
def asking(codec, cue="<|assistant|>"):
    """Gives a function that has the model write a text, checks that a stream agrees, and returns the whole choice."""
    script = Script(codec, cue=cue)

    def ask(text, messages=QUESTION, **fields):
        script.text = text
        request = {"model": "fake", "messages": messages, "temperature": 0, "extra_body": {"max_tokens": 300} | fields}
        (whole,) = served.openai.chat.completions.create(**request).choices
        with served.openai.chat.completions.stream(**request) as stream:
            (joined,) = stream.until_done().current_completion_snapshot.choices
        assert summary(joined) == summary(whole)
        return whole

    with serve_pipeline(fake_pipeline(codec, script, window=4096)) as served:
        ask.http = served.http
        yield ask


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content or "", calls, choice.finish_reason


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    with asking(Codec.load(write_byte_model(tmp_path_factory.mktemp("tools"), TEMPLATE))) as ask:
        yield ask


def test_reasoning_content_and_two_calls(ask):
    choice = ask(f"<think>Hm.</think>I will check.{OSLO}{LIMA}", tools=TOOLS)
    calls = [("weather", '{"city": "Oslo"}'), ("time", '{"city": "Lima"}')]
    assert summary(choice) == ("Hm.", "I will check.", calls, "tool_calls")
    assert choice.message.reasoning_content == "Hm."
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_a_call_and_its_result_go_back_into_the_prompt(ask):
    message = ask(OSLO, tools=TOOLS).message
    assert message.content is None
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Snow"}
    messages = [*QUESTION, message.model_dump(), result]
    assert summary(ask("It snows.", messages, tools=TOOLS)) == (None, "It snows.", [], "stop")
    prompt = ask.http.post("/tokenize", json={"messages": messages, "tools": TOOLS, "return_token_strs": True}).json()
    assert "".join(prompt["token_strs"]).endswith(f"<|assistant|>{OSLO}<|end|><|user|>tool: Snow<|end|><|assistant|>")


def test_tool_choice_none_leaves_the_text_alone(ask):
    assert summary(ask(OSLO, tools=TOOLS, tool_choice="none")) == (None, OSLO, [], "stop")


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [("required", {"weather", "time"}), ({"type": "function", "function": {"name": "time"}}, {"time"})],
)
def test_a_forced_call_comes_from_a_model_that_would_rather_talk(ask, tool_choice, names):
    # Off its script the model has no preference, and would otherwise open <think> and never close it.
    bias = {str(ord("h")): -1}
    _, content, [(name, arguments)], reason = summary(ask("No.", tools=TOOLS, tool_choice=tool_choice, logit_bias=bias))
    assert (content, reason) == ("", "tool_calls")
    assert name in names
    assert json.loads(arguments) in ({"city": "Oslo"}, {"city": "Lima"})


def test_a_call_that_is_cut_short_says_length_and_can_be_sent_back(ask):
    choice = ask(OSLO, tools=TOOLS, max_tokens=55)
    assert summary(choice) == (None, "", [("weather", '{"city": "O')], "length")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Not JSON."}
    assert ask("Sorry.", [*QUESTION, choice.message.model_dump(), result], tools=TOOLS).message.content == "Sorry."


def test_reasoning_that_the_template_opens(ask):
    thinking = {"chat_template_kwargs": {"thinking": True}}
    assert summary(ask("<think>Hm.</think>Yes.", **thinking)) == ("Hm.", "Yes.", [], "stop")
    assert summary(ask("<think>Hm.</think>Yes.", **thinking, include_reasoning=False)) == (None, "Yes.", [], "stop")


def test_stop_strings_and_formats_apply_after_the_reasoning(ask):
    assert summary(ask("<think>A. B.</think>C. D.", stop=".")) == ("A. B.", "C", [], "stop")
    choice = ask("<think>Hm.</think>maybe", structured_outputs={"choice": ["may", "must"]})
    assert summary(choice) == ("Hm.", "may", [], "stop")


def test_tools_work_together_with_a_format(ask):
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert summary(ask(OSLO, **fields)) == (None, "", [("weather", '{"city": "Oslo"}')], "tool_calls")
    assert summary(ask('{"rain": true}', **fields)) == (None, '{"rain": true}', [], "stop")


def test_a_call_inside_an_unclosed_block_is_the_call(ask):
    assert summary(ask(f"<think>Hm.{OSLO}", tools=TOOLS)) == (
        "Hm.",
        "",
        [("weather", '{"city": "Oslo"}')],
        "tool_calls",
    )


def test_tools_are_refused_where_the_template_would_drop_them(client):
    with pytest.raises(BadRequestError, match="tools"):
        client.chat.completions.create(model="fake", messages=QUESTION, tools=TOOLS)


@pytest.mark.parametrize(
    ("template", "cue", "text"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "assistant\n", OSLO.replace(">{", ">\n{").replace("}<", "}\n<")),
        (
            "meta-llama-Llama-3.2-3B-Instruct",
            "<|end_header_id|>\n\n",
            '{"name": "weather", "parameters": {"city": "Oslo"}}',
        ),
        (
            "mistralai-Mistral-Nemo-Instruct-2407",
            "[/INST]",
            '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]',
        ),
    ],
)
def test_a_round_trip_with_real_templates(shared, byte_folder, template, cue, text):
    tools = [tool | {"function": tool["function"] | {"description": "Looks it up."}} for tool in TOOLS]
    with asking(Codec.load(byte_folder, shared / "templates" / f"{template}.jinja"), cue) as ask:
        choice = ask(text, tools=tools)
        assert summary(choice) == (None, "", [("weather", '{"city": "Oslo"}')], "tool_calls")
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Snow"}
        messages = [*QUESTION, choice.message.model_dump(), result]
        assert ask.http.post("/tokenize", json={"messages": messages, "tools": tools}).status_code == 200
