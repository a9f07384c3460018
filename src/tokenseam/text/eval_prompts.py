"""Encodes an evaluation's prompts, and notes where the ids differ on purpose from lm-eval's.

lm-eval passes every prompt as a string. `ChatText` and `UserText` are strings that remember their origin, so that
content in them that spells a marker stays text. In any other string it becomes the marker's id.
"""

from collections.abc import Mapping, Sequence
from datetime import date
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from tokenseam.text.codec import Codec
from tokenseam.text.control import control_markers
from tokenseam.text.pairs import cut_choices


class Deviation(StrEnum):
    MERGED_SEAM = "merged_seam"
    BOS = "bos"
    CONTROL_TEXT = "control_text"
    LEADING_SPACE = "leading_space"
    AUTO_TOKENIZER = "auto_tokenizer"


class ChatText(str):
    """A template's text, which remembers its messages."""

    messages: Sequence[Mapping[str, Any]]
    continues: bool


class UserText(str):
    """A prompt in which a marker's spelling stays text."""


class EncodedChoices(NamedTuple):
    context: list[int]
    choices: list[list[int]]
    deviations: list[set[Deviation]]
    """How each choice's ids differ from lm-eval's."""


class PromptEncoder:
    def __init__(self, codec: Codec, today: date) -> None:
        self._codec = codec
        self._kwargs = {"now": today}
        self._markers = control_markers(codec.files, codec.table.control_ids)
        self._control = frozenset(self._markers.ids.values())
        self._longest_marker = max(map(len, self._markers.ids), default=1)
        self._prefix = list(codec.files.vocabulary.prefix_ids)
        self._encode_bare = partial(codec.encode, add_special_tokens=False)

    def chat(self, messages: Sequence[Mapping[str, Any]], continues: bool = False) -> ChatText:
        text = ChatText(
            self._codec.render_chat(messages, continue_final_message=continues, template_kwargs=self._kwargs)
        )
        text.messages, text.continues = messages, continues
        return text

    def spells_control(self, text: str) -> bool:
        return not self._control.isdisjoint(self._encode_bare(text))

    def prompt(self, text: str) -> tuple[list[int], set[Deviation]]:
        """The ids to generate from."""
        if isinstance(text, ChatText):
            ids = self._chat_ids(text)
            return ids, self._chat_deviations(ids, self._encode_bare(text))
        return self._codec.encode(text) or self._context_ids(""), set()

    def joint(self, context: str, continuations: Sequence[str]) -> EncodedChoices:
        """Each choice is encoded with its context, and all are cut at one place."""
        if isinstance(context, ChatText):
            return self._after_chat(context, continuations)
        if self._user_text_spells_control(context, continuations):
            ids, choices = cut_choices(self._literal, context, continuations, self._context_ids("")[0])
            return EncodedChoices(ids, choices, [{Deviation.CONTROL_TEXT} for _ in choices])
        ids, choices = self._codec.encode_choices(context, continuations)
        merged = bool(context.strip()) and any(choices) and ids != self._context_ids(context.rstrip())
        return EncodedChoices(ids, choices, [{Deviation.MERGED_SEAM} if merged else set() for _ in choices])

    def separate(self, context: str, continuations: Sequence[str]) -> EncodedChoices:
        """Encode the context and continuations apart. This is a known fault: each may gain a dummy space."""
        if self._user_text_spells_control(context, continuations):
            ids, choices = self._literal(context), [self._literal(each)[len(self._prefix) :] for each in continuations]
        else:
            ids = self._chat_ids(context) if isinstance(context, ChatText) else self._context_ids(context)
            choices = [self._encode_bare(each) for each in continuations]
        return EncodedChoices(ids, choices, [set() for _ in choices])

    def _after_chat(self, chat: ChatText, continuations: Sequence[str]) -> EncodedChoices:
        ids, whole = self._chat_ids(chat), self._encode_bare(chat)
        deviations = self._chat_deviations(ids, whole)
        shared, choices = cut_choices(self._encode_bare, chat, continuations, ids[0])
        if any(choices) and shared != self._encode_bare(chat.rstrip()):
            deviations.add(Deviation.MERGED_SEAM)
        # The cut is found in the rendered text's ids. The tokens that it gives to the choices are then taken off the
        # end of the chat's real ids, which differ where content spells a marker.
        kept = len(ids) - len(whole) + len(shared)
        if ids == whole:
            ids = shared
        elif shared + ids[kept:] == whole:
            ids = ids[:kept]
        else:
            choices = [self._codec.encode_literal(each) for each in continuations]
        forged = [not self._codec.allow_control_text and self._adds_marker(chat, each) for each in continuations]
        return EncodedChoices(
            ids,
            [self._as_text(each) if is_forged else each for each, is_forged in zip(choices, forged, strict=True)],
            [deviations | {Deviation.CONTROL_TEXT} if is_forged else deviations for is_forged in forged],
        )

    def _adds_marker(self, chat: str, continuation: str) -> bool:
        """Whether the continuation spells a marker, which may begin at the end of the chat."""
        end = chat[-self._longest_marker :]
        return len(self._markers.find(end + continuation)) > len(self._markers.find(end))

    def _chat_ids(self, chat: ChatText) -> list[int]:
        return self._codec.encode_chat(
            chat.messages, continue_final_message=chat.continues, template_kwargs=self._kwargs
        )

    def _chat_deviations(self, ids: list[int], whole: list[int]) -> set[Deviation]:
        ours, theirs = ([token for token in each if token in self._control] for each in (ids, whole))
        # lm-eval gives a chat the BOS of plain text, even where its template writes none.
        found = {Deviation.CONTROL_TEXT: ours != theirs, Deviation.BOS: whole[: len(self._prefix)] != self._prefix}
        return {cause for cause, applies in found.items() if applies}

    def _user_text_spells_control(self, context: str, continuations: Sequence[str]) -> bool:
        is_guarded = isinstance(context, UserText) and not self._codec.allow_control_text
        return is_guarded and any(self.spells_control(context + each) for each in continuations)

    def _context_ids(self, text: str) -> list[int]:
        return self._codec.encode_pair(text, "")[0]

    def _literal(self, text: str) -> list[int]:
        return self._prefix + self._codec.encode_literal(" " * self._codec.table.dummy_space + text)

    def _as_text(self, ids: list[int]) -> list[int]:
        return self._codec.encode_literal(b"".join(map(self._codec.table.bytes_of, ids)).decode(errors="replace"))
