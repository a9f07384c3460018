"""Shows the Responses API's kinds of tool to a model, which knows only functions."""

import json
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, NamedTuple

from tokenseam.server import limits
from tokenseam.server.conversation import function_tool
from tokenseam.server.errors import ApiError
from tokenseam.server.protocols.responses.schema import CustomTool, FunctionTool, ToolNamespace
from tokenseam.server.schema import Object
from tokenseam.text.chat import broken_arguments

OWN_TYPES = ("function", "custom", "namespace")
CUSTOM_KEY = "input"
"""A custom tool takes free text, so it is shown as a function with this one parameter."""


class OfferedTool(NamedTuple):
    name: str
    namespace: str | None = None
    is_custom: bool = False
    has_lark_grammar: bool = False


def shown_name(name: str, namespace: object) -> str:
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace else name


def read_tools(tools: Sequence[Object]) -> tuple[list[Object], dict[str, OfferedTool]]:
    """The functions that the model is shown, and the tool that each of their names stands for."""
    functions, offered, repeated = [], {}, 0

    def add(given: Object, where: str, group: ToolNamespace | None = None) -> None:
        tool = (CustomTool if given.get("type") == "custom" else FunctionTool).parsed(given, where)
        name = shown_name(tool.name, group and group.name)
        description = "\n\n".join(filter(None, (group.description, tool.description))) if group else tool.description
        namespace = group.name if group else None
        if isinstance(tool, CustomTool):
            functions.append(_custom_function(name, description, tool))
            is_lark = (tool.format.type, tool.format.syntax) == ("grammar", "lark")
            offered[name] = OfferedTool(tool.name, namespace, True, is_lark)
        else:
            functions.append(function_tool(name, description, tool.parameters, tool.strict))
            offered[name] = OfferedTool(tool.name, namespace)

    for index, given in enumerate(tools):
        where = f"tools[{index}]"
        if given.get("type") == "namespace":
            group = ToolNamespace.parsed(given, where)
            repeated += len(group.tools) * (len(group.name) + len(group.description or ""))
            if repeated > limits.MAX_BODY_BYTES:
                message = f"{where}: repeated for each of its tools, its name and description are larger than a body"
                raise ApiError(f"{message} may be: shorten them", where)
            for number, member in enumerate(group.tools):
                add(member, f"{where}.tools[{number}]", group)
        elif given.get("type") in OWN_TYPES:
            add(given, where)
        elif not isinstance(kind := given.get("type"), str) or get_close_matches(kind[:100].lower(), OWN_TYPES, 1, 0.8):
            # A misspelled type would otherwise pass for that of a hosted tool.
            raise ApiError(f"{where} needs a type, such as function, custom or namespace", f"{where}.type")
    return functions, offered


def read_tool_choice(choice: Any) -> str | Object:
    match choice:
        case str():
            return choice
        case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(_named, tools))}}
    return _named(choice)


def custom_input(arguments: str) -> str:
    """The text of a custom tool's call. If the model wrote something else than one string, the tool gets it all."""
    for parse in (json.loads, broken_arguments.completed):
        with suppress(ValueError, RecursionError):
            value = parse(arguments)
            if isinstance(value, dict) and len(value) == 1 and isinstance(text := next(iter(value.values())), str):
                return text
    return arguments


def _named(choice: Any) -> Object:
    match choice:
        case {"type": "function" | "custom", "name": str(name)}:
            return {"type": "function", "function": {"name": shown_name(name, choice.get("namespace"))}}
    raise ApiError('tool_choice can name only a function or a custom tool, as {"type": …, "name": …}', "tool_choice")


def _custom_function(name: str, description: str | None, tool: CustomTool) -> Object:
    text, form = {"type": "string", "description": "The tool's whole input."}, tool.format
    if form.type == "grammar" and form.syntax == "regex":
        text["pattern"] = f"^(?:{form.definition})$"
    elif form.type == "grammar":
        text["description"] += f" It follows this Lark grammar:\n{form.definition}"
    schema = {"type": "object", "properties": {CUSTOM_KEY: text}, "required": [CUSTOM_KEY]}
    return function_tool(name, description or "", schema | {"additionalProperties": False}, "pattern" in text or None)
