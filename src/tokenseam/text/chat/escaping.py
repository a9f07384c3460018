"""Tells the markers that a template writes from those that a chat's text spells.

The chat is rendered a second time, with a tag after every character of its text that could begin or end a marker. A
marker that holds a tagged character is text, even if it came about by joining two contents or by deleting from one.
A short text that could be the middle of a marker is tagged too, since a template may write the key `s` as `<s>`.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate
from typing import Any

from tokenseam.text.chat.messages import Chat, Message
from tokenseam.text.chat.tags import new_tag
from tokenseam.text.markers import Markers, Part, any_of

_WORD = re.compile(r"\w")
_FIELD = re.compile(r"""\.(\w+)|['"](\w+)['"]""")
_CHOSEN_FROM_A_SET = ("role", "type")
"""The fields whose values templates compare, and may turn into a marker on purpose."""


class MarkerEscaper:
    def __init__(self, control: Markers, turn_ids: frozenset[int], sources: Iterable[str]) -> None:
        """`sources` are the texts of the templates."""
        self._control = control
        self._fields = frozenset("".join(found) for source in sources for found in _FIELD.findall(source))
        edges = {edge for spelling in control.ids for edge in (spelling.strip()[0], spelling.strip()[-1])}
        # A marker that starts with a letter is tagged only where it appears whole. Tagging single letters would change
        # the words that templates compare.
        words = [spelling.strip() for spelling in control.ids if _WORD.match(spelling.strip())]
        risky = any_of({*(edge for edge in edges if not _WORD.match(edge)), *words})
        self._risky = re.compile(risky)
        # The assistant's content may hold markers such as <think>, but none that ends its turn.
        self._risky_for_assistant = re.compile(f"(?P<kept>{any_of(control.without(turn_ids).ids)})|{risky}")

    def split(self, chat: Chat, text: str, render: Callable[[Chat], str]) -> list[Part]:
        """The chat's `text` as stretches of plain text and the control ids that the template put between them."""
        tag = new_tag()
        middles = _MiddleTagger(set(self._control.pattern.findall(text)), self._risky, self._fields, tag)
        tagged = replace(
            chat,
            messages=[self._tag_message(middles.in_message(message), tag) for message in chat.messages],
            tools=self._tag(middles.in_schema(chat.tools), tag),
            documents=self._tag(middles.in_schema(chat.documents), tag),
            variables={name: self._tag(value, tag) for name, value in chat.variables.items()},
        )
        whole = self._control.split(text)
        if tagged == chat:
            return whole
        parts = self._split_tagged(render(tagged), tag)
        # Tags can change a template's branches, so the untagged text is used whenever both have the same control ids.
        return whole if control_ids(parts) == control_ids(whole) else parts

    def _split_tagged(self, rendered: str, tag: str) -> list[Part]:
        pieces = rendered.split(tag)
        text, after_tagged = "".join(pieces), set(accumulate(map(len, pieces[:-1])))
        parts: list[Part] = []
        done = position = 0
        while found := self._control.pattern.search(text, position):
            if after_tagged.isdisjoint(range(found.start() + 1, found.end() + 1)):
                parts += [text[done : found.start()], self._control.ids[found[0]]]
                done = position = found.end()
            else:
                position = found.start() + 1
        return [part for part in (*parts, text[done:]) if part != ""]

    def _tag_message(self, message: Message, tag: str) -> Message:
        tagged: Message = self._tag(message, tag)
        if message["role"] == "assistant" and message.get("content"):
            tagged["content"] = self._risky_for_assistant.sub(
                lambda found: found[0] if found["kept"] else found[0] + tag, message["content"]
            )
        return tagged

    def _tag(self, value: Any, tag: str) -> Any:
        if isinstance(value, str):
            return self._risky.sub(lambda found: found[0] + tag, value)
        if isinstance(value, list):
            return [self._tag(item, tag) for item in value]
        if isinstance(value, dict):
            return {self._tag(key, tag): self._tag(item, tag) for key, item in value.items()}
        return value


class _MiddleTagger:
    """Tags each text that is part of one of the `spellings`. The fields that a template reads keep their names."""

    def __init__(self, spellings: Iterable[str], risky: re.Pattern[str], fields: frozenset[str], tag: str) -> None:
        self._spellings, self._risky, self._fields, self._tag = "\0".join(spellings).lower(), risky, fields, tag

    def in_message(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: self._in_data(item) if key == "arguments" else self._in_field(key, item, self.in_message)
                for key, item in value.items()
            }
        return [*map(self.in_message, value)] if isinstance(value, list) else self._in_data(value)

    def in_schema(self, value: Any, has_own_keys: bool = False) -> Any:
        if isinstance(value, dict) and has_own_keys:
            return {self._in_data(key): self.in_schema(item) for key, item in value.items()}
        if isinstance(value, dict):
            return {
                key if key in self._fields else self._in_data(key): (
                    self.in_schema(item, True) if key == "properties" else self._in_field(key, item, self.in_schema)
                )
                for key, item in value.items()
            }
        return [*map(self.in_schema, value)] if isinstance(value, list) else self._in_data(value)

    def _in_field(self, key: str, value: Any, tagged: Callable[[Any], Any]) -> Any:
        return value if key in _CHOSEN_FROM_A_SET else tagged(value)

    def _in_data(self, value: Any) -> Any:
        if isinstance(value, list):
            return [*map(self._in_data, value)]
        if isinstance(value, dict):
            return {self._in_data(key): self._in_data(item) for key, item in value.items()}
        # A text that holds a marker's edge gets its tags there.
        core = value.strip() if isinstance(value, str) else ""
        if core and core.lower() in self._spellings and not self._risky.search(core):
            return value.replace(core, core + self._tag)
        return value


def control_ids(parts: list[Part]) -> list[int]:
    return [part for part in parts if isinstance(part, int)]
