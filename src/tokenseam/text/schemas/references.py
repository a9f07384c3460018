"""Follows `$ref` within one schema, and finds the subschemas that a grammar is made from."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Node = dict[str, Any]

_BY_NAME = ("properties", "patternProperties")
_BY_POSITION = ("prefixItems", "items", "allOf", "anyOf", "oneOf")
_SINGLE = ("items", "additionalItems", "additionalProperties")


def referred(root: Mapping[str, Any], reference: object) -> Any:
    """What a JSON Pointer such as `#/$defs/a` names, or None."""
    start, *path = str(reference).split("/")
    target: Any = root if start == "#" else None
    for step in path:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = target[int(key)] if key.isdecimal() and len(key) < 10 and int(key) < len(target) else None
        else:
            target = target.get(key) if isinstance(target, Mapping) else None
    return target


def subschemas(root: Node) -> Iterator[tuple[str, Node]]:
    """Each once, with the name of the property or definition that holds it. Unused definitions are left out."""
    left: list[tuple[str, Any]] = [("", root)]
    seen: set[int] = set()
    # The list grows as it is read, since a chain of references may be too long for recursion.
    for name, node in left:
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield name, node
        for keyword, value in node.items():
            if keyword in _BY_NAME and isinstance(value, dict):
                left += value.items()
            elif keyword in _BY_POSITION and isinstance(value, list):
                left += [(name, each) for each in value]
            elif keyword in _SINGLE:
                left.append((name, value))
            elif keyword == "$ref":
                left.append((name, referred(root, value)))
