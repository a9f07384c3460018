import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLParserLimits
from watching import CALL, EOS, MODES, PAD, Performance, ToyCodec, allows, feed, stream, watch

from tokenseam import Codec, StructuredOutputsParams, TokenseamError
from tokenseam.text.reply import Reply
from tokenseam.text.schemas.compiler import MAX_GRAMMAR_BYTES, MAX_GRAMMAR_PARTS
from tokenseam.text.watch.grammar import GrammarCursor
from tokenseam.watcher import Verdict

CODEC = ToyCodec()


def shaped(codec=CODEC, options=None, **shape):
    return watch(codec, structured_outputs=StructuredOutputsParams(**shape), **options or {})


def accepts(text, **shape):
    watcher = shaped(**shape)
    return all(allows(watcher, token) and watcher.push(token) for token in [*CODEC.encode_literal(text), EOS])


@pytest.mark.parametrize(
    ("shape", "good", "bad"),
    [
        ({"json_object": True}, '{\n    "a": [1, 2]\n}', "[1]"),
        ({"json_object": True}, "{ }", "{" + " " * 50 + "}"),
        ({"json": {}}, "1", "one"),
        ({"json": {"title": "Any", "$comment": "x"}}, "1", "one"),
        ({"json": {"properties": {"Type": {"const": {"max_length": 1}}}, "example": 1}}, "{}", '{"Type": 1}'),
        ({"json": '\ufeff{"type": "boolean"}\r\n'}, "true", "1"),
        ({"regex": "^a/b\n?$"}, "a/b\n", "a/bc"),
        ({"regex": r"a\\"}, "a\\", "a"),
        ({"choice": ["a", "a.b"]}, "a", "axb"),
        ({"choice": ["", '"\\\n🦜\x7f']}, '"\\\n🦜\x7f', '"'),
        ({"choice": [f"w{number}" for number in range(5000)]}, "w4999", "w5000"),
        ({"grammar": '\ufeff?start: "(" start ")" | "x"\r\n'}, "((x))", "((x)"),
        ({"grammar": '\ufeff# list\r\nroot ::= item ("," item)*\r\nitem ::= [a-z]\r\n'}, "a,b", "a,"),
    ],
)
def test_each_kind_of_shape(shape, good, bad):
    assert accepts(good, **shape)
    assert not accepts(bad, **shape)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"json": "{"}, "JSON Schema"),
        ({"json": {"a": object()}}, "JSON Schema"),
        ({"json": '{"items":' * 500 + "{}" + "}" * 500}, "recursion limit"),
        ({"json": {"type": "array", "uniqueItems": True}, "strict": True}, "uniqueItems"),
        (
            {"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "strict": True},
            "uniqueItems",
        ),
        ({"json": {"type": "integer", "minimum": 5, "maximum": 1}}, "minimum"),
        ({"json": {"name": "reply", "schema": {"type": "object"}}}, "not an example or a wrapper"),
        ({"json": {"title": "Dune", "year": 1965}}, "the key 'year'"),
        ({"json": {"Type": "object"}}, "write 'type'"),
        ({"json": {"properties": {"a": {"anyOf": [{"type": "string", "max_length": 2}]}}}}, "write 'maxLength'"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a\\"}, "backslash"),
        ({"choice": ["\ud83d"]}, "surrogate"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: start"}, "no text matches"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"regex": "a" * (MAX_GRAMMAR_BYTES + 1)}, "larger than"),
        ({"grammar": "\n" * (MAX_GRAMMAR_PARTS + 1)}, "lines and opening brackets"),
    ],
)
def test_what_cannot_be_enforced_is_refused_in_one_line(shape, cause):
    with pytest.raises(TokenseamError, match=cause) as refusal:
        shaped(**shape)
    assert str(refusal.value).isprintable()


def test_the_longest_chains_of_rules_and_references_compile():
    count = MAX_GRAMMAR_PARTS - 10
    rules = "start: r0\n" + "".join(f'r{each}: "b" | "a" r{each + 1}\n' for each in range(count)) + f'r{count}: "b"'
    assert accepts("aab", grammar=rules)
    count //= 2
    chain = {str(each): {"type": "array", "items": {"$ref": f"#/$defs/{each + 1}"}} for each in range(count)}
    assert accepts("[[]]", json={"$ref": "#/$defs/0", "$defs": chain | {str(count): {}}})


def optional(count, prefix="p"):
    return {"type": "object", "properties": {f"{prefix}{number}": {"type": "null"} for number in range(count)}}


def test_an_object_with_the_most_optional_properties_can_be_written():
    assert accepts('{"p1": null, "p999": null}', json=optional(1000))


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"json": optional(5000)}, "5,000 optional properties, and the limit is 1,000"),
        ({"json": {"allOf": [optional(600), {"$ref": "#/$defs/q"}], "$defs": {"q": optional(600, "q")}}}, "1,200 opt"),
        ({"grammar": f"start: %json {json.dumps(optional(1001))}"}, "1,001 optional"),
        ({"json": optional(300) | {"minProperties": 1}, "strict": True}, "minProperties"),
        ({"json": {"patternProperties": {f"^{number}$": {} for number in range(101)}}}, "100 patternProperties"),
        ({"json": {"required": list(map(str, range(10_001)))}}, "10,000 properties"),
        ({"grammar": "start: " + " ".join(f'"{number}"' for number in range(20_001))}, "20,000 different strings"),
        ({"regex": "a?" * 5001}, "5,000 of"),
        ({"json": {"pattern": "a?" * 5001}}, "5,000 of"),
        ({"grammar": f"start: /{'a?' * 5001}/"}, "5,000 of"),
        ({"grammar": "root ::= " + '"a"? ' * 5001}, "5,000 of"),
        ({"grammar": "".join(f'r{number} ::= "a"\n' for number in range(2001))}, "2,000 GBNF rules"),
    ],
)
def test_what_would_take_long_to_compile_is_refused_before_the_compiler_sees_it(shape, cause, monkeypatch):
    monkeypatch.setattr("tokenseam.text.watch.grammar._compile", None)
    with pytest.raises(TokenseamError, match=cause):
        shaped(**shape)


