"""Schemas as pydantic and zod write them, as a format and as a tool's parameters in each syntax of arguments."""

import json
import random
import re
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Literal
from uuid import UUID

import jsonschema
import numpy as np
import pydantic
import pytest
from round_trip import parsed, prompt_and_reply, tools_of, turn_of
from watching import EOS, ToyCodec, allows, watch

from tokenseam import StructuredOutputsParams, TokenseamError
from tokenseam.text.replies.plan import plan_reply
from tokenseam.text.schemas import rewriting, unenforced
from tokenseam.text.schemas.strings import WITHOUT_LOOK_AHEAD

CODEC = ToyCodec()
UUID1, UUID4 = "c232ab00-9414-11ec-b3c8-9f6bdeced846", "919108f7-52d1-4320-9bac-f847db4148a8"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
EMAIL, DECIMAL = WITHOUT_LOOK_AHEAD
Side = Enum("Side", {"left": "left", "right": "right"}, type=str)


def of_type(annotation):
    return pydantic.create_model("Model", v=(annotation, ...)).model_json_schema()


def holding(schema, **others):
    properties = {"v": schema, **others}
    return {"type": "object", "properties": properties, "required": ["v"], "additionalProperties": False}


def record(names, values=INTEGER):
    return {"type": "object", "propertyNames": names, "additionalProperties": values}


def tagged(tag):
    return {"type": "object", "properties": {"k": {"type": "string", "const": tag}}, "required": ["k"]}


