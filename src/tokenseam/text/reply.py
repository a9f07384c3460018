"""How a chat reply differs from the plain continuation of a prompt."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    """A block at the start of a reply, in which stop strings and grammars do not apply."""

    opener: str
    closer: str
    opened_by_prompt: bool


@dataclass(frozen=True)
class Reply:
    fresh: bool = False
    """Whether the output starts a new turn. It then drops its dummy space, and bans do not match across the prompt."""
    shown_ids: frozenset[int] = frozenset()
    """Special ids that stay in the text despite `skip_special_tokens`, because a parser looks for them."""
    reasoning: Reasoning | None = None


CONTINUATION = Reply()
