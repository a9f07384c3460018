"""Refuses misspelled keywords in a JSON Schema, which would otherwise be ignored and their constraint lost."""

from typing import Any

from tokenseam.errors import TokenseamError

_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_CONSTRAINTS = {
    *_SCHEMAS,
    *("properties", "patternProperties", "required", "minProperties", "maxProperties"),
    *("$ref", "type", "enum", "const", "not", "if", "pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "uniqueItems", "contains"),
}
_NOTES = ("title", "description", "default", "examples")
_BY_LOOSE_SPELLING = {keyword.lower(): keyword for keyword in _CONSTRAINTS}


def check_keywords(schema: dict[str, Any]) -> None:
    _check_spelling(schema)
    unknown = [key for key in schema if key not in _NOTES and not key.startswith(("$", "x-"))]
    if unknown and _CONSTRAINTS.isdisjoint(schema):
        raise TokenseamError(
            f"structured_outputs.json would allow any JSON, as it has the key {unknown[0][:40]!r} and no 'type': "
            "give the schema itself, not an example or a wrapper around it"
        )


def _check_spelling(schema: Any) -> None:
    if isinstance(schema, list):
        for each in schema:
            _check_spelling(each)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            meant = _BY_LOOSE_SPELLING.get(key.lower().replace("_", "").replace("-", ""), key)
            if meant not in schema:
                raise TokenseamError(f"structured_outputs.json has the unknown keyword {key[:40]!r}: write {meant!r}")
            if key in _SCHEMAS:
                _check_spelling(value)
            elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                _check_spelling(list(value.values()))
