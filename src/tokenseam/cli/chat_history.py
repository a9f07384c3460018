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
    _turns: list[tuple[str, Message]] = field(default_factory=list, init=False)
    _starts: list[int] = field(default_factory=list, init=False)
    """How many tokens of history came before each turn, when it was asked."""
    _end: int = field(default=0, init=False)

    def add(self, question: str, reply: Message) -> None:
        """Keep the turn that `messages_for` began."""
        self._turns.append((question, reply))
        self._starts.append(self._end)

    def messages_for(self, question: str) -> list[Message]:
        """The history and the question. Old turns are dropped if the reply would not fit; the system message stays."""
        least = max(self.params.max_tokens or 0, self.params.min_tokens, 1)
        alone = self._length(question, [])
        if alone + least > self.window:
            raise TokenseamError(
                f"the message takes {alone} tokens and the reply needs {least}, but the window is {self.window}: "
                f"shorten the message{' or lower --max-tokens' if self.params.max_tokens else ''}"
            )
        budget = self.window - (self.params.max_tokens or max(least, min(_REPLY_ROOM, self.window // 4)))
        length, before = self._length(question, self._turns) if self._turns else alone, len(self._turns)
        while self._turns and length > budget:
            # Dropping anything empties the prefix cache, so free enough for the next few turns as well.
            self._drop(length - budget * 3 // 4)
            length = self._length(question, self._turns)
        if dropped := before - len(self._turns):
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            notify(f"dropped the oldest {turns} to fit the window of {self.window} tokens")
        self._end = length - alone
        return as_messages(self.system, question, self._turns)

    def _drop(self, tokens: int) -> None:
        """Drop the fewest turns that took so many tokens. Their lengths are known, so nothing is rendered."""
        count = bisect_left(self._starts, tokens, 1)
        self._turns, kept = self._turns[count:], self._starts[count:]
        self._starts = [start - kept[0] for start in kept]

    def _length(self, question: str, turns: list[tuple[str, Message]]) -> int:
        return len(self.codec.encode_chat(as_messages(self.system, question, turns)))


def as_messages(system: str | None, question: str, turns: Iterable[tuple[str, Message]] = ()) -> list[Message]:
    messages = [] if system is None else [{"role": "system", "content": system}]
    for asked, answered in turns:
        messages += [{"role": "user", "content": asked}, answered]
    return [*messages, {"role": "user", "content": question}]