WORDS = r"(\w+\s?){1,200}\."
SENTENCE = "the quick brown fox jumps over the lazy dog and then " * 5 + "rests."


def test_a_pattern_that_matches_in_many_ways_goes_on(smollm):
    codec = Codec.load(smollm)
    ids = [*codec.encode_literal(SENTENCE), *codec.stop_token_ids]
    assert feed(shaped(codec, regex=WORDS), ids) is Verdict.STOP


@pytest.mark.parametrize("mode", MODES)
def test_a_limit_that_is_met_within_an_output_is_an_error_that_names_it(mode, monkeypatch):
    monkeypatch.setattr("tokenseam.text.watch.grammar._LIMITS", LLParserLimits(max_items_in_row=30))
    shape = StructuredOutputsParams(grammar='start: a "."\na: a a | "x"')
    with pytest.raises(TokenseamError, match=r"too complex to follow any further .* max is 30"):
        Performance(mode, ToyCodec(), "x" * 39, structured_outputs=shape)


@pytest.mark.parametrize("options", [{"min_tokens": 1}, {"ignore_eos": True}])
def test_options_that_would_run_past_the_structure_are_refused(options):
    with pytest.raises(TokenseamError, match=f"{next(iter(options))} cannot work"):
        shaped(options=options, regex="a")


@pytest.mark.parametrize("name", ["<call>", f"<[{CALL}]>"])
def test_a_grammar_may_name_a_special_token(name):
    watcher = shaped(options={"reply": Reply(shown_ids=frozenset([CALL]))}, grammar=f'start: {name} "a"')
    assert watcher.mask().nonzero()[0].tolist() == [CALL]
    assert "".join(stream(watcher, [CALL, *CODEC.ids("a"), EOS])) == "<call>a"


def test_text_in_a_grammar_never_admits_a_special_token():
    watcher = shaped(regex=".{1,9}")
    assert not any(allows(watcher, token) for token in (EOS, PAD, CALL))
    assert accepts("<call>", choice=["<call>"])


@pytest.mark.parametrize(("pieces", "text"), [([" a"], "a"), (["a"], "a"), ([" ", " a"], " a"), ([" ", "a"], "a")])
def test_the_grammar_sees_a_fresh_reply_without_its_dummy_space(pieces, text):
    codec = ToyCodec([" a", " b"], dummy_space=True)
    watcher = shaped(codec, {"reply": Reply(fresh=True)}, regex=" ?a| b")
    assert not allows(watcher, *codec.ids(" b"))
    assert "".join(stream(watcher, [*codec.ids(*pieces), EOS])) == text


def test_choices_in_an_array_are_refused():
    with pytest.raises(TokenseamError, match="choice cannot be"):
        StructuredOutputsParams(choice=np.array(["a", "b"]))


def test_a_rewind_does_not_make_the_grammar_read_the_whole_output_again(monkeypatch):
    read, catch_up = [], GrammarCursor._catch_up

    def counting(cursor, ids, count):
        read.append(count - cursor._read)
        catch_up(cursor, ids, count)

    monkeypatch.setattr(GrammarCursor, "_catch_up", counting)
    watcher = shaped(options={"bad_words": ["b"], "max_tokens": 999}, regex="([ab][.]){200}")
    for _ in range(200):
        assert feed(watcher, CODEC.ids(*"b.")) is Verdict.REWIND
        assert watcher.mask().nonzero()[0].tolist() == CODEC.ids("a")
        feed(watcher, CODEC.ids(*"a."))
    assert watcher.mask().nonzero()[0].tolist() == [EOS]
    assert sum(read) < 4 * len(watcher.token_ids)


def test_copies_go_their_own_ways():
    watcher = shaped(regex="x(ab|cd)")
    feed(watcher, CODEC.ids("x"))
    twin = watcher.copy()
    assert feed(watcher, [*CODEC.ids(*"ab"), EOS]) is feed(twin, [*CODEC.ids(*"cd"), EOS]) is Verdict.STOP


