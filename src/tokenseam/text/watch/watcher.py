"""Follows one output: turns its ids into text and ends it."""

import codecs
import copy
from collections.abc import Sequence
from typing import Self

from tokenseam.text.reply import Reply
from tokenseam.text.watch.rules import Rules
from tokenseam.watcher import Verdict

_CONTINUATION = Reply()


class TextWatcher:
    def __init__(self, rules: Rules, prompt_ids: Sequence[int], max_tokens: int, reply: Reply = _CONTINUATION) -> None:
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None if max_tokens else "length"
        self.stop_reason: int | str | None = None
        self._rules, self._max_tokens = rules, max_tokens
        self._hidden = rules.table.special_ids - reply.shown_ids if rules.params.skip_special_tokens else frozenset()
        self._strip = reply.fresh and rules.table.dummy_space
        self._pending, self._text, self._length = b"", "", 0
        self._offsets: list[int] = []

    def mask(self) -> None:
        return None

    def push(self, token: int) -> Verdict:
        self.token_ids.append(token)
        self._offsets.append(self._length)
        data = b"" if token in self._hidden else self._rules.table.bytes_of(token)
        if token in self._rules.stop_ids:
            self.finish_reason, data = "stop", b""
            self.stop_reason = token if token in self._rules.params.stop_token_ids else None
        elif len(self.token_ids) == self._max_tokens:
            self.finish_reason = "length"
        if self._strip and data:
            self._strip, data = False, data.removeprefix(b" ")
        data = self._pending + data
        text, used = codecs.utf_8_decode(data, "replace", bool(self.finish_reason))
        self._pending, self._text, self._length = data[used:], self._text + text, self._length + len(text)
        return Verdict.STOP if self.finish_reason else Verdict.GO_ON

    def finish(self) -> None:
        self.finish_reason = "stop"

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.token_ids, twin._offsets = self.token_ids.copy(), self._offsets.copy()
        return twin

    def take(self) -> tuple[str, list[int], list[int]]:
        news = self._text, self.token_ids[len(self.token_ids) - len(self._offsets) :], self._offsets
        self._text, self._offsets = "", []
        return news
