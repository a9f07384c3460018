"""Renders a chat with its template, and refuses a template that would drop a message."""

import json
import logging
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import starmap

from jinja2 import Template

from tokenseam.errors import TokenseamError
from tokenseam.text.chat import limits
from tokenseam.text.chat.limits import LimitError
from tokenseam.text.chat.messages import Chat, Message, checked_text, with_functions
from tokenseam.text.chat.parts import keeping_parts, messages_with_parts
from tokenseam.text.chat.sandbox import RenderError, compile_template, render_template
from tokenseam.text.chat.sources import Templates

log = logging.getLogger(__name__)


def new_tag() -> str:
    """A random string for marking a place in a chat. It is digits, which survive trimming, case, JSON and repr.

    Its first digit appears only once, so neighbouring digits cannot shift a match.
    """
    return "9" + "".join(secrets.choice("012345678") for _ in range(19))


class ChatTemplate:
    def __init__(self, templates: Templates, named_tokens: Mapping[str, str]) -> None:
        self.sources, self.origin = templates.by_name, templates.origin
        self._named_tokens = named_tokens
        self._compiled: dict[str, Template] = {}
        self._warned: set[str] = set()

    def render(self, chat: Chat, seconds: float | None = None) -> str:
        """The template's output, unchecked. If the last message is to be continued, it ends with that content."""
        name, messages, end = self._name_for(chat), chat.messages, new_tag()
        if not re.search("""['"]developer['"]""", self.sources[name]):
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        if chat.continue_final_message:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + end}]
        messages = messages_with_parts(replace(chat, messages=messages))
        given = {"messages": messages, "tools": chat.tools, "documents": chat.documents}
        variables = {
            **self._named_tokens,
            **chat.variables,
            **given,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        template = self.compiled(name)
        try:
            text = render_template(template, variables, chat.now, seconds or limits.MAX_SECONDS)
        except TokenseamError as error:
            raise type(error)(f"the chat template ({self.origin}) {error}") from error
        if chat.continue_final_message:
            text, found, _ = text.rpartition(end)
            if not found:
                raise self._dropped("the last message, so it cannot be continued")
        return checked_text(text.replace(end, ""), "the chat template's output")

    def compiled(self, name: str) -> Template:
        if name not in self._compiled:
            try:
                self._compiled[name] = compile_template(self.sources[name])
            except TokenseamError as error:
                raise TokenseamError(f"the chat template ({self.origin}) {error}") from error
        return self._compiled[name]

    def render_whole(self, chat: Chat) -> tuple[Chat, str]:
        """Render the first variant of the chat from which the template drops no message. Returns it and its text."""
        errors = []
        for variant in _variants(chat):
            try:
                variant = keeping_parts(variant, self.render)
                text = self.render(variant)
                self._require_every_message(variant)
            except LimitError:
                raise
            except TokenseamError as error:
                errors.append(error)
            else:
                self._warn_of_unread(variant, text)
                return variant, text
        # A refusal names the cause. A failure may be due only to the variant, such as the first one's lack of content.
        raise next((each for each in errors if not isinstance(each, RenderError)), errors[:2][-1])

    def _name_for(self, chat: Chat) -> str:
        if chat.tools and "tool_use" in self.sources:
            return "tool_use"
        if "default" not in self.sources:
            raise TokenseamError(
                f"none of the chat templates in {self.origin} is the default: "
                f"choose among {', '.join(self.sources)} with --chat-template"
            )
        return "default"

    def _require_every_message(self, chat: Chat) -> None:
        """Render again with a label on each content and call. Their own text could be empty, changed or common."""
        tag = new_tag()
        wanted: list[str] = []

        def label(what: str) -> str:
            wanted.append(what)
            return f"{tag}{len(wanted) - 1:07}"

        def labelled(number: int, message: Message) -> Message:
            if "tool_calls" in message:
                # Only the calls must appear, since many formats have no place for content beside a call.
                what = f"a tool call in message {number}"
                return with_functions(message, lambda function: function | {"name": function["name"] + label(what)})
            own = label(f"message {number}, whose role is {message['role'][:40]!r}")
            return message | {"content": own + message["content"] + own}

        text = self.render(replace(chat, messages=list(starmap(labelled, enumerate(chat.messages, 1)))))
        if missing := set(range(len(wanted))) - set(map(int, re.findall(tag + "([0-9]{7})", text))):
            raise self._dropped(wanted[min(missing)])

    def _dropped(self, what: str) -> TokenseamError:
        return TokenseamError(
            f"the chat template ({self.origin}) would drop {what}: change the chat, or the --chat-template"
        )

    def _warn_of_unread(self, chat: Chat, text: str) -> None:
        """Warn once if the template ignores the tools or the documents."""
        for name, without in (("tools", replace(chat, tools=None)), ("documents", replace(chat, documents=None))):
            if getattr(chat, name) and name not in self._warned and self._writes(without, text):
                self._warned.add(name)
                log.warning("the chat template (%s) has no place for %s, so the model sees none", self.origin, name)

    def _writes(self, chat: Chat, text: str) -> bool:
        try:
            return self.render(chat) == text
        except TokenseamError:
            return False


def _variants(chat: Chat) -> Iterator[Chat]:
    """The chat in each form that templates expect: call arguments as objects or JSON, no content as "" or None."""
    yield chat
    if not any("tool_calls" in message for message in chat.messages):
        return
    as_json = [
        with_functions(each, lambda call: call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)})
        for each in chat.messages
    ]
    for messages in (chat.messages, as_json):
        for absent in ("", None):
            filled = [{"content": absent} | each if "tool_calls" in each else each for each in messages]
            yield replace(chat, messages=filled)
