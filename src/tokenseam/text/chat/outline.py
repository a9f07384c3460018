"""A chat's outline is the chat with a placeholder for each stretch of text that its template only copies.

Chats with the same outline take the same way through the template, so it is rendered turn by turn once for them all.
Whatever a template could act on stays in the outline: the whitespace at a text's ends, markers, the strings that the
template searches for or compares with, and texts short enough for a test of their length to tell them apart.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jinja2 import nodes

from tokenseam.text.chat.messages import REASONING_KEYS, Chat, Message
from tokenseam.text.chat.sandbox import parse_template
from tokenseam.text.chat.tags import new_tag
from tokenseam.text.markers import any_of

_TEXT_KEYS = ("content", *REASONING_KEYS)
_MESSAGE_KEYS = {*_TEXT_KEYS, "role", "name", "tool_calls", "tool_call_id", "function", "arguments", "type", "text"}
_SEARCHES = {
    *("startswith", "endswith", "find", "rfind", "index", "rindex", "count", "replace"),
    *("split", "rsplit", "partition", "rpartition", "removeprefix", "removesuffix"),
}
_STRIPS = {"strip", "lstrip", "rstrip", "trim"}
# A template that escapes, indents, rewraps or changes the case of a text changes these too.
_CANARY = "\"'<&é\\  aZ\n\n"


class Outliner:
    def __init__(self, sources: Iterable[str], markers: Iterable[str]) -> None:
        trees = list(map(parse_template, sources))
        searched = {text for tree in trees for text in _searched(tree) if text and text not in _MESSAGE_KEYS}
        ignores_case = any(each in ("lower", "upper") for tree in trees for each, _ in _operations(tree))
        self._kept = re.compile(f"({any_of({*searched, *markers})})", re.IGNORECASE if ignores_case else 0)
        tests = [test for tree in trees for test in tree.find_all((nodes.Compare, nodes.Slice, nodes.Test))]
        compared = [each.value for test in tests for each in test.find_all(nodes.Const)]
        self._compared = {each for each in compared if isinstance(each, str)}
        self._longest_kept = max((each for each in compared if isinstance(each, int)), default=0)
        self._tag = new_tag()
        self._placeholder = re.compile(f"{self._tag}_([0-9]+){re.escape(_CANARY)}{self._tag}")

    def outline(self, chat: Chat) -> tuple[Chat, list[str]]:
        """The outline, and the text of each placeholder. Equal texts share one, since templates compare messages."""
        if chat.part_lines or self._longest_kept > 2 * len(self._tag):
            return chat, []
        numbers: dict[str, int] = {}

        def hidden(piece: str) -> str:
            core = piece.strip()
            if len(core) <= self._longest_kept or core in self._compared:
                return piece
            return piece.replace(core, f"{self._tag}_{numbers.setdefault(core, len(numbers))}{_CANARY}{self._tag}")

        def outlined(text: str) -> str:
            pieces = self._kept.split(text)
            pieces[::2] = map(hidden, pieces[::2])
            return "".join(pieces)

        messages = [each | {key: outlined(each[key]) for key in _text_keys(each)} for each in chat.messages]
        return replace(chat, messages=messages), list(numbers)

    def is_intact(self, text: str) -> bool:
        """Whether every placeholder in the text is as it was written."""
        return self._tag not in self._placeholder.sub("", text)

    def fill(self, text: str, texts: Sequence[str]) -> str:
        return self._placeholder.sub(lambda found: texts[int(found[1])], text)

    def fill_message(self, message: Message, texts: Sequence[str]) -> Message:
        return message | {key: self.fill(message[key], texts) for key in _text_keys(message)}


def _text_keys(message: Message) -> list[str]:
    return [key for key in message if key in _TEXT_KEYS and isinstance(message[key], str)]


def _operations(tree: nodes.Template) -> Iterator[tuple[str, Sequence[nodes.Node]]]:
    """The name and the arguments of each filter and method that the template calls."""
    yield from ((each.name, each.args) for each in tree.find_all(nodes.Filter))
    calls = tree.find_all(nodes.Call)
    yield from ((each.node.attr, each.args) for each in calls if isinstance(each.node, nodes.Getattr))


def _searched(tree: nodes.Template) -> Iterator[str]:
    """The strings that the template looks for inside other strings."""
    named: dict[str, list[nodes.Node]] = {}
    for each in tree.find_all((nodes.Assign, nodes.For)):
        assert isinstance(each, nodes.Assign | nodes.For)
        if isinstance(each.target, nodes.Name):
            named.setdefault(each.target.name, []).append(each.node if isinstance(each, nodes.Assign) else each.iter)

    def strings(node: nodes.Node, seen: tuple[str, ...] = ()) -> Iterator[str]:
        if isinstance(node, nodes.Const) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, nodes.Name) and node.name not in seen:
            for value in named.get(node.name, ()):
                yield from strings(value, (*seen, node.name))
        elif isinstance(node, nodes.List | nodes.Tuple | nodes.Add | nodes.Concat | nodes.CondExpr):
            for child in node.iter_child_nodes():
                yield from strings(child, seen)

    for test in tree.find_all(nodes.Compare):
        if test.ops[0].op in ("in", "notin"):
            yield from strings(test.expr)
    for name, arguments in _operations(tree):
        if arguments and name in _SEARCHES:
            yield from strings(arguments[0])
        elif arguments and name in _STRIPS:
            yield from (character for text in strings(arguments[0]) for character in text if not character.isspace())
