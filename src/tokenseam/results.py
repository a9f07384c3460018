"""What generation and scoring return."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TokenLogprob:
    """A token under the model's own distribution, before any penalty, bias, ban or temperature."""

    token_id: int
    logprob: float
    bytes: bytes
    top: tuple["TokenLogprob", ...] = ()
    """The likeliest tokens at this position, best first."""


@dataclass(frozen=True)
class Output:
    """One completion of a prompt or, in a stream, what is new in one."""

    index: int
    text: str
    token_ids: list[int]
    """With the stop id, if one ended the output."""
    finish_reason: str | None
    """Either "stop" or "length". In a stream it is None until the output's last piece."""
    stop_reason: int | str | None = None
    """The stop string or requested stop id that ended the output. It is "bad_words" where a ban left no way on, and
    "structured_outputs" where the structure is unfinished and no id can continue it."""
    text_offsets: list[int] = field(default_factory=list)
    """Where each token starts in the whole output's text."""
    logprobs: list[TokenLogprob] | None = None
    beam_score: float | None = None
    content: str | None = None
    """In a chat, the text without its reasoning, its calls and their markers."""
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    """In a chat whose calls can be read, each as a message holds it. In a stream, the last piece has them all."""

    @property
    def is_cut(self) -> bool:
        """Whether the model has not ended the output itself."""
        return self.finish_reason != "stop" or self.stop_reason is not None


@dataclass(frozen=True)
class Result:
    """The outputs for one prompt. In a stream, only those that have news."""

    prompt_token_ids: list[int]
    outputs: list[Output]
    prompt_logprobs: list[TokenLogprob | None] | None = None
    """None for the first token, which nothing predicts."""
    num_cached_tokens: int = 0
    prompt_index: int = 0


@dataclass(frozen=True)
class Score:
    logprob: float
    is_greedy: bool
    dropped_tokens: int = 0
    """How many tokens were cut from the left of the context to fit the window."""
