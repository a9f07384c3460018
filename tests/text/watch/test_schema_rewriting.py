"""Random schemas accept the same values after they are rewritten, unless a warning says that they accept more."""

import json
import random
from collections import Counter

from jsonschema import Draft202012Validator
from watching import EOS, ToyCodec, allows, watch

from tokenseam import StructuredOutputsParams
from tokenseam.text.schemas.compiler import schema_error
from tokenseam.text.schemas.rewriting import enforceable_schema
from tokenseam.text.schemas.unenforced import collecting_warnings

COUNT = 400
KEYS = ["a", "b", "ab", "", "c"]
PATTERNS = ["^a", "b$", "^.$", "^(?!a)"]
TYPES = ["object", "object", "array", "string", "integer", ["object", "null"]]
NAMES = [
    *({"enum": ["a", "b"]}, {"const": "ab"}, {"enum": ["a", 1]}, {"type": "string"}, {"type": "integer"}, True, False),
    *({"minLength": 1}, {"maxLength": 1}, {"pattern": "^a"}, {"pattern": "^(?!a)"}, {"$ref": "#/$defs/names"}),
    *({"enum": ["a", "ab"], "maxLength": 1}, {"pattern": "a", "minLength": 2}, {"const": "a", "enum": ["b"]}),
]


def random_schema(rng, depth):
    if not depth or rng.random() < 0.1:
        return rng.choice([True, False, {}, {"type": "integer"}, {"type": "string"}, {"const": 1}])

    def part():
        return random_schema(rng, depth - 1)

    makers = {
        "type": lambda: rng.choice(TYPES),
        "propertyNames": lambda: rng.choice(NAMES),
        "properties": lambda: {key: part() for key in rng.sample(KEYS, 2)},
        "patternProperties": lambda: {rng.choice(PATTERNS): part()},
        "required": lambda: [rng.choice(KEYS)],
        "dependentRequired": lambda: rng.choice([{}, {"a": ["b"]}]),
        "uniqueItems": lambda: rng.random() < 0.5,
        "pattern": lambda: rng.choice(PATTERNS),
        "$ref": lambda: "#/$defs/values",
        **dict.fromkeys(["minProperties", "maxProperties", "maxItems", "minContains"], lambda: rng.randrange(3)),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [part(), part()]),
        **dict.fromkeys(["additionalProperties", "unevaluatedProperties", "items", "unevaluatedItems"], part),
        **dict.fromkeys(["not", "if", "then", "else", "contains"], part),
    }
    keywords = rng.sample([*makers, *["propertyNames", "additionalProperties"] * 3], rng.randint(1, 4))
    return {keyword: makers[keyword]() for keyword in keywords}


def random_value(rng, depth):
    kind = rng.randrange(5) if depth else 0
    if kind == 0:
        return rng.choice([1, 2, None, *KEYS])
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return items if kind == 1 else dict(zip(rng.sample(KEYS, len(items)), items, strict=True))


def rewritten_schemas(rng, count):
    for _ in range(count):
        definitions = {"names": {"enum": ["a", "c"]}, "values": {"propertyNames": {"const": "a"}}}
        schema = {"allOf": [random_schema(rng, 2)], "$defs": definitions}
        with collecting_warnings() as warnings:
            rewritten = enforceable_schema(schema, "it", False)
        yield schema, rewritten, bool(warnings)


def test_rewriting_accepts_more_only_with_a_warning_and_never_less():
    rng, outcomes = random.Random(0), Counter()
    for schema, rewritten, is_warned in rewritten_schemas(rng, COUNT):
        error = schema_error(rewritten, "it")
        assert not error or error.startswith("Unsatisfiable"), json.dumps(schema)
        validators = Draft202012Validator(schema), Draft202012Validator(rewritten)
        for value in [random_value(rng, 2) for _ in range(15)]:
            before, after = (each.is_valid(value) for each in validators)
            assert before == after or (is_warned and after), json.dumps([schema, value])
            outcomes[before, after] += 1
    assert len(outcomes) == 3


def test_without_a_warning_the_grammar_allows_only_values_that_fit():
    rng, codec, allowed = random.Random(1), ToyCodec(), 0
    for schema, rewritten, is_warned in rewritten_schemas(rng, COUNT // 4):
        if is_warned or schema_error(rewritten, "it"):
            continue
        start = watch(codec, structured_outputs=StructuredOutputsParams(json=schema, strict=True))
        for value in [random_value(rng, 2) for _ in range(10)]:
            watcher, ids = start.copy(), [*codec.encode_literal(json.dumps(value)), EOS]
            if all(allows(watcher, token) and [watcher.push(token)] for token in ids):
                assert Draft202012Validator(schema).is_valid(value), json.dumps([schema, value])
                allowed += 1
    assert allowed > 100
