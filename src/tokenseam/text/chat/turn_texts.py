"""For each of the assistant's turns, the prompt that it is served and the reply that it must write."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from tokenseam.errors import TokenseamError
from tokenseam.text.chat.layout import TurnLayout
from tokenseam.text.chat.marked_text import TextMarker, unescaped
from tokenseam.text.chat.messages import Chat, Message
from tokenseam.text.chat.probe import shared_start, trailing_space, units
from tokenseam.text.chat.tags import new_tag
from tokenseam.text.chat.template import ChatTemplate
from tokenseam.text.markers import Part

_LONGEST_HEADER = 200

log = logging.getLogger(__name__)


class TurnText(NamedTuple):
    """Both texts are marked, as in marked_text.py."""

    continues: bool
    """Whether the prompt starts with the previous turn's prompt and reply. If so, `prompt` is only the rest."""
    prompt: str
    reply: str
    stop_id: int
    """The id that ends the reply. It is spelled at the end of `reply` if it is a marker."""


class TurnEnds(NamedTuple):
    stop_ids: frozenset[int]
    end_of_answer: int | None
    after_answer: int
    """The stop id for an answer that the template writes with none."""
    after_call: int


def learned_turns(chat: Chat) -> list[int]:
    """The indices of the messages to learn. A first one has no prompt, and `weight` is from OpenAI's format."""
    turns = enumerate(chat.messages)
    found = [index for index, each in turns if index and each["role"] == "assistant" and each.get("weight") != 0]
    if not found:
        raise TokenseamError("the chat has nothing to learn: add an assistant's message after the prompt")
    return found


def first_messages(chat: Chat, count: int, prompted: bool) -> Chat:
    lines = {index: counts for index, counts in chat.part_lines.items() if index < count}
    return replace(chat, messages=chat.messages[:count], add_generation_prompt=prompted, part_lines=lines)


def _after_header(asked: str, answered: str) -> str:
    """The finished turn from where the prompt leaves off. They may share only their start, or only the prompt's end."""
    start = answered[: len(asked) + _LONGEST_HEADER]
    endings = accumulate(reversed(units(asked.rstrip()[-_LONGEST_HEADER:])), lambda rest, unit: unit + rest)
    header = max((each for each in endings if each in start), key=len, default="")
    shared, after_header = len(shared_start(asked, start)), start.find(header) + len(header)
    if shared >= len(asked) or shared > after_header:
        return answered[shared:]
    reply, space = answered[after_header:], trailing_space(asked)
    return reply.removeprefix(space) if reply.startswith(space) else reply.lstrip()


class TurnWriter:
    def __init__(
        self, template: ChatTemplate, marker: TextMarker, split: Callable[[Chat, str], list[Part]], ends: TurnEnds
    ) -> None:
        """`split` finds the template's own markers in a chat's text."""
        self._template, self._marker, self._split, self._ends = template, marker, split, ends
        self._has_warned = False

    def turns(self, chat: Chat) -> Iterator[TurnText]:
        earlier = None
        for index in learned_turns(chat):
            prompt = self._text(first_messages(chat, index, True))
            reply = self._as_template_writes(chat, index, prompt)
            reply = self._with_reasoning(prompt, reply, chat.messages[index], self._template.layout(chat), index)
            reply, stop_id = self._up_to_stop(reply, chat.messages[index])
            continues = earlier is not None and prompt.startswith(earlier)
            yield TurnText(continues, prompt.removeprefix(earlier or ""), reply, stop_id)
            earlier = prompt + reply

    def finished(self, chat: Chat, index: int) -> tuple[Chat, str]:
        """The chat up to the end of a turn. Only that turn must be whole, as Mistral's drop the system message here."""
        return self._template.render_whole(first_messages(chat, index + 1, False), index)

    def _text(self, chat: Chat) -> str:
        return self._marker.join(self._split(*self._template.render_whole(chat)))

    def _finished_text(self, chat: Chat, index: int) -> str:
        return self._marker.join(self._split(*self.finished(chat, index)))

    def _as_template_writes(self, chat: Chat, index: int, prompt: str) -> str:
        finished = self._finished_text(chat, index)
        if finished.startswith(prompt):
            return finished.removeprefix(prompt)
        # The two differ in the history or in how the turn opens, so compare only what follows the message before.
        tag, messages = new_tag(), list(chat.messages)
        messages[index - 1] = messages[index - 1] | {"content": messages[index - 1].get("content", "") + tag}
        tagged = replace(chat, messages=messages)
        asked = self._text(first_messages(tagged, index, True)).rpartition(tag)[2]
        _, found, answered = self._finished_text(tagged, index).rpartition(tag)
        if not found:
            raise TokenseamError(
                f"the chat template ({self._template.origin}) does not show where message {index + 1} begins: "
                "change the chat, or the --chat-template"
            )
        return _after_header(asked, answered)

    def _with_reasoning(self, prompt: str, reply: str, message: Message, layout: TurnLayout, index: int) -> str:
        """The reply with the reasoning block that its prompt calls for. Many templates leave it out of any turn."""
        thought, content = str(message.get("reasoning_content", "")).strip(), message.get("content", "")
        if (block := layout.reasoning) is None:
            if thought not in unescaped(reply) and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "the chat template (%s) has no place for reasoning, so none is learned", self._template.origin
                )
            return reply
        if not thought and block.closer in content:
            thought = content.partition(block.closer)[0].rpartition(block.opener)[2].strip()
        if prompt.rstrip().endswith(block.closer) and not layout.has_channels:
            if thought:
                raise TokenseamError(
                    f"message {index + 1} has reasoning, but its prompt turns reasoning off: remove it, or set the "
                    "template's switch, such as enable_thinking, in its kwargs (a row's chat_template_kwargs)"
                )
            return layout.without_block(reply)
        inside, closer, _ = reply.partition(block.closer)
        is_open = prompt.rstrip().endswith(block.opener)
        if closer and inside.replace(block.opener, "").strip():
            return reply.partition(block.opener)[2].lstrip() if is_open and block.opener in inside else reply
        if not thought and (closer or not is_open):
            return reply
        opening = "" if is_open else block.lead + block.opener + layout.padding[0]
        closing = layout.padding[1] + block.closer + block.gap
        return opening + self._marker.escape(thought) + closing + layout.without_block(reply)

    def _up_to_stop(self, reply: str, message: Message) -> tuple[str, int]:
        """Cut the reply after the first stop id that follows its words and calls, or else add one."""
        names = [call.get("function", call)["name"] for call in message.get("tool_calls", ())]
        said = 0
        for words in (message.get("content", "").strip(), *names):
            if (start := reply.find(words, said)) >= 0:
                said = start + len(words)
        ends, ids = self._ends, self._marker.ids
        markers = list(self._marker.pattern.finditer(reply, said))
        stops = [each for each in markers if ids[each[0]] in ends.stop_ids]
        if stops := stops or [each for each in markers[-1:] if ids[each[0]] == ends.end_of_answer]:
            return reply[: stops[0].end()], ids[stops[0][0]]
        stop_id = ends.after_call if names else ends.after_answer
        return reply.rstrip() + self._marker.spellings.get(stop_id, ""), stop_id
