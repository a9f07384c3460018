"""The grammar rule for one tool's arguments, which holds them to as much of its schema as their syntax can."""

from collections.abc import Mapping
from typing import Any

from tokenseam.text.replies.arguments.interface import ArgumentSyntax
from tokenseam.text.replies.arguments.schemas import UnenforceableError, properties_of, tool_schema
from tokenseam.text.replies.lark import GrammarWriter
from tokenseam.text.schemas.rewriting import enforceable_schema
from tokenseam.text.schemas.unenforced import report_unenforced


def arguments_rule(
    grammar: GrammarWriter, syntax: ArgumentSyntax, name: str, parameters: Mapping[str, Any], strict: bool
) -> str:
    owner = f"the schema of the tool {name[:80]!r}"
    schema = enforceable_schema(parameters, owner, strict)
    if not strict and _obstacle(syntax, schema, schema):
        schema, lost = _loosened(syntax, schema)
        report_unenforced(owner, lost, strict)
    return syntax.rule(grammar, tool_schema(schema))


def _loosened(syntax: ArgumentSyntax, schema: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Hold each parameter that the syntax cannot enforce only to its type. If that is not enough, hold none."""
    properties, lost = dict(properties_of(schema)), []
    for key, body in properties.items():
        if what := _obstacle(syntax, {"properties": {key: body}, "additionalProperties": False}, schema):
            properties[key] = {"type": sorted(tool_schema(schema).child(body).types)}
            lost.append(f"{what} in {key[:40]!r}")
    loosened = schema | {"properties": properties}
    if what := _obstacle(syntax, loosened, loosened):
        return {}, [f"{what} (so no parameter is held to it)"]
    return loosened, lost


def _obstacle(syntax: ArgumentSyntax, parameters: Mapping[str, Any], root: Mapping[str, Any]) -> str | None:
    try:
        syntax.rule(GrammarWriter({}), tool_schema(root).child({**parameters, "type": "object"}))
    except UnenforceableError as error:
        return error.what
    return None
