"""Each syntax of arguments, on what models write and templates do not."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from round_trip import QUESTION, parsed, prompt_and_reply, tools_of, turn_of, written_text
from watching import allows, watch

from tokenseam import TokenseamError
from tokenseam.text.replies.pieces import CallArguments, joined
from tokenseam.text.replies.plan import plan_reply
from tokenseam.text.replies.reader import StreamReader

KINDS = {"s": "string", "n": "integer", "o": ["string", "null"], "l": "array"}
LOOSE = {"f": {"properties": {key: {"type": kind} for key, kind in KINDS.items()}}}
NOT_JSON = ["lines", "typed", "elements", "cdata", "marked", "python", "unquoted", "dict"]
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
STRICT = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": r"^[A-Z]{2}\d$"},
        "day": {"type": "string", "format": "date"},
        "note": {"type": "string", "minLength": 1, "maxLength": 3},
        "size": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 7}, {"enum": ["2 m", None]}]},
        "list": {"type": "array", "items": {"enum": ["a'", True, [1]]}, "minItems": 1, "maxItems": 2},
        "node": {"$ref": "#/$defs/node"},
    },
    "required": ["code", "size"],
    "additionalProperties": False,
    "$defs": {"node": NODE | {"additionalProperties": False}},
}


def planned(codec, schemas=LOOSE, tool_choice="auto"):
    return plan_reply(codec, codec.encode_chat([QUESTION]), tools_of(schemas), tool_choice)


def lines(**values):
    return (
        "<tool_call>f\n" + "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items()) + "</tool_call>"
    )


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        ("lines", lines(s=2, n=2, o=None, l="['a', True]"), {"s": "2", "n": 2, "o": None, "l": ["a", True]}),
        ("lines", lines(n="many", o=2, x=2, y='"a"'), {"n": "many", "o": "2", "x": 2, "y": '"a"'}),
        ("lines", lines(s="\n  a\n</parameter>\nb </tool_call>\n"), {"s": "\n  a\n</parameter>\nb </tool_call>\n"}),
        ("lines", "<tool_call>f<parameter=s>a</parameter><parameter=n> 1</parameter></tool_call>", {"s": "a", "n": 1}),
        ("typed", '<tool_call>f\n<p key="x" raw="True">2</p></tool_call>', {"x": "2"}),
        ("marked", '<tool_call>call:f{s: 2, l: [{a b:<|"|>,<|"|>}]}</tool_call>', {"s": "2", "l": [{"a b": ","}]}),
        ("python", r"""[TOOL_CALLS][f(s='\x41\'\d', l=["\ud83d\ude00", None,])]""", {"s": "A'\\d", "l": ["😀", None]}),
        ("python", "[TOOL_CALLS][f(n=1 + 1, s=b)]", {"n": "1 + 1", "s": "b"}),
        ("unquoted", '[f(s="a, n=1", n=2)]', {"s": "a, n=1", "n": 2}),
        ("unquoted", '[f(s="a, b=c) and g(x)] d, n=2)]', {"s": '"a, b=c) and g(x)] d', "n": 2}),
        ("dict", '<tool_call>f {"s": "a", "o": null}</tool_call>', {"s": "a", "o": None}),
    ],
)
def test_the_schema_decides_a_type_and_strings_stay_whole(form_codec, form, text, expected):
    plan = planned(form_codec(form))
    assert parsed(plan, text) == parsed(plan, *text) == ("", "", [("f", expected)])


@pytest.mark.parametrize("text", ["[1, 2]", "[g(a=1)]", "[f] is a list", "See [f()]"])
def test_a_list_that_calls_no_tool_is_content(form_codec, text):
    assert parsed(planned(form_codec("unquoted")), *text) == ("", text, [])


@pytest.mark.parametrize("form", NOT_JSON)
def test_a_cut_call_has_a_beginning_of_its_arguments_and_can_be_sent_back(form_codec, form):
    codec, arguments = form_codec(form), {"l": [1, "b"], "n": 12, "s": "é z"}
    text = codec.decode(prompt_and_reply(codec, turn_of([("f", arguments)]), None)[1][:-1])
    plan, seen = planned(codec), set()
    for length in range(len(text) + 1):
        parser = plan.parser()
        pieces = joined(parser.feed(text[:length]) + parser.finish(is_cut=True))
        seen.add("".join(piece.text for piece in pieces if isinstance(piece, CallArguments)))
    assert {each for each in seen if not json.dumps(arguments, ensure_ascii=False).startswith(each)} == set()
    assert len(seen) > 5
    for each in seen:
        assert codec.encode_chat([QUESTION, turn_of([("f", each)]), {"role": "tool", "content": "Cut."}])


@pytest.mark.parametrize("form", ["lines", "marked", "python"])
def test_a_string_streams(form_codec, form):
    codec = form_codec(form)
    text = codec.decode(prompt_and_reply(codec, turn_of([("f", {"s": "abcd"})]), None)[1])
    assert planned(codec).parser().feed(text.partition("cd")[0])[-1] == CallArguments(0, '{"s": "ab')


@pytest.mark.parametrize("form", NOT_JSON)
def test_any_split_of_a_damaged_call_gives_the_same_pieces(form_codec, form):
    codec, rng = form_codec(form), random.Random(2)
    turn = turn_of([("f", {"l": [1, "b"], "n": 12, "s": "a z"}), ("f", {})])
    plan, whole = planned(codec), codec.decode(prompt_and_reply(codec, turn, None)[1][:-1])
    for _ in range(60):
        first, second, third = (rng.randrange(len(whole)) for _ in range(3))
        text, outcomes = whole[:first] + whole[second:third] + whole[first + rng.randrange(3) :], []
        for chunks in ([text], text):
            parser = plan.parser()
            outcomes.append(joined([piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish()))
        assert outcomes[0] == outcomes[1], text


@pytest.mark.parametrize(
    ("form", "start", "unit"),
    [
        ("lines", "<tool_call>f<parameter=s>", "</parameter> <parameter"),
        ("marked", "<tool_call>call:f{", 's:[<|"|>a,'),
        ("unquoted", "[f(", "s=[[[\"', "),
        ("python", "[TOOL_CALLS][f(l=", "["),
    ],
)
def test_work_grows_with_the_length_alone(form_codec, monkeypatch, form, start, unit):
    plan, peek, work = planned(form_codec(form)), StreamReader.peek, []
    monkeypatch.setattr(StreamReader, "peek", lambda reader: work.append(1) or peek(reader))
    parser, text = plan.parser(), start + unit * (4000 // len(unit))
    assert parser.feed(text) + parser.finish()
    assert len(work) < 60 * len(text)


@pytest.mark.parametrize("form", NOT_JSON)
def test_any_ids_that_the_grammar_allows_make_valid_calls(form_codec, form):
    codec, rng, keys = form_codec(form), random.Random(1), set()
    plan = planned(codec, {"f": STRICT}, {"type": "function", "function": {"name": "f"}})
    for _ in range(12):
        watcher = watch(codec, [], plan.reply, 2000, structured_outputs=plan.structured_outputs)
        while not watcher.finish_reason:
            watcher.push(int(rng.choice(np.flatnonzero(watcher.mask()))))
        text = watcher.take()[0]
        _, content, [(_, arguments)] = parsed(plan, text)
        assert (content, watcher.finish_reason) == ("", "stop"), text
        jsonschema.validate(arguments, STRICT)
        keys |= arguments.keys()
    assert keys == STRICT["properties"].keys()


@pytest.mark.parametrize("form", NOT_JSON)
def test_a_required_argument_cannot_be_left_out(form_codec, form):
    codec = form_codec(form)
    plan = planned(codec, {"f": LOOSE["f"] | {"required": ["n"]}}, "required")
    for arguments in ({"o": "a", "n": 1}, {"n": 1, "o": "a"}, {"o": "a"}, {"o": "a", "n": "b"}, {}):
        watcher = watch(codec, [], plan.reply, structured_outputs=plan.structured_outputs, max_tokens=200)
        ids = prompt_and_reply(codec, turn_of([("f", arguments)]), None)[1]
        assert all(allows(watcher, token) and [watcher.push(token)] for token in ids) == (arguments.get("n") == 1)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"allOf": [{"minimum": 1}, {"maximum": 2}]}, "allOf"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"$ref": "#/properties/a"}, r"\$ref"),
        ({"type": "text"}, "unknown type"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_under_strict_and_else_named(form_codec, schema, cause, caplog):
    codec, schemas = form_codec("lines"), {"f": {"properties": {"a": schema}}}
    assert parsed(planned(codec, schemas), lines(a="b")) == ("", "", [("f", {"a": "b"})])
    with pytest.raises(TokenseamError, match=cause):
        plan_reply(codec, [], tools_of(schemas, strict=True), "required")
    assert not caplog.text
    plan = planned(codec, schemas, "required")
    assert re.search(f"the tool 'f' has .*{cause}", caplog.text)
    assert watch(codec, [], plan.reply, structured_outputs=plan.structured_outputs).mask().any()


@pytest.mark.parametrize("value", ["a", 2])
@pytest.mark.parametrize("key", ["s", "think", "tool_call", "|end|"])
def test_a_key_that_is_written_as_a_tag_stays_text(form_codec, key, value):
    codec = form_codec("elements", thinks=True)
    plan = planned(codec, {"f": {"properties": {key: {"type": ["string", "integer"]}}}}, "required")
    reply = prompt_and_reply(codec, turn_of([("f", {key: value})]), None)[1]
    assert reply[1:-2] == codec.encode_literal(f"f\n<{key}>{value}</{key}>\n")
    assert parsed(plan, written_text(codec, [], plan, reply)) == ("", "", [("f", {key: value})])


@pytest.mark.parametrize("tool_choice", ["required", "auto"])
@pytest.mark.parametrize("form", ["tags", "markers", "lines"])
def test_only_json_may_spell_a_listed_value_with_escapes(form_codec, form, tool_choice):
    codec, tools = form_codec(form), tools_of({"f": {"properties": {"s": {"enum": ["Zug", "Zürich"]}}}}, strict=True)
    plan = plan_reply(codec, [], tools, tool_choice)
    text = codec.decode(prompt_and_reply(codec, turn_of([("f", {"s": "X"})]), None)[1])
    watcher = watch(codec, [], plan.reply, 200, structured_outputs=plan.structured_outputs)
    ids = codec.encode(text.replace("X", r"Z\u00fcrich"), False)
    assert all(allows(watcher, token) and [watcher.push(token)] for token in ids) == (form != "lines")


@pytest.mark.parametrize("spell", [json.dumps, ascii])
@pytest.mark.parametrize("form", ["python", "dict"])
def test_a_listed_value_in_pythons_notation_may_be_written_in_ascii(form_codec, form, spell):
    codec, tools = form_codec(form), tools_of({"f": {"properties": {"s": {"enum": ["Zug", "Zürich 🦜"]}}}})
    plan = plan_reply(codec, [], tools, "required")
    text = codec.decode(prompt_and_reply(codec, turn_of([("f", {"s": "X"})]), None)[1])
    watcher = watch(codec, [], plan.reply, 200, structured_outputs=plan.structured_outputs)
    ids = codec.encode(re.sub("[\"']X[\"']", lambda _: spell("Zürich 🦜"), text), False)
    assert all(allows(watcher, token) and [watcher.push(token)] for token in ids)
    assert parsed(plan, watcher.take()[0]) == ("", "", [("f", {"s": "Zürich 🦜"})])


@pytest.mark.parametrize("form", ["tags", "indented"])
def test_a_forced_call_may_use_every_escape_of_json(form_codec, form):
    codec = form_codec(form)
    plan = planned(codec, tool_choice="required")
    text = codec.decode(prompt_and_reply(codec, turn_of([("f", {"s": "X"})]), None)[1])
    watcher = watch(codec, [], plan.reply, 200, structured_outputs=plan.structured_outputs)
    for token in codec.encode(text.replace("X", r"caf\u00e9\/\ud83d\ude00"), False):
        assert allows(watcher, token)
        watcher.push(token)
    assert parsed(plan, watcher.take()[0]) == ("", "", [("f", {"s": "café/😀"})])
