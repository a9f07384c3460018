"""Grammar rules that hold objects, and values in a notation other than JSON's, to a schema."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenseam.text.replies.arguments.literals import AFTER_STRING, CONSTANTS, KEY_CHARACTER, Notation
from tokenseam.text.replies.arguments.schemas import Schema, UnenforceableError, properties_of
from tokenseam.text.replies.arguments.string_rules import allowed_text, closed_text, repeated
from tokenseam.text.replies.lark import ANY_TEXT, NOTHING, GrammarWriter, literal, one_of

_COMMA, _COLON = '"," " "?', '":" " "?'
_ESCAPE = r"\\([^xuU\n]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"
_TRACKED_KEYS = 64
"""A rule's parameter has this many bits."""

Entry = Callable[[str | None, Schema], str]
"""Gives the rule for a key and its value. None stands for any key that the schema does not name."""


def entries_rule(
    grammar: GrammarWriter, schema: Schema, option: Mapping[str, Any], entry: Entry, separator: str
) -> str | None:
    """A rule for one or more of an object's entries, in any order, and with all that are required."""
    others, required = option.get("additionalProperties", True), option.get("required", [])
    if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
        raise UnenforceableError("a 'required' that is no list of names")
    if (needed := len(set(required))) > _TRACKED_KEYS:
        raise UnenforceableError(f"more than {_TRACKED_KEYS} required properties")
    bodies = dict.fromkeys(required, others) | dict(properties_of(option))
    values = {key: schema.child(body) for key, body in bodies.items()}
    known = [entry(key, value) for key, value in values.items() if value.options or key in required]
    tracked, free = known[:_TRACKED_KEYS], known[_TRACKED_KEYS:]
    free += [] if others is False else [entry(None, schema.child(others))]
    if not tracked:
        return grammar.rule(f"{free[0]} ({separator} {free[0]})*") if free else None

    # The parameter has a bit for each key that was written. The required keys come first.
    def next_entry(name: str) -> str:
        more = f"{separator} {name}::_" + ("" if free else f" %if bit_count_lt([0:{len(tracked)}], {len(tracked)})")
        rest = grammar.rule(f"{more} | {NOTHING}" + (f" %if is_ones([0:{needed}])" if needed else ""), "::_ ")
        bodies = [f"{each} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(tracked)]
        return " | ".join([*bodies, *(f"{each} {rest}::_" for each in free)])

    return grammar.rule(f"{grammar.shared_rule((*known, *free, separator, needed), next_entry, '::_ ')}::0x0")


def other_keys(grammar: GrammarWriter, option: Mapping[str, Any], before: str = "", after: str = "") -> str:
    """A terminal for the keys that the schema does not name."""
    named = [literal(key) for key in (*properties_of(option), *option.get("required", ()))]
    key = f"/{KEY_CHARACTER}{{1,100}}/" + (f" & ~{one_of(named)}" if named else "")
    return grammar.terminal(f"{literal(before)} ({key}) {literal(after)}")


def literal_rule(grammar: GrammarWriter, notation: Notation, schema: Schema) -> str:
    key = (notation, id(schema.root), json.dumps(schema.body))
    return grammar.shared_rule(
        key, lambda _: one_of(option_rule(grammar, notation, schema, each) for each in checked_options(schema))
    )


def checked_options(schema: Schema) -> list[dict[str, Any]]:
    if options := schema.enforceable_options():
        return options
    raise UnenforceableError("a part that no value fits")


def option_rule(
    grammar: GrammarWriter,
    notation: Notation,
    schema: Schema,
    option: Mapping[str, Any],
    followers: Sequence[str] = AFTER_STRING,
) -> str:
    kind = option["type"]
    if kind == "string":
        return one_of(_quoted(grammar, notation, quote, option, followers) for quote in notation.quotes)
    if kind in ("boolean", "null"):
        values = [json.dumps(each) for each in option.get("enum", [None] if kind == "null" else [True, False])]
        return one_of(literal(word) for word, value in CONSTANTS.items() if value in values)
    if kind in ("integer", "number"):
        return grammar.json(option)
    if "enum" in option:
        return one_of(literal_rule(grammar, notation, schema.child(_exactly(each))) for each in option["enum"])
    return (_array if kind == "array" else _object)(grammar, notation, schema, option)


def _exactly(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    properties = {key: {"const": each} for key, each in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def _quoted(
    grammar: GrammarWriter, notation: Notation, quote: str, option: Mapping[str, Any], followers: Sequence[str]
) -> str:
    if not notation.has_escapes:
        return f"{grammar.fixed(quote)} {closed_text(grammar, allowed_text(option), quote, followers)}"
    text = allowed_text(option)
    if quote == '"' and text != ANY_TEXT:
        # llguidance takes a listed value only with its characters as themselves.
        listed = [each for each in option.get("enum", ()) if not each.isascii() and _is_only_listed(option)]
        return one_of([grammar.json(option), *(literal(json.dumps(each)) for each in listed)])
    if "enum" in option:
        return one_of(literal(spell(each)) for each in option["enum"] for spell in (repr, ascii))
    plain = rf"[^{quote}\\\n]"
    body = f"/({plain}|{_ESCAPE})*/" if text == ANY_TEXT else f"({text} & /{plain}*/)"
    return grammar.terminal(f"{literal(quote)} {body} {literal(quote)}")


def _is_only_listed(option: Mapping[str, Any]) -> bool:
    return option.keys().isdisjoint({"minLength", "maxLength", "pattern", "format"})


def _array(grammar: GrammarWriter, notation: Notation, schema: Schema, option: Mapping[str, Any]) -> str:
    first, others = option.get("prefixItems", []), option.get("items", True)
    least, most = option.get("minItems", 0), option.get("maxItems")
    repeated(least, most)
    if not isinstance(first, list) or isinstance(others, list) or least < len(first):
        raise UnenforceableError("items by position that may be left out")
    items = [literal_rule(grammar, notation, schema.child(each)) for each in first]
    body = f" {_COMMA} ".join(items)
    if others is not False and most != len(first):
        item, given = literal_rule(grammar, notation, schema.child(others)), max(len(first), 1)
        count = "" if most == given else repeated(max(least - given, 0), None if most is None else most - given)
        body = f"({body or item} {count and f'({_COMMA} {item}){count}'}){'' if least else '?'}"
    elif least > len(first):
        raise UnenforceableError("a part that no value fits")
    return f'"[" {body} "]"'


def _object(grammar: GrammarWriter, notation: Notation, schema: Schema, option: Mapping[str, Any]) -> str:
    def entry(key: str | None, value: Schema) -> str:
        if key is None and notation.has_bare_keys:
            name = other_keys(grammar, option)
        elif key is None:
            name = one_of(other_keys(grammar, option, quote, quote) for quote in notation.quotes)
        elif notation.has_bare_keys and re.fullmatch(f"{KEY_CHARACTER}+( {KEY_CHARACTER}+)*", key):
            name = literal(key)
        elif notation.has_escapes:
            name = one_of([literal(literal(key)), literal(repr(key))])
        else:
            name = option_rule(grammar, notation, schema, {"type": "string", "enum": [key]})
        return f"{name} {_COLON} {literal_rule(grammar, notation, value)}"

    entries = entries_rule(grammar, schema, option, entry, _COMMA)
    return f'"{{" {entries}{"" if option.get("required") else "?"} "}}"' if entries else '"{" "}"'
