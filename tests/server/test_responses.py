"""/v1/responses as OpenAI's client sees it."""

from itertools import groupby

import pytest
from openai import BadRequestError, NotFoundError
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from server.tool_model import CITY, LIMA, OSLO, QUESTION, call_of, events_of

from tokenseam.server import limits

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": name, "parameters": CITY} for name in ("weather", "time")]
PATCH = {"type": "custom", "name": "patch", "description": "Edits a file."}
EVERYTHING = f"<think>Hm.</think>I will check.{OSLO}{LIMA}"


def summary(response):
    return [
        (item.type, item.content[0].text)
        if item.type in ("message", "reasoning")
        else (item.name, item.arguments if item.type == "function_call" else item.input)
        for item in response.output
    ]


@pytest.fixture
def ask(served, model):
    """Has the model write a text, checks that a stream agrees, and returns the whole response."""

    def ask(text, input="Oslo?", **fields):
        model.says(text)
        request = {"model": "fake", "input": input} | fields
        *_, last = served.openai.responses.create(**request, stream=True)
        whole = served.openai.responses.create(**request)
        assert (summary(last.response), last.type) == (summary(whole), f"response.{whole.status}")
        assert last.response.usage.output_tokens_details == whole.usage.output_tokens_details
        return whole

    return ask


def test_reasoning_text_and_calls_are_items(ask):
    response = ask(EVERYTHING, tools=TOOLS)
    calls = [("weather", '{"city": "Oslo"}'), ("time", '{"city": "Lima"}')]
    assert summary(response) == [("reasoning", "Hm."), ("message", "I will check."), *calls]
    assert {item.status for item in response.output} == {response.status} == {"completed"}
    assert response.usage.output_tokens_details.reasoning_tokens == len("<think>Hm.</think>")
    assert response.usage.total_tokens == response.usage.input_tokens + response.usage.output_tokens


def test_events_come_in_order_and_fit_the_clients_own_types(served, model):
    model.says(f"<think>Hm.</think>Yes.{OSLO}{call_of('patch', input='+a')}")
    events = events_of(served.http.post(PATH, json={"input": "Oslo?", "tools": [*TOOLS, PATCH], "stream": True}))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == [*range(len(events))]

    def item(name, has_part):
        text = [f"{name}.delta", f"{name}.done"]
        return [
            "output_item.added",
            *(["content_part.added", *text, "content_part.done"] if has_part else text),
            "output_item.done",
        ]

    items = [*item("reasoning_text", True), *item("output_text", True)]
    items += [*item("function_call_arguments", False), *item("custom_tool_call_input", False)]
    names = [name.removeprefix("response.") for name, _ in groupby(event["type"] for event in events)]
    assert names == ["created", "in_progress", *items, "completed"]
    output = Response.model_validate(events[-1]["response"]).output
    texts = ["".join(event.get("delta", "") for event in events if event.get("item_id") == each.id) for each in output]
    assert texts == ["Hm.", "Yes.", '{"city": "Oslo"}', "+a"]


@pytest.mark.parametrize("way", ["items", "references", "previous_response_id"])
def test_each_way_to_go_on_gives_the_same_prompt(ask, model, way):
    first = ask(f"<think>Hm.</think>Wait.{OSLO}", tools=TOOLS, instructions="Old.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Snow"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    fields = {
        "items": {"input": [*QUESTION, *first.output, result]},
        "references": {"input": [*QUESTION, *references, result]},
        "previous_response_id": {"input": [result], "previous_response_id": first.id},
    }[way]
    assert ask("It snows.", instructions="New.", **fields).output_text == "It snows."
    reply = f"<|assistant|><think>Hm.</think>Wait.{OSLO}<|end|>"
    assert model.prompt == f"<|system|>New.<|end|><|user|>Oslo?<|end|>{reply}<|user|>tool: Snow<|end|><|assistant|>"


def test_a_response_is_kept_until_it_is_deleted_and_its_sequel_outlives_it(ask, served, model):
    responses, first = served.openai.responses, ask("One.", metadata={"a": "b"})
    assert responses.retrieve(first.id) == first
    second = ask("Two.", "And?", previous_response_id=first.id)
    responses.delete(first.id)
    unstored = ask("Three.", "So?", previous_response_id=second.id, store=False)
    assert "One.<|end|><|user|>And?<|end|><|assistant|>Two." in model.prompt
    for gone in (first, unstored):
        for use in (responses.retrieve, responses.delete, lambda id: ask("", previous_response_id=id)):
            with pytest.raises(NotFoundError, match=gone.id):
                use(gone.id)
        with pytest.raises(NotFoundError, match="is not found"):
            ask("", [{"id": gone.output[0].id}])


@pytest.mark.parametrize(("limit", "value"), [("MAX_STORED_RESPONSES", 2), ("MAX_STORED_BYTES", 25_000)])
def test_the_store_drops_what_was_used_longest_ago(served, model, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    model.says("a")

    def create():
        return served.http.post(PATH, json={"input": "a", "metadata": {"a": "a" * 10_000}}).json()["id"]

    def is_kept(response_id):
        return served.http.get(f"{PATH}/{response_id}").status_code == 200

    first, second = create(), create()
    assert is_kept(first)
    assert list(map(is_kept, [create(), first, second])) == [True, True, False]


def test_references_cannot_grow_a_body_past_its_limit(ask, monkeypatch):
    (item,) = ask("a").output
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 1000)
    with pytest.raises(BadRequestError, match="references stand for"):
        ask("", [{"id": item.id}] * 10)


def test_a_namespaces_description_cannot_be_repeated_past_a_bodys_limit(served):
    members = [{"type": "function", "name": f"f{number}", "description": "a"} for number in range(30)]
    group = {"type": "namespace", "name": "sky", "description": "a" * 100_000, "tools": members}
    error = served.http.post(PATH, json={"input": "a", "tools": [group, group]}).json()["error"]
    assert (error["param"], "larger than a body" in error["message"]) == ("tools[1]", True)


def test_a_custom_tool_takes_free_text(ask, model):
    text, grammar = '+"a"\n-b', {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"}
    response = ask(call_of("patch", input=text), tools=[PATCH | {"format": grammar}])
    assert summary(response) == [("patch", text)]
    assert "start: /.+/s" in model.prompt
    result = {"type": "custom_tool_call_output", "call_id": response.output[0].call_id, "output": "Done"}
    ask("Good.", [*QUESTION, *response.output, result], tools=[PATCH])
    assert model.prompt.endswith(f"{call_of('patch', input=text)}<|end|><|user|>tool: Done<|end|><|assistant|>")


def test_a_custom_tools_regex_is_enforced(ask):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "yes|no"}}
    response = ask(call_of("patch", input="nope"), tools=[tool], extra_body={"seed": 1}, max_output_tokens=200)
    assert summary(response)[0] == ("patch", "no")


