"""Reads the response template, or the older response schema, that a model's tokenizer_config.json may declare.

Their patterns are never run. Each is turned into a sample of the text that it matches, and learned from as a chat
template's output is.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenseam.text.chat.messages import REASONING_KEYS
from tokenseam.text.chat.probe import Call
from tokenseam.text.reply import Reasoning

_LITERAL = r"(?:\\[^\w]|\\[ns][*+?]?|[^\\()\[\]{}|?*+.^$])"
_GROUP = re.compile(r"\((?:\?P<(\w+)>)?(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\[\\])*\)")
_LONGEST_PATTERN = 2000


def declared_reasoning(config: Mapping[str, Any]) -> Reasoning | None:
    for key in REASONING_KEYS:
        field = _at(config, "response_template", "fields", key)
        opener, closer = (_anchor(field, side, {}) for side in ("open", "close"))
        if not (opener and closer):
            opener, closer = _around_group(config, key)
        if opener.strip() and closer.strip():
            return Reasoning(opener.strip(), closer.strip(), False)
    return None


def declared_calls(config: Mapping[str, Any], calls: Sequence[Call]) -> str:
    """A reply with these calls, as the response template would read it; nothing if it does not say."""
    field = _at(config, "response_template", "fields", "tool_calls")
    if not isinstance(field, dict) or (len(calls) > 1 and not (field.get("repeats") or field.get("transform_each"))):
        return ""
    if field.get("transform_each"):
        return _region(field, "", json.dumps([_call_object(field, call) for call in calls]))
    return "".join(_region(field, call[0], _content(field, call)) for call in calls)


def _region(field: Mapping[str, Any], name: str, content: str | None) -> str:
    opening, closing = (_anchor(field, side, {"name": name}) for side in ("open", "close"))
    return opening + content + closing if opening and content is not None else ""


def _content(field: Mapping[str, Any], call: Call) -> str | None:
    if field.get("content") == "json":
        return json.dumps(call[1] if "(?P<name>" in str(field.get("open_pattern")) else _call_object(field, call))
    pattern = _at(field, "content_args", "tag_pattern")
    if field.get("content") != "xml-inline" or not isinstance(pattern, str):
        return None
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in call[1].items()}
    return "".join(_sample(pattern, {"key": key, "value": text}) for key, text in texts.items())


def _call_object(field: Mapping[str, Any], call: Call) -> dict[str, Any]:
    """The call under the keys from which the field's transform takes its name and arguments."""
    sources = {key: _at(field, "transform", "function", key) for key in ("name", "arguments")}
    keys = [str(source or key).strip("{}").rpartition(".")[2] for key, source in sources.items()]
    return dict(zip(keys, call, strict=False))


def _around_group(config: Mapping[str, Any], key: str) -> tuple[str, str]:
    """The fixed text on each side of the group in which a response schema captures `key`."""
    own = _at(config, "response_schema", "properties", key, "x-regex")
    for pattern, name in ((own, None), (_at(config, "response_schema", "x-regex"), key)):
        if isinstance(pattern, str) and len(pattern) <= _LONGEST_PATTERN:
            for group in _GROUP.finditer(pattern):
                if group[1] in (name, key) and not group[0].startswith("(?:"):
                    before = re.split(rf"({_LITERAL}+)", pattern[: group.start()].replace("(?:", "("))
                    after = re.match(f"{_LITERAL}*", pattern[group.end() :].removeprefix("(?:"))
                    if after and len(before) > 1 and before[-1] in ("", "?"):
                        return _sample(before[-2], {}), _sample(after[0], {})
    return "", ""


def _anchor(field: object, side: str, groups: Mapping[str, str]) -> str:
    literal, pattern = _at(field, side), _at(field, f"{side}_pattern")
    literal = literal[0] if isinstance(literal, list) and literal else literal
    return literal if isinstance(literal, str) else _sample(pattern, groups) if isinstance(pattern, str) else ""


def _sample(pattern: str, groups: Mapping[str, str]) -> str:
    """A text that the pattern matches, if it has only fixed text, whitespace and the given groups."""
    parts = _GROUP.split(pattern) if len(pattern) <= _LONGEST_PATTERN else ["("]
    if not all(re.fullmatch(f"{_LITERAL}*", text) for text in parts[::2]) or not set(parts[1::2]) <= groups.keys():
        return ""
    return "".join(groups[part] if index % 2 else _unescaped(part) for index, part in enumerate(parts))


def _unescaped(text: str) -> str:
    spaces = {"s*": "", "s?": "", "s+": " ", "s": " ", "n": "\n", "n+": "\n", "n*": "", "n?": ""}
    return re.sub(r"\\([ns][*+?]?|.)", lambda found: spaces.get(found[1], found[1]), text)


def _at(value: object, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
