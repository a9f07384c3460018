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
from tokenseam.text.schemas.compiler import MAX_GRAMMAR_PARTS, check_bytes, check_size
from tokenseam.text.schemas.rewriting import enforceable_schema
from tokenseam.text.schemas.spelling import check_keywords
from tokenseam.text.schemas.strings import check_pattern_size
from tokenseam.text.watch.json_escapes import ALL_TEXT_IS_JSON

MAX_GBNF_RULES = 2000
"""Converting a chain of them to Lark takes quadratic time."""
_OWNER = "structured_outputs"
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
        lark = _from_regex(check_bytes(shape.regex, _OWNER))
    elif shape.choice is not None:
        lark = check_bytes(_from_choices(shape.choice), _OWNER)
    elif shape.grammar is not None:
        lark = _from_grammar(check_size(shape.grammar.removeprefix("\ufeff"), _OWNER), shape.strict)
    else:
        return json.dumps(_json_schema({"type": "object"} if shape.json is None else shape.json, shape.strict))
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
    check_pattern_size(pattern, _OWNER)
    return f"start: /{regex_to_lark(pattern)}/"


def _from_choices(choices: Sequence[str]) -> str:
    """The choices as one terminal. As a grammar rule, each would take one of the parser's 2,000 items."""
    return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices))


def _from_grammar(grammar: str, strict: bool) -> str:
    if not (rules := _GBNF_RULE.findall(grammar)):
        return _with_fitted_schemas(grammar, strict)
    if len(rules) > MAX_GBNF_RULES:
        raise TokenseamError(
            f"structured_outputs.grammar has more than {MAX_GBNF_RULES:,} GBNF rules: write it in Lark"
        )
    try:
        lark = gbnf_to_lark(grammar)
    except Exception as error:  # The converter raises plain Exceptions.
        raise TokenseamError(f"structured_outputs.grammar is faulty GBNF ({first_line(error)}): correct it") from error
    return _with_fitted_schemas(lark, strict)


def _with_fitted_schemas(lark: str, strict: bool) -> str:
    """The grammar with each `%json` schema enforceable and open to every escape. llguidance reports a faulty schema."""
    parts, done, position = [], 0, 0
    rules, terminals = [], set()
    while found := _LARK_PART.search(lark, position):
        rules.append(lark[position : found.start()])
        position = found.end()
        if found["json"]:
            try:
                schema, position = json.JSONDecoder().raw_decode(lark, position)
                options = {**_ALL_ESCAPES, **{**schema}.get("x-guidance", {})}
                changed = json.dumps(enforceable_schema(schema, _OWNER, strict) | {"x-guidance": options})
            except (ValueError, TypeError, RecursionError):
                break
            parts += [lark[done : found.end()], changed]
            done = position
        elif not found[0].startswith(("#", "//")):
            terminals.add(found[0])
    _check_lark_size("".join(rules) + lark[position:], terminals)
    return "".join(parts) + lark[done:]


def _check_lark_size(rules: str, terminals: set[str]) -> None:
    """`rules` is the grammar without its schemas, comments, strings and patterns."""
    if len(terminals) > MAX_GRAMMAR_PARTS:
        raise TokenseamError(f"{_OWNER} has more than {MAX_GRAMMAR_PARTS:,} different strings and patterns: use fewer")
    for pattern in [*rules.splitlines(), *(each for each in terminals if each.startswith("/"))]:
        check_pattern_size(pattern, _OWNER)


def _json_schema(schema: Mapping[str, Any] | str, strict: bool) -> dict[str, Any]:
    try:
        text = schema.removeprefix("\ufeff") if isinstance(schema, str) else json.dumps(dict(schema))
        grammars = LLMatcher.grammar_from_json_schema(
            check_size(text, _OWNER),
            defaults=_ALL_ESCAPES | {"whitespace_pattern": _JSON_WHITESPACE},
            overrides={"lenient": False},
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise TokenseamError(
            f"structured_outputs.json must be a JSON Schema object, or its text ({first_line(error)}): correct it"
        ) from error
    parsed = json.loads(grammars)["grammars"][0]["json_schema"]
    check_keywords(parsed)
    return {"json_schema": enforceable_schema(parsed, f"{_OWNER}.json", strict)}
