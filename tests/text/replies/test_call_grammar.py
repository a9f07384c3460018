"""Forced calls, from the plan through the engine to the parser."""

import json

import jsonschema
import numpy as np
import pytest
from fakes import fake_llm, run
from vocabularies import MISTRAL_DATA, cached_codec
from watching import allows, feed, watch

from tokenseam import SamplingParams, TokenseamError
from tokenseam.text.replies.pieces import CallArguments, CallStart, Thought, joined
from tokenseam.text.replies.plan import plan_reply

SCHEMAS = {
    "get": {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 7}},
        "required": ["city", "days"],
        "additionalProperties": False,
        "$defs": {"city": {"enum": ["Oslo", "東京", 'a"}</tool_call>']}},
    },
    "get_time": None,
}
QUESTION = {"role": "user", "content": "Weather?"}
NAMED = {"type": "function", "function": {"name": "get"}}
SMALL = [(form, markers) for form in ("tags", "bare", "list", "markers") for markers in ({}, {"markers": ()})]
FOLDERS = ["qwen2.5-7b-instruct", "llama-3.2-3b-instruct"]
TEMPLATES = ["Qwen-Qwen3-0.6B.jinja", "Mistral-Small-3.2-24B-Instruct-2506.jinja"]
MISTRAL = [
    "tekken_240718.json",
    *(f"mistral_instruct_tokenizer_{name}" for name in ("240216.model.v2", "240323.model.v3", "241114.model.v7")),
]


@pytest.fixture(scope="module", params=FOLDERS + TEMPLATES + MISTRAL)
def real_codec(request, byte_codec):
    if request.param in MISTRAL:
        return cached_codec(MISTRAL_DATA / request.param)
    shared = request.getfixturevalue("shared")
    if request.param in FOLDERS:
        return cached_codec(shared / "tokenizers" / request.param)
    return byte_codec((shared / "templates" / request.param).read_text().replace("<|im_end|>", "<|end|>"))


def tools_of(schemas, **options):
    return [
        {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema or {}} | options}
        for name, schema in schemas.items()
    ]


def planned(codec, tool_choice, parallel=True, schemas=SCHEMAS, **options):
    prompt = codec.encode_chat([QUESTION], tools_of(schemas))
    return prompt, plan_reply(codec, prompt, tools_of(schemas, **options), tool_choice, parallel)


def calls_in(plan, text):
    parser = plan.parser()
    pieces = [piece for piece in joined(parser.feed(text) + parser.finish()) if not isinstance(piece, Thought)]
    assert [type(piece) for piece in pieces] == [CallStart, CallArguments] * max(1, len(pieces) // 2), text
    return [(start.name, json.loads(rest.text)) for start, rest in zip(pieces[::2], pieces[1::2], strict=True)]


def sampled_calls(codec, tool_choice, parallel=True):
    """The calls of each output of a model that picks any token, but soon ends its reasoning."""
    prompt, plan = planned(codec, tool_choice, parallel)
    logits = np.zeros(len(codec.table.token_bytes), np.float32)
    if plan.reply.reasoning:
        logits[codec.encode("</think>", False)] = 4
    params = SamplingParams(n=16, seed=1, max_tokens=1400, structured_outputs=plan.structured_outputs)
    pipeline = fake_llm(codec, lambda ids: logits)._pipeline
    job = pipeline.prepare(prompt, params, reply=plan.reply)
    run(pipeline.engine, job.request)
    watchers = [completion.watcher for completion in job.request.completions]
    assert {watcher.finish_reason for watcher in watchers} == {"stop"}
    outputs = [calls_in(plan, watcher.take()[0]) for watcher in watchers]
    for name, arguments in (call for calls in outputs for call in calls):
        jsonschema.validate(arguments, SCHEMAS[name] or {"const": {}})
    return [[name for name, _ in calls] for calls in outputs]


@pytest.mark.parametrize(("form", "markers"), SMALL)
def test_a_random_model_makes_valid_calls(form_codec, form, markers):
    codec = form_codec(form, **markers)
    required = sampled_calls(codec, "required")
    assert {name for names in required for name in names} == set(SCHEMAS)
    assert (max(map(len, required)) > 1) == (form != "bare")
    assert {len(names) for names in sampled_calls(codec, "required", parallel=False)} == {1}
    assert sampled_calls(codec, NAMED) == [["get"]] * 16


@pytest.mark.parametrize("start", ["''", "'<think>\\n'"])
def test_a_forced_call_may_follow_reasoning(form_codec, start):
    assert sampled_calls(form_codec("tags", thinks=True, start=start), NAMED) == [["get"]] * 16


@pytest.mark.parametrize("tool_choice", ["required", "auto"])
def test_the_very_ids_that_a_template_writes_pass_the_grammar_and_parse(real_codec, tool_choice):
    codec = real_codec
    prompt, plan = planned(codec, tool_choice, strict=True)
    calls = [("get", {"city": "東京", "days": 3}), ("get_time", {})][: 2 if plan.calls.parallel else 1]
    tool_calls = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    turn = {"role": "assistant", "content": "", "tool_calls": tool_calls}
    ids = codec.encode_chat([QUESTION, turn], tools_of(SCHEMAS), add_generation_prompt=False)
    assert ids[: len(prompt)] == prompt
    watcher = watch(codec, prompt, plan.reply, 400, structured_outputs=plan.structured_outputs)
    answers = [*codec.stop_token_ids, *codec.encode_literal("Hello")]
    assert {allows(watcher, token) for token in answers} == {tool_choice == "auto"}
    feed(watcher, ids[len(prompt) :])
    assert watcher.finish_reason == "stop"
    assert calls_in(plan, watcher.take()[0]) == calls


@pytest.mark.parametrize(("form", "markers"), SMALL)
def test_a_strict_tool_leaves_text_free_and_holds_a_call_to_its_schema(form_codec, form, markers):
    codec = form_codec(form, **markers)
    prompt, plan = planned(codec, "auto", strict=True)

    def passes(text):
        watcher = watch(codec, prompt, plan.reply, 200, structured_outputs=plan.structured_outputs)
        return all(allows(watcher, token) and [watcher.push(token)] for token in codec.encode(text, False))

    call = {"id": "abcdefgh1", "function": {"name": "get", "arguments": {"city": "Oslo", "days": 3}}}
    turn = {"role": "assistant", "content": "" if form == "bare" else "One <moment>.", "tool_calls": [call]}
    text = codec.decode(codec.encode_chat([QUESTION, turn], tools_of(SCHEMAS), False)[len(prompt) :])
    assert passes(text)
    assert passes('{"answer": [TOOL] <tool> é}\n<|end|>')
    assert not passes(text.replace('"days": 3', '"days": 9'))
    assert not passes(text.replace("get", "put"))
    assert not passes(text.replace("tool_call", "tool_ call").replace("L_C", "L_ C").replace('"name"', ' "name"'))


def test_a_marker_is_forced_as_its_id_not_its_spelling(form_codec):
    codec = form_codec("tags")
    prompt, plan = planned(codec, "required")
    mask = watch(codec, prompt, plan.reply, structured_outputs=plan.structured_outputs).mask()
    assert np.flatnonzero(mask).tolist() == codec.encode("<tool_call>", False)


@pytest.mark.parametrize("lenient", [{}, {"x-guidance": {"lenient": True}}])
def test_a_schema_that_cannot_be_enforced_is_refused_under_strict(form_codec, lenient):
    codec = form_codec("tags")
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}, **lenient}
    with pytest.raises(TokenseamError, match="uniqueItems in 'a'"):
        planned(codec, "required", schemas={"f": schema}, strict=True)
