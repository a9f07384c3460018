"""Rewrites a schema in the keywords that llguidance enforces.

A keyword that constrains nothing is removed, and one that other keywords can express is replaced. What is left over
is refused under `strict`, and is otherwise removed with a warning.
"""

import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.text.schemas.compiler import check_size, schema_error
from tokenseam.text.schemas.references import Node, referred, subschemas
from tokenseam.text.schemas.strings import (
    FORMATS,
    FORMATS_OF_ANY_TEXT,
    OTHER_FORMATS,
    WITHOUT_LOOK_AHEAD,
    check_pattern_size,
    is_regular,
)
from tokenseam.text.schemas.unenforced import report_unenforced

# In one object, the compiler's time grows with the square of the first three, and with the cube of the last.
MAX_PROPERTIES = 10_000
MAX_OPTIONAL_PROPERTIES = 1000
MAX_PATTERN_PROPERTIES = 100
MAX_COUNTED_PROPERTIES = 64
_LARGEST_BOUND = 2**63 - 1024
"""llguidance holds a bound as a float, which must fit in a 64-bit integer."""
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment"}
_COUNTS = ("minProperties", "maxProperties")

_UNSUPPORTED: dict[str, tuple[str | None, Callable[[Node, Any], bool]]] = {
    "uniqueItems": ("array", lambda node, value: not value or node.get("maxItems") in (0, 1)),
    "contains": ("array", lambda node, value: node.get("minContains") == 0 and "maxContains" not in node),
    "unevaluatedItems": ("array", lambda node, value: _allows_all(value) or isinstance(node.get("items"), dict | bool)),
    "unevaluatedProperties": ("object", lambda node, value: _allows_all(value)),
    "propertyNames": ("object", lambda node, value: _allows_all(value)),
    "dependencies": ("object", lambda node, value: not value),
    "dependentRequired": ("object", lambda node, value: not value),
    "dependentSchemas": ("object", lambda node, value: not value),
    "if": (None, lambda node, value: _allows_all(node.get("then", True)) and _allows_all(node.get("else", True))),
    "not": (None, lambda node, value: value is False),
    "$dynamicRef": (None, lambda node, value: False),
    "$recursiveRef": (None, lambda node, value: False),
}
"""For each keyword that llguidance lacks, the type that it applies to, and whether a use of it constrains nothing."""
_PARTS_OF_UNSUPPORTED = ("then", "else", "minContains", "maxContains")
_REWRITTEN = {"additionalProperties", "patternProperties", "oneOf", *_UNSUPPORTED}


def enforceable_schema(schema: Mapping[str, Any], owner: str, strict: bool) -> Node:
    """A rewritten copy. `owner` names the schema in messages."""
    root: Node = json.loads(check_size(json.dumps(schema, ensure_ascii=False), owner))
    nodes = list(subschemas(root))
    _refer_to_definitions(root, [node for _, node in nodes])
    lost = []
    for name, node in nodes:
        keywords = [
            *_rewrite_string(node, owner),
            *_rewrite_object(root, node, owner),
            *_remove_unsupported(node),
        ]
        _fit_bounds(node)
        lost += [f"{keyword} in {name[:40]!r}" if name else keyword for keyword in keywords]
    lost += _remove_what_the_compiler_refuses(root, [node for _, node in nodes], owner)
    report_unenforced(owner, lost, strict)
    return root


def _allows_all(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and schema.keys() <= _NOTES)


def _may_be(node: Node, kind: str | None) -> bool:
    given = node.get("type", kind)
    return kind is None or given == kind or (isinstance(given, list) and kind in given)


def _define(root: Node, schema: Any) -> str:
    """Add a definition, and return its reference."""
    if not isinstance(root.get("$defs"), dict):
        root["$defs"] = {}
    name = f"part-{len(root['$defs'])}"
    while name in root["$defs"]:
        name += "-"
    root["$defs"][name] = schema
    return f"#/$defs/{name}"


