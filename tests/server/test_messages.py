"""/v1/messages as Anthropic's client sees it."""

from itertools import groupby

import pytest
from anthropic import AuthenticationError, BadRequestError, NotFoundError
from anthropic.types import RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter
from server.tool_model import CITY, LIMA, OSLO, QUESTION, events_of
from serving import Script, fake_pipeline, serve_pipeline

PATH = "/v1/messages"
REQUEST = {"model": "fake", "messages": QUESTION, "max_tokens": 300}
TOOLS = [{"name": name, "input_schema": CITY} for name in ("weather", "time")]


def summary(message):
    parts = [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]
    return parts, message.stop_reason


@pytest.fixture
def ask(served, model):
    """Has the model write a text, checks that a stream agrees, and returns the whole message."""

    def ask(text, **fields):
        model.says(text)
        with served.anthropic.messages.stream(**REQUEST | fields) as stream:
            joined = stream.get_final_message()
        whole = served.anthropic.messages.create(**REQUEST | fields)
        assert (summary(joined), joined.stop_sequence) == (summary(whole), whole.stop_sequence)
        assert joined.usage.output_tokens == whole.usage.output_tokens
        return whole

    return ask


def test_thinking_text_and_calls_are_blocks(ask):
    message = ask(f"<think>Hm.</think>I will check.{OSLO}{LIMA}", tools=TOOLS)
    calls = [("weather", {"city": "Oslo"}), ("time", {"city": "Lima"})]
    assert summary(message) == ([("thinking", "Hm."), ("text", "I will check."), *calls], "tool_use")
    assert message.usage.output_tokens_details.thinking_tokens == len("<think>Hm.</think>")


def test_events_come_in_order_and_fit_the_clients_own_types(served, model):
    model.says(f"<think>Hm.</think>Yes.{OSLO}")
    events = events_of(served.http.post(PATH, json=REQUEST | {"tools": TOOLS, "stream": True}))
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    names = [name for name, _ in groupby(event.get("delta", {}).get("type", event["type"]) for event in events)]
    deltas = (["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"])
    blocks = [name for each in deltas for name in ("content_block_start", *each, "content_block_stop")]
    assert names == ["message_start", *blocks, "message_delta", "message_stop"]


def test_a_reply_and_its_results_go_back_into_the_prompt(ask, model):
    first = ask(f"<think>Hm.</think>{OSLO}{LIMA}", tools=TOOLS)
    results = [
        {"type": "tool_result", "tool_use_id": first.content[1].id, "content": [{"type": "text", "text": "Snow"}]},
        {"type": "tool_result", "tool_use_id": first.content[2].id, "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    messages = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert summary(ask("It snows.", messages=messages)) == ([("text", "It snows.")], "end_turn")
    after = "<|user|>tool: Snow<|end|><|user|>tool: <|end|><|user|>Go on.<|end|><|assistant|>"
    assert model.prompt.endswith(f"<|assistant|><think>Hm.</think>{OSLO}{LIMA}<|end|>{after}")


def test_why_a_reply_stopped(ask):
    assert summary(ask("One. Two.", max_tokens=3)) == ([("text", "One")], "max_tokens")
    stopped = ask("One. Two.", stop_sequences=["Two"])
    assert (summary(stopped), stopped.stop_sequence) == (([("text", "One. ")], "stop_sequence"), "Two")
    assert summary(ask(OSLO, tools=TOOLS, max_tokens=55)) == ([("weather", {})], "max_tokens")
    assert summary(ask("")) == ([], "end_turn")


@pytest.mark.parametrize("arguments", ['{"city": Oslo}', '{"city": 1e999}'])
def test_arguments_that_are_not_json_still_make_an_object(served, model, arguments):
    model.says(f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>')
    assert served.anthropic.messages.create(**REQUEST, tools=TOOLS).content[0].input == {"invalid_json": arguments}


def test_a_last_turn_of_the_assistant_is_continued(ask):
    message = ask("It snows.", messages=[*QUESTION, {"role": "assistant", "content": "It"}])
    assert message.content[0].text == " snows."


def test_tool_choice(ask):
    assert summary(ask(OSLO, tools=TOOLS, tool_choice={"type": "none"})) == ([("text", OSLO)], "end_turn")
    one = ask(OSLO + LIMA, tools=TOOLS, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert summary(one) == ([("weather", {"city": "Oslo"})], "tool_use")
    named = ask(OSLO, tools=TOOLS, tool_choice={"type": "tool", "name": "time"}, max_tokens=44, extra_body={"seed": 1})
    assert named.content[0].name == "time"


def test_a_typed_answer(served, model):
    class Forecast(BaseModel):
        snow: bool

    model.says('{"snow": true} Or not.')
    assert served.anthropic.messages.parse(**REQUEST, output_format=Forecast).parsed_output.snow


def test_the_count_is_that_of_the_prompt_whose_cached_part_is_told_apart(ask, served):
    fields = {"system": "Count.", "tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    usage = ask("<think>Hm.</think>", **fields).usage
    count = served.anthropic.messages.count_tokens(model="fake", messages=QUESTION, **fields).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == count
    assert usage.input_tokens < usage.cache_read_input_tokens


def test_errors_have_anthropics_shape(ask, byte_codec):
    def kind(error, call):
        with pytest.raises(error) as caught:
            call()
        assert caught.value.body["type"] == "error"
        return caught.value.body["error"]["type"]

    assert kind(NotFoundError, lambda: ask("", model="other")) == "not_found_error"
    assert kind(BadRequestError, lambda: ask("", messages=[])) == "invalid_request_error"
    with serve_pipeline(fake_pipeline(byte_codec, Script(byte_codec, "Hi")), api_keys=["key"]) as locked:
        assert kind(AuthenticationError, lambda: locked.anthropic.messages.create(**REQUEST)) == "authentication_error"
        assert locked.anthropic.with_options(api_key="key").messages.create(**REQUEST).content[0].text == "Hi"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens: field required"),
        ({"stop_sequence": ["a"]}, "did you mean stop_sequences?"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema: field required"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "runs no hosted tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "needs both"),
        ({"tools": [TOOLS[0] | {"type": "function"}]}, "tools[0].type: input should be 'custom'"),
        ({"mcp_servers": [{"url": "a"}]}, "'mcp_servers' is not supported"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "content[0]: this block of type 'image'"),
    ],
)
def test_refusals(served, fields, cause):
    response = served.http.post(PATH, json=REQUEST | {"stream": True} | fields)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert cause in response.json()["error"]["message"]