@pytest.mark.parametrize(("text", "reasons"), [("a", ("length", "structured_outputs")), ("ab", ("stop", None))])
def test_a_dead_end_says_whether_the_structure_is_whole(text, reasons):
    watcher = shaped(regex="ab")
    feed(watcher, CODEC.ids(*text))
    watcher.finish()
    assert (watcher.finish_reason, watcher.stop_reason) == reasons


STRINGS = {"type": "object", "additionalProperties": {"type": "string", "maxLength": 8}}


@pytest.mark.parametrize(
    "shape", [{"json_object": True}, {"json": STRINGS}, {"grammar": f"start: %json {json.dumps(STRINGS)}"}]
)
def test_every_spelling_of_a_json_string_is_allowed(shape):
    codec, rng = ToyCodec(["\\/", "\\\\", "/\\", '"\\/', "\\/\\/", "/b", "\\u", "\x7f\\"]), random.Random(0)
    spellings = ["a", "b", "/", "é", "\x7f", *map("\\".__add__, '"\\/bfnrt'), r"\u00e9", r"\u732B", r"\ud83e\udd9c"]
    for _ in range(150):
        key, value = ("".join(rng.choices(spellings, k=rng.randint(0, 8))) for _ in range(2))
        text = f'{{"{key}": "{value}"}}'
        # Inside a surrogate pair the grammar forces text, which it takes only in its usual tokens.
        in_bytes = rng.random() < 0.5 and "ud83e" not in text
        ids = codec.ids(*(bytes([byte]) for byte in text.encode())) if in_bytes else codec.encode_literal(text)
        assert feed(shaped(codec, {"max_tokens": 300}, **shape), [*ids, EOS]) is Verdict.STOP
    for bad in (r'{"a": "\x41"}', r'{"a": "\u00e"}', r'{"a": "\ud83e"}', r'{"a": \/}', '{"a": \x7f}', '{"a": "\n"}'):
        assert not accepts(bad, **shape)


LIMITED = [
    {"enum": ["Zug", "Zürich", "東京", "é\n/🦜", "\\u00e9"]},
    {"type": "string", "pattern": "^[Zé東\\\\].{1,6}$"},
    {"type": "string", "pattern": "^[à-ü京🦜]{2}$"},
]
ESCAPE_PIECES = ["\\u", '"\\', "Z\\", "00", "fc", "cr", "9\\", "\\u00e9", "\\ud", "e\\u", "u6", "\\\\", "\\n", 'c"']


@pytest.mark.parametrize("pieces", [[], ESCAPE_PIECES], ids=["bytes", "pieces"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [(LIMITED[0], each) for each in ("Zürich", "東京")]
    + [(LIMITED[1], each) for each in ("Zürich", "é\t🦜", "\\u00e9")]
    + [(LIMITED[2], "🦜京"), ({"enum": ["éé", "é\n", "éa"]}, "é\n")],
)
def test_a_string_that_the_schema_limits_may_be_written_in_ascii(schema, value, pieces):
    codec = ToyCodec(pieces)
    assert feed(shaped(codec, json=schema), [*codec.encode_literal(json.dumps(value)), EOS]) is Verdict.STOP


@pytest.mark.parametrize("schema", LIMITED)
def test_escapes_lead_only_to_strings_that_the_schema_allows(schema):
    codec, rng, texts = ToyCodec(ESCAPE_PIECES), random.Random(0), []
    weights = np.array([30 if b"\\" in data else 1 for data in codec.table.token_bytes])
    for _ in range(60):
        watcher = shaped(codec, json=schema)
        while not watcher.finish_reason:
            allowed = np.flatnonzero(watcher.mask())
            watcher.push(int(rng.choices(allowed, weights[allowed])[0]))
        texts.append(watcher.take()[0])
        jsonschema.validate(json.loads(texts[-1]), schema)
    assert any(text.isascii() and not json.loads(text).isascii() for text in texts)


def test_an_escape_stands_for_no_text_outside_json():
    assert not accepts(r'\u00e9"é"', grammar='start: ("é" | "e") %json {"const": "é"}')


def test_an_escape_counts_as_one_character():
    assert accepts(r'"\/\u00e9"', json={"type": "string", "maxLength": 2})
    assert not accepts(r'"\/\u00e9a"', json={"type": "string", "maxLength": 2})


def test_only_json_schemas_in_a_grammar_are_changed():
    grammar = '# %json {}\nstart: "%json {}" /%json "/ a\na: %json {"type": "string"}'
    assert accepts(r'%json {}%json ""caf\u00e9"', grammar=grammar)
    assert not accepts(r"\/", regex=r"\\u....")


@pytest.mark.parametrize("quote", ['"', "/"])
def test_a_long_unclosed_literal_is_refused_without_delay(quote):
    with pytest.raises(TokenseamError, match="cannot be enforced"):
        shaped(grammar="start: " + f"{quote}\\" * 100_000)
