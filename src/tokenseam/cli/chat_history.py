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
# A template may write a turn a little longer within a chat than alone, as when it numbers the turns.
_ESTIMATE_MARGIN = 32


@dataclass
class ChatHistory:
    codec: "Codec"
    window: int
    params: SamplingParams
    system: str | None = None
    _turns: list[tuple[str, Message]] = field(default_factory=list, init=False)
    _starts: list[int] = field(default_factory=list, init=False)
    """How many tokens of history came before each turn, when it was asked."""
    _alone: int = field(default=0, init=False)
    """The length of the latest question without any history."""

    def add(self, question: str, reply: Message, prompt_tokens: int) -> None:
        """Keep the turn that `messages_for` began."""
        self._turns.append((question, reply))
        self._starts.append(prompt_tokens - self._alone)

    def messages_for(self, question: str) -> list[Message]:
        """The history and the question. Old turns are dropped if the reply would not fit; the system message stays."""
        least = max(self.params.max_tokens or 0, self.params.min_tokens, 1)
        alone = self._alone = self._length(question, [])
        if alone + least > self.window:
            raise TokenseamError(
                f"the message takes {alone} tokens and the reply needs {least}, but the window is {self.window}: "
                f"shorten the message{' or lower --max-tokens' if self.params.max_tokens else ''}"
            )
        budget = self.window - (self.params.max_tokens or max(least, min(_REPLY_ROOM, self.window // 4)))
        # The last prompt's length is known, so the whole history is rendered here only when it may no longer fit.
        if self._turns and self._starts[-1] + self._length(question, self._turns[-1:]) + _ESTIMATE_MARGIN > budget:
            self._trim(question, budget)
        return as_messages(self.system, question, self._turns)

    def _trim(self, question: str, budget: int) -> None:
        before = len(self._turns)
        while self._turns and (length := self._length(question, self._turns)) > budget:
            # Dropping anything empties the prefix cache, so free enough for the next few turns as well.
            self._drop(length - budget * 3 // 4)
        if dropped := before - len(self._turns):
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            notify(f"dropped the oldest {turns} to fit the window of {self.window} tokens")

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
