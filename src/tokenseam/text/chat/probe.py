"""Renders made-up chats, to see what a template writes around a thought, an answer or a tool call."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.text.chat.limits import LimitError
from tokenseam.text.chat.messages import Message

QUESTION, ANSWER, THOUGHT, RESULT = "ProbeQuestion", "ProbeAnswer", "ProbeThought", "ProbeResult"
NAMES, IDS = ("probe_first", "probe_other"), ("probeidAA", "probeidBB")
VALUES: dict[str, Any] = {
    "array": ["probe_item"],
    "boolean": True,
    "integer": 70707,
    "null": None,
    "number": 707.5,
    "object": {"probe_inner": "probe_item"},
    "string": "probe_value",
}
"""A value of each JSON type. A call has it as the argument probe_TYPE."""
_PROPERTIES = {f"probe_{kind}": {"type": kind, "description": "A parameter."} for kind in VALUES}
PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
# Some templates cannot describe a list, an object or null.
_SHOWN = {key: each for key, each in _PROPERTIES.items() if each["type"] not in ("array", "object", "null")}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": PARAMETERS | {"properties": _SHOWN}},
    }
    for name in NAMES
]
# Characters for private use stand for the parts of a call that vary, so no tag holds one.
TAG = re.compile(r"<[^\s<>\ue000-\ue00f]+>|\[/?[A-Z][A-Z_ ]*\]|◁/?\w+▷")
_UNIT = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)

Call = tuple[str, Mapping[str, Any]]
"""A tool's name and its arguments."""
Render = Callable[[list[Message], list[dict[str, Any]] | None, bool, dict[str, Any]], str]
"""Takes messages, tools, add_generation_prompt and the template's kwargs."""


@dataclass(frozen=True)
class TemplateProbe:
    render: Render
    has_tools: bool
    variables: Mapping[str, Any] = field(default_factory=dict)

    def whole_text(self, *turns: Message, **switches: bool) -> str:
        """A question and the given turns; nothing if the template refuses them."""
        messages = [{"role": "user", "content": QUESTION}, *turns]
        is_prompt = messages[-1]["role"] != "assistant"
        try:
            return self.render(messages, TOOLS if self.has_tools else None, is_prompt, {**self.variables, **switches})
        except LimitError:
            raise
        except TokenseamError:
            return ""

    def text(self, *turns: Message, **switches: bool) -> str:
        """What follows the question."""
        return self.whole_text(*turns, **switches).rpartition(QUESTION)[2]


def assistant(content: Any, calls: Sequence[Call] = ()) -> Message:
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for (name, arguments), call_id in zip(calls, IDS, strict=False)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": tool_calls} if calls else {})


def tool_result(index: int, content: str) -> Message:
    return {"role": "tool", "content": content, "name": NAMES[index], "tool_call_id": IDS[index]}


def units(text: str) -> list[str]:
    """The text as tags, words and single characters. Texts are compared in these, so that no marker is cut in two."""
    return _UNIT.findall(text)


def shared_start(first: str, second: str) -> str:
    return "".join(_shared(units(first), units(second)))


def shared_end(first: str, second: str) -> str:
    return "".join(_shared(units(first)[::-1], units(second)[::-1])[::-1])


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
