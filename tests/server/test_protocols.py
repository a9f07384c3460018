"""What holds on all three protocols for chats alike."""

import json
import random
import re
import threading

import pytest
from byte_model import SIZE, write_byte_model
from fakes import random_model
from server.tool_model import CITY, OSLO, QUESTION
from serving import PATIENCE_SECONDS, Script, fake_pipeline, serve_pipeline

from tokenseam import Codec
from tokenseam.pipeline import Pipeline
from tokenseam.server import response
from tokenseam.text.watch.watcher import TextWatcher

CHAT, RESPONSES, MESSAGES = PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
every_protocol = pytest.mark.parametrize("path", PATHS)
FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": CITY}
RESULT = {"type": "tool_result", "tool_use_id": "abcdefghi", "content": "Snow"}
CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
ROUND_TRIP = {
    CHAT: {
        "tools": [{"type": "function", "function": FUNCTION}],
        "reasoning_effort": "none",
        "messages": [
            {"role": "system", "content": "Be brief."},
            *QUESTION,
            {
                "role": "assistant",
                "reasoning": "Hm.",
                "tool_calls": [{"id": "abcdefghi", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "abcdefghi", "content": "Snow"},
        ],
    },
    RESPONSES: {
        "tools": [{"parameters": CITY, "type": "function"} | FUNCTION],
        "reasoning": {"effort": "none"},
        "instructions": "Be brief.",
        "input": [
            *QUESTION,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "abcdefghi"} | CALL,
            {"type": "function_call_output", "call_id": "abcdefghi", "output": "Snow"},
        ],
    },
    MESSAGES: {
        "tools": [{"input_schema": CITY, "name": "weather", "description": "Looks it up."}],
        "thinking": {"type": "disabled"},
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            *QUESTION,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "a"}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "abcdefghi", "name": "weather", "input": {"city": "Oslo"}}],
            },
            {"role": "user", "content": [RESULT]},
        ],
    },
}


def body(path, messages=QUESTION, max_tokens=2, **fields):
    names = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    return dict(zip(names, (messages, max_tokens), strict=True)) | fields


def round_trip(path):
    return body(path, max_tokens=1) | ROUND_TRIP[path]


def ending(path, reply):
    """Whether the reply reached a limit, and its counts of output tokens and of cached ones."""
    usage = reply.raise_for_status().json()["usage"]
    if path == CHAT:
        is_cut = reply.json()["choices"][0]["finish_reason"] == "length"
        return is_cut, usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    if path == RESPONSES:
        is_cut = reply.json()["status"] == "incomplete"
        return is_cut, usage["output_tokens"], usage["input_tokens_details"]["cached_tokens"]
    return reply.json()["stop_reason"] == "max_tokens", usage["output_tokens"], usage["cache_read_input_tokens"]


@pytest.fixture
def prompts(monkeypatch):
    """The ids of each prompt that is prepared for the engine."""
    seen, prepare = [], Pipeline.prepare

    def recording(self, ids, *arguments, **keywords):
        seen.append(ids)
        return prepare(self, ids, *arguments, **keywords)

    monkeypatch.setattr(Pipeline, "prepare", recording)
    return seen


def test_the_same_chat_gets_the_same_ids(served, model, prompts):
    model.says("a")
    for path in PATHS:
        served.http.post(path, json=round_trip(path)).raise_for_status()
    assert prompts == [served.http.post("/tokenize", json=ROUND_TRIP[CHAT]).json()["tokens"]] * 3
    assert f"<think>Hm.</think>{OSLO}" in model.prompt


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "openai-gpt-oss-120b", "Mistral-Small-3.2-24B-Instruct-2506"])
def test_the_same_ids_under_real_templates(shared, byte_folder, prompts, name):
    template = shared / "templates" / f"{name}.jinja"
    with serve_pipeline(fake_pipeline(Codec.load(byte_folder, template), random_model(SIZE), 8192)) as served:
        for path in PATHS:
            served.http.post(path, json=round_trip(path)).raise_for_status()
    assert prompts == [prompts[0]] * 3


@every_protocol
def test_max_tokens_beyond_the_window_is_an_upper_bound(random_server, path):
    request = body(path, [{"role": "user", "content": "a" * 2039}], 32_000, ignore_eos=True)
    assert ending(path, random_server.http.post(path, json=request))[:2] == (True, 5)


@every_protocol
@pytest.mark.parametrize("length", [3000, 500_001])
def test_an_overlong_prompt_is_told_as_agents_expect(random_server, path, length):
    reply = random_server.http.post(path, json=body(path, [{"role": "user", "content": "a" * length}], stream=True))
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (400, "context_length_exceeded")
    for phrase in ("prompt is too long", "exceeds the context window", r"maximum context length is \d+ tokens"):
        assert re.search(phrase, error["message"])


@every_protocol
def test_a_salt_keeps_prefixes_apart(random_server, path):
    def cached(salt):
        return ending(path, random_server.http.post(path, json=body(path, cache_salt=path + salt)))[2]

    assert [bool(cached(salt)) for salt in "aab"] == [False, True, False]


@every_protocol
def test_a_prompt_is_cut_only_as_asked(random_server, prompts, path):
    long = [{"role": "user", "content": "a" * 3000}]
    for request in (
        body(path),
        body(path, truncate_prompt_tokens=3),
        body(path, truncate_prompt_tokens=3, truncation_side="right"),
        body(path, long, truncate_prompt_tokens=-1),
    ):
        random_server.http.post(path, json=request).raise_for_status()
    whole, left, right, fitted = prompts
    assert (left, right, len(fitted), fitted[-2:]) == (whole[-3:], whole[:3], 2046, whole[-2:])


