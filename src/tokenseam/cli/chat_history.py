"""A chat's history, kept short enough for the model's window."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tokenseam.cli.terminal import notify
from tokenseam.errors import TokenseamError
from tokenseam.params import SamplingParams

if TYPE_CHECKING:
    from tokenseam.text.codec import Codec

Message = dict[str, str]

# With no max_tokens, old turns are dropped to leave this many tokens for the reply, or a quarter of a small window.
_REPLY_ROOM = 1024


@dataclass
class ChatHistory:
    codec: "Codec"
    window: int
    params: SamplingParams
    system: str | None = None
    turns: list[tuple[str, Message]] = field(default_factory=list)

    def messages_for(self, question: str) -> list[Message]:
        """The history and the question. Old turns are dropped if the reply would not fit; the system message stays."""
        least = max(self.params.max_tokens or 0, self.params.min_tokens, 1)
        alone = self._length(question, len(self.turns))
        if alone + least > self.window:
            raise TokenseamError(
                f"the message takes {alone} tokens and the reply needs {least}, but the window is {self.window}: "
                f"shorten the message{' or lower --max-tokens' if self.params.max_tokens else ''}"
            )
        budget = self.window - (self.params.max_tokens or max(least, min(_REPLY_ROOM, self.window // 4)))
        if self.turns and self._length(question, 0) > budget:
            # Dropping anything empties the prefix cache, so free enough for the next few turns as well.
            dropped = bisect_left(
                range(len(self.turns)), True, 1, key=lambda first: self._length(question, first) <= budget * 3 // 4
            )
            del self.turns[:dropped]
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            notify(f"dropped the oldest {turns} to fit the window of {self.window} tokens")
        return self._messages(question, 0)

    def _length(self, question: str, first_turn: int) -> int:
        return len(self.codec.encode_chat(self._messages(question, first_turn)))

    def _messages(self, question: str, first_turn: int) -> list[Message]:
        return as_messages(self.system, question, self.turns[first_turn:])


def as_messages(system: str | None, question: str, turns: Iterable[tuple[str, Message]] = ()) -> list[Message]:
    messages = [] if system is None else [{"role": "system", "content": system}]
    for asked, answered in turns:
        messages += [{"role": "user", "content": asked}, answered]
    return [*messages, {"role": "user", "content": question}]
