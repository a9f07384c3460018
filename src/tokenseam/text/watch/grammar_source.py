"""Writes each kind of structured output in llguidance's grammar format."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from tokenseam.errors import TokenseamError, first_line
from tokenseam.params import StructuredOutputsParams

MAX_GRAMMAR_BYTES = 1 << 20
# Enough for deep indentation. Without a bound, a model that is denied its first choice may write whitespace for ever.
_JSON_WHITESPACE = r"[ \t]{1,2}|\r?\n[ \t]{0,40}"


def grammar_source(shape: StructuredOutputsParams) -> str:
    """One entry of a grammar list, as JSON text."""
    if shape.regex is not None:
        entry = _lark(f"start: /{regex_to_lark(_checked(shape.regex))}/")
    elif shape.choice is not None:
        choices = (json.dumps(choice, ensure_ascii=False) for choice in shape.choice)
        entry = _lark(_checked("start: " + " | ".join(choices)))
    elif shape.grammar is not None:
        entry = _lark(_as_lark(_checked(shape.grammar)))
    else:
        entry = _json_schema({"type": "object"} if shape.json is None else shape.json)
    return json.dumps(entry)


def _lark(text: str) -> dict[str, Any]:
    return {"lark_grammar": text}


def _as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # The converter raises plain Exceptions.
        raise TokenseamError(
            f"structured_outputs.grammar has no Lark rule 'start:' and is not GBNF ({first_line(error)}): correct it"
        ) from error


def _json_schema(schema: Mapping[str, Any] | str) -> dict[str, Any]:
    try:
        text = schema.removeprefix("\ufeff") if isinstance(schema, str) else json.dumps(dict(schema))
        grammars = LLMatcher.grammar_from_json_schema(
            _checked(text), defaults={"whitespace_pattern": _JSON_WHITESPACE}, overrides={"lenient": False}
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise TokenseamError(
            f"structured_outputs.json must be a JSON Schema object, or its text ({first_line(error)}): correct it"
        ) from error
    return {"json_schema": json.loads(grammars)["grammars"][0]["json_schema"]}


def _checked(text: str) -> str:
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise TokenseamError("structured_outputs holds half of a surrogate pair: write the whole character") from error
    if size > MAX_GRAMMAR_BYTES:
        raise TokenseamError(f"structured_outputs is larger than {MAX_GRAMMAR_BYTES:,} bytes: make it smaller")
    return text
