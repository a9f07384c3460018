"""Writes each kind of structured output in llguidance's grammar format."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from tokenseam.errors import TokenseamError, first_line
from tokenseam.params import StructuredOutputsParams
from tokenseam.text.replies.lark import literal
from tokenseam.text.watch.json_escapes import ALL_TEXT_IS_JSON
from tokenseam.text.watch.schema_keywords import check_keywords

MAX_GRAMMAR_BYTES = 1 << 20
MAX_GRAMMAR_PARTS = 20_000
"""The most lines and opening brackets. Each rule or subschema has one, so this bounds the compiler's recursion."""
# Whitespace is bounded, since a model that is denied its first choice may write it for ever.
_JSON_WHITESPACE = r"[ \t]{1,2}|\r?\n[ \t]{0,40}"
# Without this, llguidance takes `\u` only for control characters.
_ALL_ESCAPES: Any = {"json_allow_general_unicode_escapes": True}
# Lark's strings, patterns and comments are matched so that a `%json` inside one is passed over. Those that are
# never closed match too, so that no text is searched twice.
_LARK_PART = re.compile(r'(?P<json>%json\s*)|"(?:\\.|[^"\\\n])*+"?|(?:#|//).*|/(?:\\.|[^/\\])++/?')
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


def grammar_source(shape: StructuredOutputsParams) -> str:
    """One entry of a grammar list, as JSON text."""
    if shape.regex is not None:
        lark = _from_regex(_checked(shape.regex))
    elif shape.choice is not None:
        lark = _checked(_from_choices(shape.choice))
    elif shape.grammar is not None:
        lark = _from_grammar(_checked_parts(shape.grammar.removeprefix("\ufeff")))
    else:
        return json.dumps(_json_schema({"type": "object"} if shape.json is None else shape.json))
    return json.dumps({"lark_grammar": lark})


def holds_json(source: str) -> bool:
    """Whether an entry that `grammar_source` wrote has a JSON Schema in it that allows every escape."""
    return all(option in source for option in _ALL_ESCAPES)


def limits_strings(source: str, lark: str | None) -> bool:
    """Whether such an entry has JSON strings that llguidance takes only without their `\\u` escapes."""
    is_json = lark is None or lark.startswith(ALL_TEXT_IS_JSON)
    return is_json and any(each in (lark or source) for each in ('"pattern', "\\u"))


def _from_regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise TokenseamError("structured_outputs.regex ends in a lone backslash: double it or remove it")
    return f"start: /{regex_to_lark(pattern)}/"


def _from_choices(choices: Sequence[str]) -> str:
    """The choices as one terminal. As a grammar rule, each would take one of the parser's 2,000 items."""
    return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices))


def _from_grammar(grammar: str) -> str:
    if not _GBNF_RULE.search(grammar):
        return _with_all_escapes(grammar)
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # The converter raises plain Exceptions.
        raise TokenseamError(f"structured_outputs.grammar is faulty GBNF ({first_line(error)}): correct it") from error


def _with_all_escapes(lark: str) -> str:
    """The grammar with every escape allowed in each `%json` schema. llguidance reports a faulty schema."""
    parts, done, position = [], 0, 0
    while found := _LARK_PART.search(lark, position):
        position = found.end()
        if found["json"]:
            try:
                schema, position = json.JSONDecoder().raw_decode(lark, position)
                changed = json.dumps({**schema, "x-guidance": {**_ALL_ESCAPES, **schema.get("x-guidance", {})}})
            except (ValueError, TypeError, RecursionError):
                break
            parts += [lark[done : found.end()], changed]
            done = position
    return "".join(parts) + lark[done:]


def _json_schema(schema: Mapping[str, Any] | str) -> dict[str, Any]:
    try:
        text = schema.removeprefix("\ufeff") if isinstance(schema, str) else json.dumps(dict(schema))
        grammars = LLMatcher.grammar_from_json_schema(
            _checked_parts(text),
            defaults=_ALL_ESCAPES | {"whitespace_pattern": _JSON_WHITESPACE},
            overrides={"lenient": False},
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise TokenseamError(
            f"structured_outputs.json must be a JSON Schema object, or its text ({first_line(error)}): correct it"
        ) from error
    parsed = json.loads(grammars)["grammars"][0]["json_schema"]
    check_keywords(parsed)
    return {"json_schema": parsed}


def _checked_parts(text: str) -> str:
    if sum(map(_checked(text).count, "\n([{")) > MAX_GRAMMAR_PARTS:
        raise TokenseamError(
            f"structured_outputs has more than {MAX_GRAMMAR_PARTS:,} lines and opening brackets: make it smaller"
        )
    return text


def _checked(text: str) -> str:
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise TokenseamError("structured_outputs holds half of a surrogate pair: write the whole character") from error
    if size > MAX_GRAMMAR_BYTES:
        raise TokenseamError(f"structured_outputs is larger than {MAX_GRAMMAR_BYTES:,} bytes: make it smaller")
    return text