# Each has a schema, a value that fits it and one that does not. Those that are written out follow zod 3 and 4.
ENFORCED = {
    "Path": (of_type(Path), "/a b", 1),
    "bytes": (of_type(bytes), "a", 1),
    "SecretStr": (of_type(pydantic.SecretStr), "a", 1),
    "UUID4": (of_type(pydantic.UUID4), UUID4, UUID1),
    "Base64Str": (of_type(pydantic.Base64Str), "YQ==", "YQ"),
    "Decimal": (of_type(Decimal), 1.5, []),
    "Decimal with look-ahead": (holding(STRING | {"pattern": DECIMAL}), "-.5", "."),
    "dict of Literal": (of_type(dict[Literal["a", "b"], int]), {"b": 1}, {"c": 1}),
    "dict of Enum": (of_type(dict[Side, list[int]]), {"left": [1], "right": []}, {"left": 1}),
    "record": (holding(record(STRING)), {"a": 1}, {"a": "b"}),
    "record of enum": (holding(record(STRING | {"enum": ["a"]}) | {"required": ["a"]}), {"a": 1}, {}),
    "email": (holding(STRING | {"format": "email", "pattern": EMAIL}), "a.b@c.de", "a..b@c.de"),
    "nanoid": (holding(STRING | {"format": "nanoid", "pattern": "^[a-zA-Z0-9_-]{21}$"}), "a" * 21, "a"),
    "float64": (holding({"type": "number", "maximum": 1.7976931348623157e308}), 1e300, "a"),
    "float32": (holding({"type": "number", "minimum": -3.4028234663852886e38}), -1.5, "a"),
    "int64": (holding(INTEGER | {"format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}), -(2**62), 2**64),
    "optional": (holding({"anyOf": [{"not": {}}, INTEGER]}, never={"not": {}}), 1, "a"),
    "discriminated union": (holding({"oneOf": [tagged("a"), tagged("b")]}), {"k": "b"}, {"k": "c"}),
    "idle keywords": (holding({"type": "array", "uniqueItems": False, "if": INTEGER, "propertyNames": False}), [], 1),
    "reference into a record": (
        holding({"$ref": "#/properties/w/additionalProperties"}, w=record({"enum": ["a"]})),
        1,
        "a",
    ),
}
ENFORCED_IN_JSON = {
    "dict of UUID": (of_type(dict[UUID, int]), {UUID4: 1}, {"a": 1}),
    "record of pattern": (holding(record(STRING | {"pattern": r"^k\d$"})), {"k1": 1}, {"k": 1}),
    "record of length": (holding(record({"minLength": 1, "maxLength": 2})), {"ab": 1}, {"abc": 1}),
    "starts and ends": (
        holding(STRING | {"format": "ends_with", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]}),
        "abz",
        "ab",
    ),
    "one property": (holding({"type": "object", "maxProperties": 1}), {"a": 1}, {"a": 1, "b": 2}),
}
# The value that does not fit breaks a part that is still enforced.
NAMED = {
    "uniqueItems in 'v'": (of_type(set[str]), ["a"], [1]),
    "the format 'ipvanyaddress' in 'v'": (of_type(pydantic.IPvAnyAddress), "::1", 1),
    "the pattern '^(?=.*a)' in 'v'": (holding(STRING | {"pattern": "^(?=.*a)", "maxLength": 2}), "a", "aaa"),
    "oneOf with": (holding({"oneOf": [INTEGER, {"type": "number"}]}), 1.5, "a"),
    "propertyNames in 'v'": (holding(record({"format": "date", "pattern": "^2"})), {"2026-01-01": 1}, 1),
    "not in 'v'": (holding(INTEGER | {"not": {"const": 2}}), 1, "a"),
    "if in 'v'": (holding(INTEGER | {"if": {"minimum": 2}, "then": {"const": 3}}), 1, "a"),
    "minProperties": (holding({"type": "object", "properties": {"a": {}, "b": {}}, "minProperties": 2}), {"a": 1}, 1),
    "patternProperties in 'v'": (
        holding({"type": "object", "patternProperties": {"^(?!x)": INTEGER}, "additionalProperties": False}),
        {"a": 1},
        {"a": "b"},
    ),
}
FORMS = ["format", "tags", "lines", "marked", "python"]


@pytest.fixture(autouse=True)
def _warnings_are_new():
    unenforced._warn_once.cache_clear()


@pytest.fixture
def accepts(form_codec):
    def check(form, schema, value, strict):
        if form == "format":
            watcher = watch(CODEC, structured_outputs=StructuredOutputsParams(json=schema, strict=strict))
            ids = [*CODEC.encode_literal(json.dumps({"v": value})), EOS]
        else:
            codec = form_codec(form)
            plan = plan_reply(codec, [], tools_of({"f": schema}, strict=strict), "required")
            watcher = watch(codec, [], plan.reply, 300, structured_outputs=plan.structured_outputs)
            ids = prompt_and_reply(codec, turn_of([("f", {"v": value})]), None)[1]
        if not all(allows(watcher, token) and [watcher.push(token)] for token in ids):
            return False
        # Where strings have no quotes, a number is read as one.
        return form == "format" or parsed(plan, watcher.take()[0])[2] == [("f", {"v": value})]

    return check


@pytest.mark.parametrize("name", ENFORCED | ENFORCED_IN_JSON)
def test_what_can_be_enforced_is_served_under_strict(accepts, name, caplog):
    schema, good, bad = (ENFORCED | ENFORCED_IN_JSON)[name]
    for form in FORMS if name in ENFORCED else FORMS[:2]:
        assert accepts(form, schema, good, True), form
        assert not accepts(form, schema, bad, True), form
    assert not caplog.text


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("part", NAMED)
def test_the_rest_is_refused_under_strict_and_else_named_once(accepts, form, part, caplog):
    schema, good, bad = NAMED[part]
    with pytest.raises(TokenseamError, match=re.escape(part)):
        accepts(form, schema, good, True)
    assert accepts(form, schema, good, False)
    assert not accepts(form, schema, bad, False)
    assert caplog.text.count(part) == 1


@pytest.mark.parametrize("name", ENFORCED_IN_JSON)
def test_a_parameter_that_only_json_can_enforce_is_elsewhere_held_to_its_type(accepts, name, caplog):
    schema, good, _ = ENFORCED_IN_JSON[name]
    with pytest.raises(TokenseamError, match="in the form in which this model writes calls"):
        accepts("python", schema, good, True)
    assert accepts("python", schema, good, False)
    assert not accepts("python", schema, 1, False)
    assert "in 'v', which cannot be enforced" in caplog.text


@pytest.mark.parametrize("name", ["dict of Enum", "record of enum", "record of pattern", "email", "optional", "UUID4"])
def test_whatever_the_rewritten_schema_allows_fits_the_original(name):
    schema, rng = (ENFORCED | ENFORCED_IN_JSON)[name][0] | {"additionalProperties": False}, random.Random(0)
    weights = np.array([20 if data in (b'"', b"}", b"]", b"@", b".") else 1 for data in CODEC.table.token_bytes])
    for _ in range(8):
        watcher = watch(CODEC, max_tokens=2000, structured_outputs=StructuredOutputsParams(json=schema))
        while not watcher.finish_reason:
            allowed = np.flatnonzero(watcher.mask())
            watcher.push(int(rng.choices(allowed, weights[allowed])[0]))
        jsonschema.validate(json.loads(watcher.take()[0]), schema)


@pytest.mark.parametrize(("pattern", "parts"), [(EMAIL, ["a", "a", ".", "'", "-", "@b.cd"]), (DECIMAL, "01.+-")])
def test_a_pattern_without_look_ahead_matches_the_same_texts(pattern, parts):
    rng = random.Random(0)
    texts = ["".join(rng.choices(parts, k=rng.randrange(6))) for _ in range(3000)]
    matched = [text for text in texts if re.search(pattern, text)]
    assert matched == [text for text in texts if re.search(WITHOUT_LOOK_AHEAD[pattern], text)]
    assert len(matched) > 50


def test_the_callers_schema_is_not_changed_and_unused_definitions_do_not_count():
    schema = holding(record(STRING)) | {"$defs": {"unused": {"type": "array", "uniqueItems": True}}}
    before = json.dumps(schema)
    assert "propertyNames" not in json.dumps(rewriting.enforceable_schema(schema, "it", True))
    assert json.dumps(schema) == before


def test_nested_records_grow_with_their_depth_alone():
    schema = INTEGER
    for _ in range(20):
        schema = record({"enum": [*"abcdefghij"]}, schema)
    assert len(json.dumps(rewriting.enforceable_schema(schema, "it", True))) < 5 * len(json.dumps(schema))
