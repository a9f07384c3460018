"""How a chat reply differs from the plain continuation of a prompt."""

from dataclasses import dataclass

from tokenseam.params import StructuredOutputsParams


@dataclass(frozen=True)
class Reasoning:
    """A block at the start of a reply, in which stop strings and grammars do not apply."""

    opener: str
    closer: str
    opened_by_prompt: bool
    gap: str = ""
    """The whitespace that the template writes after the closer. Under a grammar, the model must write it too."""
    lead: str = ""
    """The whitespace that it writes before the opener."""


@dataclass(frozen=True)
class Reply:
    fresh: bool = False
    """Whether the output starts a new turn. It then drops its dummy space, and bans do not match across the prompt."""
    shown_ids: frozenset[int] = frozenset()
    """Special ids that stay in the text despite `skip_special_tokens`, because a parser looks for them."""
    reasoning: Reasoning | None = None
    answer_opening: str = ""
    """Markup with which the answer may start. Stop strings apply after it."""
    ends_at_answer: bool = True
    """Whether an id that closes reasoning and answer alike ends the reply after the latter."""
    calls: StructuredOutputsParams | None = None
    """A grammar for tool calls, which the output may follow in place of the request's structure."""
    reasoning_budget: int | None = None
    """After this many tokens, a reply that is still reasoning must close its block."""


CONTINUATION = Reply()