def _refer_to_definitions(root: Node, nodes: list[Node]) -> None:
    """A reference that leads through a keyword which may be rewritten would then name something else."""
    defined: dict[int, str] = {}
    for node in nodes:
        reference = str(node.get("$ref"))
        if _REWRITTEN.intersection(reference.split("/")) and (target := referred(root, reference)) is not None:
            node["$ref"] = defined[id(target)] = defined.get(id(target)) or _define(root, target)


def _rewrite_string(node: Node, owner: str) -> list[str]:
    lost, name = [], node.get("format")
    if isinstance(pattern := node.get("pattern"), str):
        check_pattern_size(pattern, owner)
        node["pattern"] = WITHOUT_LOOK_AHEAD.get(pattern, pattern)
        if not is_regular(node["pattern"]):
            lost.append(f"the pattern {node.pop('pattern')[:40]!r}")
    if isinstance(name, str) and name not in FORMATS:
        del node["format"]
        # zod gives each check a format, as the name of the patterns that it writes for it.
        parts = [node, *_list(node.get("allOf"))]
        has_pattern = any(isinstance(each, dict) and "pattern" in each for each in parts)
        if name in OTHER_FORMATS and "pattern" not in node:
            node["pattern"] = f"^{OTHER_FORMATS[name]}$"
        elif not has_pattern and name not in FORMATS_OF_ANY_TEXT:
            lost.append(f"the format {name[:40]!r}")
    return lost if _may_be(node, "string") else []


def _fit_bounds(node: Node) -> None:
    """zod and others state the whole range of a machine's type."""
    for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        bound = node.get(keyword)
        if isinstance(bound, int | float) and sign * bound >= sys.float_info.max:
            del node[keyword]
        elif isinstance(bound, int | float) and sign * bound > _LARGEST_BOUND:
            node[keyword] = sign * _LARGEST_BOUND


def _rewrite_object(root: Node, node: Node, owner: str) -> list[str]:
    lost, patterns = [], _dict(node.get("patternProperties"))
    if len(patterns) > MAX_PATTERN_PROPERTIES:
        raise TokenseamError(
            f"{owner} has more than {MAX_PATTERN_PROPERTIES} patternProperties in one object: use fewer"
        )
    if max(len(_dict(node.get("properties"))), len(_list(node.get("required")))) > MAX_PROPERTIES:
        raise TokenseamError(f"{owner} has more than {MAX_PROPERTIES:,} properties in one object: use fewer")
    check_pattern_size("".join(patterns), owner)
    if node.get("minProperties") == 0:
        del node["minProperties"]
    if "additionalProperties" in node:
        node.pop("unevaluatedProperties", None)
    if not all(map(is_regular, patterns)):
        _remove_key_patterns(node)
        lost.append("patternProperties")
    if "propertyNames" in node and _express_names(root, node, owner):
        del node["propertyNames"]
    optional = _optional_properties(root, node) if "properties" in node or "allOf" in node else 0
    if optional > MAX_OPTIONAL_PROPERTIES:
        raise TokenseamError(
            f"{owner} has an object with {optional:,} optional properties, and the limit is "
            f"{MAX_OPTIONAL_PROPERTIES:,}: require or remove some, or describe them by additionalProperties"
        )
    if optional > MAX_COUNTED_PROPERTIES:
        lost += _remove_counts(node)
    return lost


def _remove_key_patterns(node: Node) -> None:
    """Any key may then have the value of any pattern."""
    values = _dict(node.pop("patternProperties")).values()
    node["additionalProperties"] = {"anyOf": [*values, node.get("additionalProperties", True)]}


def _remove_counts(node: Node) -> list[str]:
    return [keyword for keyword in _COUNTS if node.pop(keyword, None) is not None]