def test_tools_in_a_namespace_come_back_in_it(ask, model):
    tools = [{"type": "namespace", "name": "mcp__sky", "description": "The sky.", "tools": TOOLS}]
    text = call_of("mcp__sky__weather", city="Oslo")
    (call,) = ask(text, tools=tools).output
    assert (call.namespace, call.name) == ("mcp__sky", "weather")
    ask("", [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}])
    assert text in model.prompt


def test_hosted_tools_are_left_out_beside_others_and_refused_alone(ask, model):
    search = {"type": "web_search"}
    assert [tool.type for tool in ask("Hi", tools=[search, TOOLS[0]]).tools] == ["function"]
    assert "web_search" not in model.prompt
    with pytest.raises(BadRequestError, match="runs no hosted tools"):
        ask("", tools=[search])
    with pytest.raises(BadRequestError, match="only a function or a custom tool"):
        ask("", tools=[search, *TOOLS], tool_choice=search)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "time"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "time"}]},
    ],
)
def test_a_forced_call(ask, choice):
    fields = {"tools": TOOLS, "tool_choice": choice, "max_output_tokens": 45, "extra_body": {"seed": 1}}
    assert ask(OSLO, **fields).output[0].name == "time"


def test_a_typed_answer(served, model):
    class Forecast(BaseModel):
        snow: bool

    model.says('{"snow": true} Or not.')
    assert served.openai.responses.parse(model="fake", input="Oslo?", text_format=Forecast).output_parsed.snow
    with served.openai.responses.stream(model="fake", input="Oslo?", text_format=Forecast) as stream:
        assert stream.get_final_response().output_parsed.snow


def test_a_reply_that_reaches_its_limit_is_incomplete(ask):
    response = ask("<think>Hm.</think>It snows.", max_output_tokens=20)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert ([item.status for item in response.output], response.output_text) == (["completed", "incomplete"], "It")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_ouput_tokens": 1}, "did you mean max_output_tokens?"),
        ({"tools": [{"type": "function", "name": "f", "paramters": {}}]}, "did you mean parameters?"),
        ({"tools": [{"type": "function"}]}, "tools[0].name: field required"),
        ({"tools": [{"name": "f"}]}, "needs a type"),
        ({"tools": [*TOOLS, {"type": "funtion", "name": "f"}]}, "tools[2] needs a type"),
        ({"background": True}, "'background' is not supported"),
        ({"conversation": "c"}, "use previous_response_id"),
        ({"n": 2}, "'n' is not supported"),
        ({"top_logprobs": 2}, "/v1/chat/completions"),
        ({"include": ["message.output_text.logprobs"]}, "/v1/chat/completions"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs both"),
        ({"input": []}, "at least one message"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]: this item of type 'web_search_call'"),
        ({"input": [{"type": "reasoning", "summary": "a"}]}, "lists of parts"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]: the model reads"),
        ({"input": QUESTION * 4097}, "4,097 messages"),
    ],
)
def test_refusals(served, fields, cause):
    response = served.http.post(PATH, json={"input": "a", "stream": True} | fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
