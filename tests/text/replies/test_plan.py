import pytest

from tokenseam import TokenseamError
from tokenseam.text.replies.pieces import CallArguments, CallStart, Content, Thought
from tokenseam.text.replies.plan import MAX_TOOLS, plan_reply

QUESTION = {"role": "user", "content": "Is it <think>"}
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


def tool(name="f", **function):
    return {"type": "function", "function": {"name": name, **function}}


def plan(codec, tools=None, tool_choice=None, prefill=None, **switches):
    continues = prefill is not None
    messages = [QUESTION, {"role": "assistant", "content": prefill}] if continues else [QUESTION]
    ids = codec.encode_chat(messages, None, not continues, continue_final_message=continues, template_kwargs=switches)
    return plan_reply(codec, ids, tools, tool_choice, True, continues)


def parse(planned, text):
    parser = planned.parser()
    return parser.feed(text) + parser.finish()


@pytest.mark.parametrize("tool_choice", [None, "auto"])
def test_auto_parses_calls_and_shows_their_markers(form_codec, tool_choice):
    codec = form_codec("tags")
    planned = plan(codec, [tool()], tool_choice)
    assert parse(planned, CALL) == [CallStart(0, "f", None), CallArguments(0, "{}")]
    assert planned.reply.shown_ids == set(codec.encode("<tool_call></tool_call>", False))
    assert planned.structured_outputs is None


@pytest.mark.parametrize(("form", "tools", "choice"), [("tags", [], "auto"), ("python", [tool()], "none")])
def test_no_calls_are_parsed_without_tools_or_with_none(form_codec, form, tools, choice):
    assert parse(plan(form_codec(form), tools, choice), CALL) == [Content(CALL)]


def test_tools_that_cannot_work_are_refused(byte_codec, form_codec):
    with pytest.raises(TokenseamError, match="ignores tools"):
        plan(byte_codec("{% for m in messages %}{{ m.content }}{% endfor %}"), [tool()])
    with pytest.raises(TokenseamError, match="cannot parse"):
        plan(form_codec("python"), [tool()])


@pytest.mark.parametrize(
    ("tools", "tool_choice", "cause"),
    [
        (None, "required", "there are no tools"),
        ([tool()], tool("g"), "names 'g'"),
        ([tool()], "any", "tool_choice must be"),
        ([tool()], {"type": "function"}, "tool_choice must be"),
        ([tool(), tool()], None, r"tools\[1\] has the name of an earlier"),
        ([tool('a"b')], None, "may hold only"),
        ([tool(3)], None, r"tools\[0\] must be"),
        ([tool() | {"type": "custom"}], None, r"tools\[0\] must be"),
        ([tool(parameters={"type": "string"})], None, "must be a JSON Schema"),
        ([tool(parameters=[])], None, "must be a JSON Schema"),
        ([tool()] * (MAX_TOOLS + 1), None, "the limit is"),
    ],
)
def test_a_wrong_request_names_its_cause(form_codec, tools, tool_choice, cause):
    with pytest.raises(TokenseamError, match=cause):
        plan(form_codec("tags"), tools, tool_choice)


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({}, "<think>a</think>b", [Thought("a"), Content("b")]),
        ({}, "a</think>b", [Content("a</think>b")]),
        ({"opening": "<think>\n"}, "a</think>b", [Thought("a"), Content("b")]),
        ({"opening": "<think>\n\n</think>\n\n"}, "<think>a", [Content("<think>a")]),
        ({"prefill": ""}, "<think>a</think>b", [Thought("a"), Content("b")]),
        ({"prefill": "<think>So"}, " a</think>b", [Thought(" a"), Content("b")]),
        ({"prefill": "<think>So</think>It"}, " is", [Content(" is")]),
        ({"prefill": "The tag <think>"}, " opens", [Content(" opens")]),
    ],
)
def test_the_prompt_decides_where_reasoning_stands(form_codec, options, text, expected):
    planned = plan(form_codec("tags", thinks=True, start="opening | default('')"), **options)
    assert parse(planned, text) == expected
    assert planned.reply.fresh == ("prefill" not in options)
