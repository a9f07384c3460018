import pytest
from round_trip import parsed, prompt_and_reply, turn_of
from watching import allows, watch

from tokenseam import StructuredOutputsParams, TokenseamError
from tokenseam.text.replies.pieces import CallArguments, CallStart, Content, Thought
from tokenseam.text.replies.plan import MAX_TOOLS, plan_reply

QUESTION = {"role": "user", "content": "Is it <think>"}
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


def tool(name="f", **function):
    return {"type": "function", "function": {"name": name, **function}}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(tool, names))}}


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


@pytest.mark.parametrize(("form", "tools", "choice"), [("tags", [], "auto"), ("unknown", [tool()], "none")])
def test_no_calls_are_parsed_without_tools_or_with_none(form_codec, form, tools, choice):
    assert parse(plan(form_codec(form), tools, choice), CALL) == [Content(CALL)]


def test_tools_that_cannot_work_are_refused(byte_codec, form_codec):
    with pytest.raises(TokenseamError, match="ignores tools"):
        plan(byte_codec("{% for m in messages %}{{ m.content }}{% endfor %}"), [tool()])
    with pytest.raises(TokenseamError, match=r"syntax that tokenseam does not know.*cannot parse"):
        plan(form_codec("unknown"), [tool()])
    with pytest.raises(TokenseamError, match=r"changes a call's arguments.*cannot parse"):
        plan(form_codec("escaping"), [tool()])


@pytest.mark.parametrize(
    ("tools", "tool_choice", "cause"),
    [
        (None, "required", "there are no tools"),
        ([tool()], tool("g"), "names 'g'"),
        ([tool()], allowed("auto", "g"), "names 'g'"),
        ([tool()], allowed("auto"), "tool_choice must be"),
        ([tool()], allowed("any", "f"), "tool_choice must be"),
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


def outcome(codec, reply, tool_choice="auto", shape=None, **options):
    """What is read from a turn or a text, or None if the grammar forbids it."""
    prompt = codec.encode_chat([QUESTION])
    planned = plan_reply(codec, prompt, [tool(), tool("g")], tool_choice, shape=shape)
    ids = codec.encode(reply + "<|end|>", False) if isinstance(reply, str) else prompt_and_reply(codec, reply, None)[1]
    watcher = watch(codec, prompt, planned.reply, 300, structured_outputs=planned.structured_outputs, **options)
    if all(watcher.finish_reason or (allows(watcher, token) and [watcher.push(token)]) for token in ids):
        return parsed(planned, watcher.take()[0])
    return None


def answer(content):
    return {"role": "assistant", "content": content}


EVERY_KIND = ["tags", "bare", "list", "keyed", "lines", "marked", "python", "unquoted", "channels"]


@pytest.mark.parametrize("form", EVERY_KIND)
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called(form_codec, form, mode):
    codec, choice = form_codec(form), allowed(mode, "g")
    assert outcome(codec, turn_of([("g", {})]), choice) == ("", "", [("g", {})])
    assert outcome(codec, turn_of([("f", {})]), choice) is None
    assert outcome(codec, answer("[fine]"), choice) == (("", "[fine]", []) if mode == "auto" else None)


@pytest.mark.parametrize("form", EVERY_KIND)
@pytest.mark.parametrize("shape", [{"json_object": True}, {"regex": r"\{.*"}])
def test_a_reply_is_calls_or_the_formatted_answer(form_codec, form, shape):
    codec, shape, content = form_codec(form), StructuredOutputsParams(**shape), '{"name": "Ada"}'
    assert outcome(codec, turn_of([("f", {"a": 1})]), shape=shape) == ("", "", [("f", {"a": 1})])
    assert outcome(codec, answer(content), shape=shape) == ("", content, [])
    assert outcome(codec, answer("No."), shape=shape) is None
    assert outcome(codec, answer(content), "required", shape) is None


def test_a_format_follows_the_whitespace_that_the_template_writes_after_a_block(form_codec):
    codec, shape = form_codec("tags", thinks=True), StructuredOutputsParams(choice=["yes"])
    assert outcome(codec, "<think>a</think>\n\nyes", "none", shape) == ("a", "yes", [])
    assert outcome(codec, "yes", "none", shape) == ("", "yes", [])
    for wrong in ("<think>a</think>yes", "<think>a</think>\nyes", "\n\nyes"):
        assert outcome(codec, wrong, "none", shape) is None


NEXT = "<|next|><|turn|>assistant"


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("kind", [" <|constrain|>json", "<|constrain|>json", " json", ""])
def test_a_recipient_may_follow_the_channel(form_codec, tool_choice, kind):
    text = f"<|channel|>analysis<|body|>Hm.{NEXT}<|channel|>commentary to=functions.f{kind}<|body|>{{}}"
    assert outcome(form_codec("channels"), text, tool_choice) == ("Hm.", "", [("f", {})])


def test_a_remark_before_a_call_is_content(form_codec):
    text = f"<|channel|>commentary<|body|>Wait.{NEXT}<|channel|>commentary to=functions.f<|body|>{{}}"
    assert outcome(form_codec("channels"), text) == ("", "Wait.", [("f", {})])


@pytest.mark.parametrize("thought", ["", f"<|channel|>analysis<|body|>fin{NEXT}"])
def test_stop_strings_do_not_see_the_answer_s_header(form_codec, thought):
    text = f"{thought}<|channel|>final<|body|>It is fine."
    assert outcome(form_codec("channels"), text, stop=["fin", "<"])[1] == "It is "
