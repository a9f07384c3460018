"""Takes a tool's JSON Schema apart, for the syntaxes that are not JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.text.schemas.references import referred

TYPES = ("string", "number", "boolean", "null", "array", "object")
_NOTES = {"title", "description", "default", "examples", "$defs", "definitions"}
_UNKNOWN_TYPE = "an unknown type"
_CONSTRAINTS = {
    *("allOf", "oneOf", "anyOf", "$ref", "patternProperties", "minProperties", "maxProperties", "additionalItems"),
    _UNKNOWN_TYPE,
}
"""The keywords that llguidance enforces in JSON, and no grammar for these syntaxes does."""
_REFERENCE = re.compile(r'(?<!\\)"\$ref": "#')
_MAX_STEPS, _MAX_DEPTH = 2000, 32


@dataclass(frozen=True)
class Schema:
    body: Any
    root: Mapping[str, Any]
    """The tool's parameters, to which references point."""

    def child(self, body: Any) -> "Schema":
        return Schema(body, self.root)

    @cached_property
    def options(self) -> list[dict[str, Any]]:
        """The schema as alternatives of one type each. What cannot be taken apart stays among their keywords."""
        steps = iter(range(_MAX_STEPS))
        return [each for option in _alternatives(self.body, self.root, steps, 0) for each in _by_type(option)]

    @cached_property
    def types(self) -> frozenset[str]:
        return frozenset(option["type"] for option in self.options)

    @cached_property
    def properties(self) -> dict[str, "Schema"]:
        bodies: dict[str, list[Any]] = {}
        for option in self.options:
            for key, body in properties_of(option).items():
                bodies.setdefault(key, []).append(body)
        return {key: self.child({"anyOf": each}) for key, each in bodies.items()}

    def of_key(self, key: str) -> "Schema":
        others = [option.get("additionalProperties") or True for option in self.options]
        return self.properties.get(key) or self.child({"anyOf": others or [True]})

    def standalone(self, option: Mapping[str, Any]) -> dict[str, Any]:
        """A part of the schema as a whole one, with what it refers to."""
        if '"$ref"' not in json.dumps(option):
            return dict(option)
        part, root = json.loads(_REFERENCE.sub(r"\g<0>/$defs/root", json.dumps([option, self.root])))
        return {**part, "$defs": {"root": root}}

    def enforceable_options(self) -> list[dict[str, Any]]:
        for option in self.options:
            if keywords := _CONSTRAINTS & option.keys():
                raise UnenforceableError(min(keywords))
        return self.options


class UnenforceableError(TokenseamError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"a tool's schema has {what}, which cannot be enforced in the form in which this model writes calls: "
            "remove that, or turn strict off"
        )
        self.what = what


def type_of(value: Any) -> str:
    kinds = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def properties_of(option: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = option.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _alternatives(body: Any, root: Mapping[str, Any], steps: Iterator[int], depth: int) -> Iterator[dict[str, Any]]:
    if not isinstance(body, Mapping):
        yield from [] if body is False else [{}]
        return
    keyword = next((each for each in ("$ref", "allOf", "anyOf", "oneOf") if each in body), None)
    may_go_on = keyword and depth < _MAX_DEPTH and next(steps, None) is not None
    branches = _branches(str(keyword), body, root) if may_go_on else None
    if branches is None:
        yield dict(body)
        return
    siblings = {key: value for key, value in body.items() if key != keyword and key not in _NOTES}
    for branch in branches:
        for option in _alternatives(branch, root, steps, depth + 1):
            clashes = any(option.get(key, value) != value for key, value in siblings.items())
            yield siblings | option | ({str(keyword): body[keyword]} if clashes else {})


def _branches(keyword: str, body: Mapping[str, Any], root: Mapping[str, Any]) -> list[Any] | None:
    value = body[keyword]
    if keyword == "$ref":
        target = referred(root, value)
        return None if target is None else [target]
    if not isinstance(value, list):
        return None
    if keyword == "anyOf" or len(value) == 1:
        return value
    return value if keyword == "oneOf" and ("discriminator" in body or _are_disjoint(value)) else None


def _are_disjoint(branches: list[Any]) -> bool:
    """Whether no value fits two branches, as each has a type or a constant of its own, itself or in a property."""
    if branches and all(isinstance(each, Mapping) and each.get("type") == "object" for each in branches):
        required: list[Any] = [each["required"] if isinstance(each.get("required"), list) else [] for each in branches]
        shared = [key for key in properties_of(branches[0]) if all(key in each for each in required)]
        return any(_are_disjoint([properties_of(each).get(key) for each in branches]) for key in shared)
    for keyword in ("type", "const"):
        values = [each.get(keyword) if isinstance(each, Mapping) else None for each in branches]
        if all(isinstance(each, str | int) for each in values):
            distinct = {"number" if (keyword, each) == ("type", "integer") else each for each in values}
            if len(distinct) == len(values):
                return True
    return False


def _by_type(option: dict[str, Any]) -> Iterator[dict[str, Any]]:
    given = option.get("type", list(TYPES))
    kinds = [each for each in (given if isinstance(given, list) else [given]) if each in (*TYPES, "integer")]
    if not kinds:
        kinds, option = list(TYPES), option | {_UNKNOWN_TYPE: given}
    values = [option["const"]] if "const" in option else option.get("enum")
    rest = {key: value for key, value in option.items() if key not in ("const", "enum")}
    for kind in kinds:
        if not isinstance(values, list):
            yield rest | {"type": kind}
        elif fitting := [
            each for each in values if kind in (type_of(each), type_of(each).replace("integer", "number"))
        ]:
            yield rest | {"type": kind, "enum": fitting}


def tool_schema(parameters: Mapping[str, Any]) -> Schema:
    """A tool's arguments are an object, whether or not its schema says so."""
    return Schema({**parameters, "type": "object"}, parameters)