def _express_names(root: Node, node: Node, owner: str) -> bool:
    """Say what `propertyNames` says with `properties` or `patternProperties`, if they can."""
    names = node["propertyNames"]
    if isinstance(names, dict) and names.keys() - _NOTES == {"$ref"}:
        names = referred(root, names["$ref"])
    if not isinstance(names, dict):
        return False
    names = {key: value for key, value in names.items() if key not in _NOTES and (key, value) != ("type", "string")}
    if _rewrite_string(names, owner):
        return False
    values, properties = node.get("additionalProperties", True), _dict(node.get("properties"))
    if not names or "patternProperties" in node:
        return not names
    listed = [names["const"]] if "const" in names else _list(names.get("enum"))
    if len(names) == 1 and 0 < len(listed) <= MAX_OPTIONAL_PROPERTIES and all(isinstance(key, str) for key in listed):
        # Copies of the values' schema would multiply with each level of nesting.
        shared = {"$ref": _define(root, values)} if isinstance(values, dict) else values
        node["properties"] = dict.fromkeys(properties, False) | {key: properties.get(key, shared) for key in listed}
    elif not properties and (pattern := _pattern_of(names)):
        node["patternProperties"] = {pattern: values}
    else:
        return False
    node["additionalProperties"] = False
    # A key has one pattern, so a format beside it is not enforced.
    return not {"pattern", "format"} <= names.keys()


def _pattern_of(strings: Node) -> str | None:
    """One pattern that says all that a schema of strings does."""
    least, most = strings.get("minLength", 0), strings.get("maxLength", "")
    if strings.keys() <= {"minLength", "maxLength"} and type(least) is int and (most == "" or type(most) is int):
        return f"^(?s:.){{{least},{most}}}$"
    if not strings.keys() <= {"pattern", "format"} or not all(isinstance(each, str) for each in strings.values()):
        return None
    return str(strings["pattern"]) if "pattern" in strings else f"^({FORMATS[strings['format']]})$"


def _optional_properties(root: Node, node: Node) -> int:
    """With those of the schemas that `allOf` and `$ref` merge into this one."""
    names: set[str] = set()
    required: set[str] = set()
    left, seen = [node], set[int]()
    for each in left:
        if isinstance(each, dict) and id(each) not in seen and len(seen) < MAX_OPTIONAL_PROPERTIES:
            seen.add(id(each))
            names.update(_dict(each.get("properties")))
            required.update(map(str, _list(each.get("required"))))
            left += [*_list(each.get("allOf")), referred(root, each.get("$ref"))]
    return len(names - required)


def _remove_unsupported(node: Node) -> list[str]:
    lost = []
    if _allows_all(node.get("not")):
        # This is how zod writes that there must be no value.
        del node["not"]
        node["enum"] = []
    for keyword in [each for each in node if each in _UNSUPPORTED]:
        kind, is_idle = _UNSUPPORTED[keyword]
        if not is_idle(node, node.pop(keyword)) and _may_be(node, kind):
            lost.append(keyword)
    for keyword in _PARTS_OF_UNSUPPORTED:
        node.pop(keyword, None)
    return lost


def _remove_what_the_compiler_refuses(root: Node, nodes: list[Node], owner: str) -> list[str]:
    """It takes `oneOf` and patterns of keys only if they cannot overlap, and counts keys only in simple objects."""
    lost: list[str] = []
    while any(node.keys() & {"oneOf", "patternProperties", *_COUNTS} for node in nodes):
        error, before = schema_error(root, owner), len(lost)
        if "oneOf constraints" in error:
            for node in (each for each in nodes if "oneOf" in each):
                branches = {"anyOf": node.pop("oneOf")}
                node |= {"allOf": [*_list(node.get("allOf")), branches]} if "anyOf" in node else branches
                lost.append("oneOf with branches that may overlap")
        elif "are not disjoint" in error:
            for node in (each for each in nodes if "patternProperties" in each):
                _remove_key_patterns(node)
                lost.append("patterns of keys that may overlap")
        elif "min/maxProperties" in error:
            counting = [each for each in nodes if each.keys() & _COUNTS]
            # The optional properties may be those of a schema that a count is merged with.
            for node in [each for each in counting if _optional_properties(root, each)] or counting:
                lost += _remove_counts(node)
        if len(lost) == before:
            break
    return lost


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _dict(value: Any) -> Node:
    return value if isinstance(value, dict) else {}
