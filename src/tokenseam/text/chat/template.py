"""Renders a chat with its template, and refuses a template that would drop a message."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product, starmap
from typing import Any

from jinja2 import Template

from tokenseam.errors import TokenseamError
from tokenseam.text.chat import limits
from tokenseam.text.chat.layout import TurnLayout, learn_layout
from tokenseam.text.chat.limits import LimitError
from tokenseam.text.chat.messages import REASONING_KEYS, Chat, Message, checked_text, read_chat, with_functions
from tokenseam.text.chat.parts import keeping_parts, messages_with_parts
from tokenseam.text.chat.prefill import with_prefill
from tokenseam.text.chat.probe import TemplateProbe
from tokenseam.text.chat.sandbox import RenderError, compile_template, render_template
from tokenseam.text.chat.sources import Templates
from tokenseam.text.chat.tags import new_tag
from tokenseam.text.reply import Reasoning

_DEVELOPER = re.compile("""['"]developer['"]""")

log = logging.getLogger(__name__)


class ChatTemplate:
    def __init__(
        self, templates: Templates, named_tokens: Mapping[str, str], declared: Reasoning | None = None
    ) -> None:
        """`declared` is the reasoning block that the model's files name."""
        self.sources, self.origin = templates.by_name, templates.origin
        self._named_tokens, self._declared = named_tokens, declared
        self._compiled: dict[str, Template] = {}
        self._layouts: dict[bool, TurnLayout] = {}
        self._warned: set[str] = set()
        self._with_developer = {name for name, source in self.sources.items() if _DEVELOPER.search(source)}

    def render(self, chat: Chat, seconds: float | None = None) -> str:
        """The template's output, unchecked. If the last message is to be continued, it ends with that content."""
        return self._continued(chat, seconds) if chat.continue_final_message else self._run(chat, seconds)

    def render_sample(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, is_prompt: bool, variables: dict[str, Any]
    ) -> str:
        """A made-up chat, as a real one would be written. Its last content may have a form that a real one may not."""
        content = messages[-1]["content"]
        if isinstance(content, str):
            return self._first_whole(read_chat(messages, tools, is_prompt, template_kwargs=variables))[1]
        chat = read_chat(messages[:-1], tools, is_prompt, template_kwargs=variables)
        return self.render(replace(chat, messages=[*chat.messages, messages[-1]]))

    def _continued(self, chat: Chat, seconds: float | None) -> str:
        """The template writes the chat with a mark as the last content, and the real content takes the mark's place."""
        *earlier, last = chat.messages
        stand_in, mark = {key: value for key, value in last.items() if key not in REASONING_KEYS}, new_tag()

        def up_to_mark(content: str, part_lines: Mapping[int, list[int]]) -> str:
            marked = replace(chat, messages=[*earlier, stand_in | {"content": content + mark}], part_lines=part_lines)
            text, found, _ = self._run(marked, seconds).rpartition(mark)
            if not found:
                raise self._dropped("the last message, so it cannot be continued")
            return text.replace(mark, "")

        start = up_to_mark("", {index: lines for index, lines in chat.part_lines.items() if index < len(earlier)})
        content: str = last["content"]
        if len(earlier) in chat.part_lines and last["role"] in chat.roles_in_parts:
            joined = up_to_mark(content, chat.part_lines)
            content = joined.removeprefix(start) if joined.startswith(start) else content
        if last["role"] != "assistant":
            return start + content
        thought = checked_text(last.get("reasoning_content", ""), "the last message's reasoning")
        return with_prefill(start, thought, content, self.layout(chat))

    def layout(self, chat: Chat) -> TurnLayout:
        has_tools = bool(chat.tools)
        if has_tools not in self._layouts:
            probe, source = TemplateProbe(self.render_sample, has_tools), self.sources[self._name_for(chat)]
            self._layouts[has_tools] = learn_layout(probe, source, self._declared)
        return self._layouts[has_tools]

    def _run(self, chat: Chat, seconds: float | None) -> str:
        name, messages = self._name_for(chat), chat.messages
        if name not in self._with_developer:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        if chat.part_lines:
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
        return checked_text(text, "the chat template's output")

    def compiled(self, name: str) -> Template:
        if name not in self._compiled:
            try:
                self._compiled[name] = compile_template(self.sources[name])
            except TokenseamError as error:
                raise TokenseamError(f"the chat template ({self.origin}) {error}") from error
        return self._compiled[name]

    def render_whole(self, chat: Chat, start: int = 0) -> tuple[Chat, str]:
        """The first variant of the chat from which the template drops no message from `start` on, and its text."""
        variant, text = self._first_whole(chat, start)
        if not start:
            self._warn_of_unread(variant, text)
        pairs = zip(chat.messages, variant.messages, strict=True)
        if "words" not in self._warned and any(given.get("content") and not kept["content"] for given, kept in pairs):
            self._warned.add("words")
            log.warning("the chat template (%s) refuses words beside a tool call, so they are left out", self.origin)
        return variant, text

    def _first_whole(self, chat: Chat, start: int = 0) -> tuple[Chat, str]:
        errors = []
        for variant in _variants(chat):
            try:
                variant = keeping_parts(variant, self.render)
                text = self.render(variant)
                self._require_every_message(variant, start)
            except LimitError:
                raise
            except TokenseamError as error:
                errors.append(error)
            else:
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

    def _require_every_message(self, chat: Chat, start: int) -> None:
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

        required = starmap(labelled, enumerate(chat.messages[start:], start + 1))
        text = self.render(replace(chat, messages=[*chat.messages[:start], *required]))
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
    """The chat in each form that templates expect, so that whatever a reply held can be sent back.

    Some templates insist that each of the assistant's turns has reasoning, if only an empty one.
    """
    yield from _content_variants(chat)
    no_thought = dict.fromkeys(REASONING_KEYS, "")
    messages = [{"content": ""} | no_thought | each if each["role"] == "assistant" else each for each in chat.messages]
    if messages != chat.messages:
        yield replace(chat, messages=messages)


def _content_variants(chat: Chat) -> Iterator[Chat]:
    """Call arguments are objects or JSON, and no content is "" or None.

    The last resorts are a space for an empty reply, and calls without the words beside them.
    """
    yield chat
    calling = [index for index, each in enumerate(chat.messages) if "tool_calls" in each]
    as_json = [
        with_functions(each, lambda call: call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)})
        for each in chat.messages
    ]
    finished = chat.messages[: -1 if chat.continue_final_message else None]
    empty = [
        index
        for index, each in enumerate(finished)
        if each["role"] == "assistant" and "tool_calls" not in each and not each["content"]
    ]
    wordless = [index for index in calling if not chat.messages[index].get("content")]
    for cleared, spaced in dict.fromkeys(product((tuple(wordless), tuple(calling)), ((), tuple(empty)))):
        for messages, absent in product((chat.messages, as_json), ("", None)) if calling else [(chat.messages, "")]:
            contents = dict.fromkeys(cleared, absent) | dict.fromkeys(spaced, " ")
            if contents or calling:
                filled = [
                    each | {"content": contents[at]} if at in contents else each for at, each in enumerate(messages)
                ]
                lines = {at: counts for at, counts in chat.part_lines.items() if at not in contents}
                yield replace(chat, messages=filled, part_lines=lines)