@every_protocol
def test_the_operators_cap_and_variables(tmp_path, prompts, path):
    codec = Codec.load(write_byte_model(tmp_path, "{{ mood }} {{ enable_thinking }} {{ messages[0].content }}"))
    settings = {"max_output_tokens": 3, "template_kwargs": {"mood": "calm", "enable_thinking": True}}
    off = {name: value for name, value in ROUND_TRIP[path].items() if name.startswith(("reasoning", "thinking"))}
    with serve_pipeline(fake_pipeline(codec, random_model(SIZE)), **settings) as served:
        for limit, fields in ((2, {}), (9, off), (-1, off | {"chat_template_kwargs": {"enable_thinking": 7}})):
            reply = served.http.post(path, json=body(path, QUESTION, limit, ignore_eos=True, **fields))
            assert ending(path, reply)[:2] == (True, 2 if limit == 2 else 3)
    assert list(map(codec.decode, prompts)) == ["calm True Oslo?", "calm False Oslo?", "calm 7 Oslo?"]


@every_protocol
def test_what_a_strict_template_refuses_is_joined(tmp_path, prompts, caplog, path):
    template = (
        "{% for m in messages %}{% if m.role != (['user', 'assistant'][loop.index % 2] if loop.index0 else 'system') %}"
        "{{ raise_exception('Roles must alternate.') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    codec = Codec.load(write_byte_model(tmp_path, template))
    messages = [
        {"role": role, "content": role[0] + str(at)} for at, role in enumerate(["system", "user", "user", "system"])
    ]
    with serve_pipeline(fake_pipeline(codec, random_model(SIZE))) as served:
        served.http.post(path, json=body(path, messages)).raise_for_status()
        assert "Roles must alternate" in served.http.post(path, json=body(path, messages[1:3])).text
    assert codec.decode(prompts[0]) == "[s0\ns3][u1\nu2]"
    assert "joined to the first" in caplog.text


@every_protocol
def test_what_a_template_takes_is_not_joined(random_server, byte_codec, prompts, path):
    messages = [{"role": role, "content": role} for role in ("system", "user", "user", "system")]
    random_server.http.post(path, json=body(path, messages)).raise_for_status()
    assert prompts == [byte_codec.encode_chat(messages)]


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"context_management": [{"type": "compaction"}]}, "context_management"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "f", "format": {"type": "grammar"}}]}, "the Lark grammar"),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
    ],
)
def test_the_log_names_what_is_not_applied(served, model, monkeypatch, path, fields, name):
    said = []
    monkeypatch.setattr(Pipeline, "warn_once", lambda self, message: said.append(message))
    model.says("a")
    for request in (body(path), body(path, **fields)):
        served.http.post(path, json=request).raise_for_status()
    assert [each.startswith(f"a request sets {name}") for each in said] == [True]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"reasoning": {"enabled": True, "max_tokens": 3}}),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 3}}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 3}}),
    ],
)
def test_a_budget_ends_the_reasoning(served, model, path, fields):
    model.says("<think>Hm, and so on.</think>")
    reply = served.http.post(path, json=body(path, max_tokens=50, **fields)).raise_for_status().json()
    assert (reply["choices"][0]["message"]["reasoning"] if path == CHAT else reply["content"][0]["thinking"]) == "Hm,"


@every_protocol
def test_routes_work_without_v1(random_server, path):
    assert ending(path, random_server.http.post(path.removeprefix("/v1"), json=body(path, ignore_eos=True)))[1] == 2


@pytest.mark.parametrize(
    ("path", "sign"), [(CHAT, ": keep-alive"), (RESPONSES, "event: response.in_progress"), (MESSAGES, "event: ping")]
)
def test_a_stream_is_kept_alive_while_the_prompt_runs(byte_codec, monkeypatch, path, sign):
    monkeypatch.setattr(response, "KEEP_ALIVE_SECONDS", 0.01)
    released, script = threading.Event(), Script(byte_codec, "Hi")
    with (
        serve_pipeline(
            fake_pipeline(byte_codec, lambda ids: released.wait(PATIENCE_SECONDS) and script(ids))
        ) as served,
        served.http.stream("POST", path, json=body(path, stream=True)) as reply,
    ):
        lines = []
        for line in reply.iter_lines():
            lines.append(line)
            if lines.count(sign) == 3:
                released.set()
    assert lines.count(sign) >= 3
    assert '"i"' in "".join(lines)


def test_clients_raise_on_a_stream_that_fails(served, model, monkeypatch):
    import anthropic
    import openai

    model.says("a")
    monkeypatch.setattr(TextWatcher, "push", lambda self, token: 1 / 0)
    with pytest.raises(openai.APIError, match="the server failed"):
        list(served.openai.responses.create(model="fake", input="a", stream=True))
    with pytest.raises(anthropic.APIError, match="api_error"):
        list(served.anthropic.messages.create(model="fake", **body(MESSAGES), stream=True))


@every_protocol
def test_a_wrong_value_anywhere_is_no_failure_of_the_server(served, model, path):
    def places(value):
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        return [place for key in keys for place in [(value, key), *places(value[key])]]

    model.says("a")
    rng, request = random.Random(0), json.loads(json.dumps(round_trip(path)))
    for parent, key in places(request):
        sound = parent[key]
        for parent[key] in rng.sample([None, 1, "", "x", [], [1], {}, {"type": []}, [{}], True], 2):
            assert served.http.post(path, json=request).status_code in (200, 400, 404), request
        parent[key] = sound
