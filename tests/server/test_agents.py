"""Agent libraries with their default settings, and requests in the shapes that coding agents send."""

import asyncio
import json
import os

import pytest
from pydantic import BaseModel
from server.tool_model import CITY, OSLO, call_of, events_of

THOUGHT = "<think>Hm.</think>"


class Forecast(BaseModel):
    snow: bool


@pytest.fixture(autouse=True)
def _only_this_server(served, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for vendor, url in {"OPENAI": f"{served.url}/v1", "ANTHROPIC": served.url}.items():
        monkeypatch.setenv(f"{vendor}_BASE_URL", url)
        monkeypatch.setenv(f"{vendor}_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


@pytest.fixture
def weather():
    def weather(city: str) -> str:
        """Looks up the weather."""
        weather.cities.append(city)
        return "Snow"

    weather.cities = []
    return weather


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(model, weather, provider, streams):
    from pydantic_ai import Agent

    model.says(THOUGHT + OSLO, THOUGHT + call_of("final_result", snow=True))

    async def run():
        async with Agent(f"{provider}:fake", tools=[weather], output_type=Forecast) as agent:
            if not streams:
                return (await agent.run("Oslo?")).output
            async with agent.run_stream("Oslo?") as result:
                return await result.get_output()

    assert (asyncio.run(run()), weather.cities) == (Forecast(snow=True), ["Oslo"])
    assert f"{THOUGHT}{OSLO}<|end|><|user|>tool: Snow" in model.prompt


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai_knows_an_overlong_prompt(provider):
    from pydantic_ai import Agent, ModelContextWindowExceededError

    async def run():
        async with Agent(f"{provider}:fake") as agent:
            await agent.run("a" * 5000)

    with pytest.raises(ModelContextWindowExceededError):
        asyncio.run(run())


def test_openai_agents(model, weather):
    from agents import Agent, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    model.says(THOUGHT + OSLO, THOUGHT + '{"snow": true}')
    agent = Agent("forecaster", model="fake", tools=[function_tool(weather)], output_type=Forecast)

    async def run():
        whole, streamed = await Runner.run(agent, "Oslo?"), Runner.run_streamed(agent, "Oslo?")
        assert [event async for event in streamed.stream_events()]
        return [whole.final_output, streamed.final_output]

    assert (asyncio.run(run()), weather.cities) == ([Forecast(snow=True)] * 2, ["Oslo"] * 2)
    assert f"{THOUGHT}{OSLO}<|end|><|user|>tool: Snow" in model.prompt


def test_a_request_of_codex_cli(served, model):
    def message(role, text):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}

    function = {"type": "function", "name": "weather", "description": "Looks.", "strict": False, "parameters": CITY}
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)*/'}
    body = {
        "model": "fake",
        "instructions": "You are a coding agent.",
        "input": [
            message("developer", "The sandbox is read-only."),
            message("user", "<environment_context/>"),
            message("user", "Oslo?"),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
            message("assistant", "Wait.") | {"phase": "commentary"},
            {"type": "function_call", "name": "weather", "arguments": '{"city":"Oslo"}', "call_id": "call_1"},
            {"type": "function_call_output", "call_id": "call_1", "output": "Snow"},
        ],
        "tools": [
            function,
            {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": grammar},
            {"type": "namespace", "name": "mcp__sky__", "description": "The sky.", "tools": [function]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "stream": True,
        "stream_options": {"reasoning_summary_delivery": "sequential_cutoff"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "1"},
    }
    model.says(THOUGHT + call_of("apply_patch", input="*** Begin Patch"))
    last = events_of(served.http.post("/v1/responses", json=body))[-1]
    assert (last["type"], last["response"]["output"][-1]["input"]) == ("response.completed", "*** Begin Patch")


def test_a_request_of_claude_code(served, model):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    schema = CITY | {"additionalProperties": False, "$schema": "https://json-schema.org/draft/2020-12/schema"}
    prompt = {
        "model": "fake",
        "system": [text("x-anthropic-billing-header: cc_version=2.1; cch=fa690;"), text("You are a coding agent.")],
        "messages": [
            {"role": "user", "content": [text("<system-reminder/>"), text("Oslo?")]},
            {"role": "system", "content": "The date has changed."},
        ],
        "tools": [{"name": "weather", "description": "Looks.", "input_schema": schema, "eager_input_streaming": True}],
        "thinking": {"type": "adaptive", "display": "omitted"},
    }
    body = prompt | {
        "max_tokens": 32_000,
        "metadata": {"user_id": "someone"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "stream": True,
    }
    model.says(THOUGHT + OSLO)
    events = events_of(served.http.post("/v1/messages?beta=true", json=body))
    assert events[-2]["delta"]["stop_reason"] == "tool_use"
    assert "billing" not in model.prompt
    count = served.http.post("/v1/messages/count_tokens?beta=true", json=prompt).json()
    assert count == {"input_tokens": events[0]["message"]["usage"]["input_tokens"]}


def test_a_request_of_opencode(served, model):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    body = {
        "model": "fake",
        "max_tokens": 32_000,
        "temperature": 0.55,
        "top_p": 1,
        "reasoning_effort": "high",
        "messages": [
            {"role": "system", "content": "You are a coding agent."},
            {"role": "user", "content": [{"type": "text", "text": "Oslo?"}, {"type": "text", "text": "Be brief."}]},
            {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_1", "content": "Snow"},
        ],
        "tools": [{"type": "function", "function": {"name": "weather", "description": "Looks.", "parameters": CITY}}],
        "tool_choice": "auto",
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    model.says(THOUGHT + "It snows.")
    lines = served.http.post("/v1/chat/completions", json=body).raise_for_status().text.split("\n\n")
    choices = [choice for line in lines[:-2] for choice in json.loads(line.removeprefix("data: "))["choices"]]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == "It snows."
