"""Encodes the turns of a chat for training, with one rendering and one pass over its text where that is exact."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tokenseam.errors import TokenseamError
from tokenseam.text.chat.limits import LimitError
from tokenseam.text.chat.marked_text import ESCAPE, TextMarker, unescaped
from tokenseam.text.chat.messages import Chat
from tokenseam.text.chat.outline import Outliner
from tokenseam.text.chat.template import ChatTemplate
from tokenseam.text.chat.turn_texts import TurnText, TurnWriter, learned_turns
from tokenseam.text.markers import Markers, Part

_MAX_CACHED_CHARACTERS = 1_000_000


class ChatEncoders(NamedTuple):
    whole: Callable[[list[Part], str], list[int]]
    """Encodes a rendered chat, given as parts and as text, as `encode_chat` does."""
    continuation: Callable[[Sequence[Part]], list[int]]
    """Encodes parts that follow other text."""
    plain: Callable[[str], list[int]] | None
    """The vocabulary's own encoder, if a chat may be encoded with it."""


class _Plan(NamedTuple):
    """An outline's turns, and its last turn as the template writes it, with the form of the chat that it took."""

    turns: list[TurnText]
    marker_count: int
    finished: Chat
    finished_text: str


class TrainingEncoder:
    def __init__(
        self, template: ChatTemplate, writer: TurnWriter, control: Markers, marker: TextMarker, encoders: ChatEncoders
    ) -> None:
        self._template, self._writer, self._control, self._marker = template, writer, control, marker
        self._encoders = encoders
        self._outliner = Outliner(template.sources.values(), control.ids)
        self._plans: dict[str, _Plan | None] = {}
        self._cached_characters = 0

    def encode(self, chat: Chat, longer_than: float = 0) -> Iterator[tuple[list[int], list[int]]]:
        """The ids of each learned turn's prompt and reply, until no further one can be `longer_than` in tokens."""
        turns = self._from_outline(chat) or list(self._writer.turns(chat))
        sizes = list(map(_most_tokens, turns)) if longer_than else []
        encoder, earlier, length = _PrefixEncoder(self._control, self._marker, self._encoders), "", 0
        for index, turn in enumerate(turns):
            if longer_than and _longest(length, turns[index:], sizes[index:]) <= longer_than:
                return
            prompt = earlier + turn.prompt if turn.continues else turn.prompt
            earlier = prompt + turn.reply
            prompt_ids, joint = encoder.encode(prompt), encoder.encode(earlier)
            reply_ids, length = joint[len(prompt_ids) :], len(joint)
            # A token may span the seam. The model is served the prompt alone, so the reply goes on from its ids.
            if joint[: len(prompt_ids)] != prompt_ids or reply_ids[-1:] != [turn.stop_id]:
                reply_ids = self._encoders.continuation(self._marker.split(turn.reply))
            yield prompt_ids, reply_ids if reply_ids[-1:] == [turn.stop_id] else [*reply_ids, turn.stop_id]

    def _from_outline(self, chat: Chat) -> list[TurnText] | None:
        """The turns of the chat's outline, filled in. None if the chat must be rendered turn by turn itself."""
        outline, texts = self._outliner.outline(chat)
        if not texts or (plan := self._plan(outline)) is None:
            return None
        fill = self._outliner.fill
        turns = [
            TurnText(joins, fill(prompt, texts), fill(reply, texts), stop) for joins, prompt, reply, stop in plan.turns
        ]
        # Texts that the template joins or cuts can spell a marker together.
        if self._marker_count(turns) != plan.marker_count:
            return None
        # One real rendering confirms that the template did with the texts what it did with the placeholders.
        messages = chat.messages[: len(plan.finished.messages)]
        if plan.finished.messages != outline.messages[: len(messages)]:
            messages = [self._outliner.fill_message(each, texts) for each in plan.finished.messages]
        with suppress(TokenseamError):
            if self._template.render(replace(plan.finished, messages=messages, now=chat.now)) == fill(
                plan.finished_text, texts
            ):
                return turns
        return None

    def _plan(self, outline: Chat) -> _Plan | None:
        key = repr((outline.messages, outline.tools, outline.variables, outline.now.date()))
        with suppress(KeyError):
            return self._plans[key]
        plan = None
        try:
            turns = list(self._writer.turns(outline))
            finished, text = self._writer.finished(outline, learned_turns(outline)[-1])
            if self._outliner.is_intact(written := text + "".join(each.prompt + each.reply for each in turns)):
                plan = _Plan(turns, self._marker_count(turns), finished, text)
        except LimitError:
            raise
        except TokenseamError:
            written = ""  # The chat itself gets the error, in its own words.
        self._cached_characters += len(key) + len(written)
        if self._cached_characters > _MAX_CACHED_CHARACTERS:
            self._plans, self._cached_characters = {}, len(key) + len(written)
        self._plans[key] = plan
        return plan

    def _marker_count(self, turns: list[TurnText]) -> int:
        return sum(len(self._control.pattern.findall(turn.prompt + turn.reply)) for turn in turns)


def _most_tokens(turn: TurnText) -> int:
    """A token has at least one byte, of the text or of its normal form. A dummy space and a stop id may be added."""
    text = unescaped(turn.prompt + turn.reply)
    return 2 + max(len(text.encode()), len(unicodedata.normalize("NFKC", text).encode()))


def _longest(length: int, turns: list[TurnText], sizes: list[int]) -> int:
    """The most tokens in any of these turns with its history, if `length` come before the first."""
    longest = 0
    for turn, size in zip(turns, sizes, strict=True):
        length = length * turn.continues + size
        longest = max(longest, length)
    return longest


class _PrefixEncoder:
    """Encodes texts that start alike. Tokenizers split a text at its markers first, so the ids up to one are reused."""

    def __init__(self, control: Markers, marker: TextMarker, encoders: ChatEncoders) -> None:
        self._control, self._marker, self._encoders = control, marker, encoders
        self._text = ""
        self._ids: list[int] = []
        self._markers: list[tuple[int, int, int]] = []
        """For each marker of the last text, where it starts and ends, and the index of its id."""

    def encode(self, text: str) -> list[int]:
        if self._encoders.plain and ESCAPE not in text:
            markers = self._markers
            while markers and not text.startswith(self._text[: markers[-1][1]]):
                markers.pop()
            # The last shared marker is encoded again, since it may strip the space after it or add one.
            start, _, kept = markers.pop() if markers else (0, 0, 0)
            ids = self._encoders.plain(text[start:])
            found = list(self._control.pattern.finditer(text, start))
            expected = [self._control.ids[each[0]] for each in found]
            if list(filter(self._marker.spellings.__contains__, ids)) == expected:
                index = -1
                for each, token in zip(found, expected, strict=True):
                    index = ids.index(token, index + 1)
                    markers.append((*each.span(), kept + index))
                # A dummy space may stand before a marker that starts a text.
                if not start or ids[:1] == expected[:1]:
                    self._text, self._ids = text, self._ids[:kept] + ids if start else ids
                    return self._ids
            markers.clear()
        return self._encoders.whole(self._marker.split(text), unescaped(text))
