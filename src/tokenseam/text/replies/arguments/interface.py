"""What each syntax of arguments offers, and what it is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tokenseam.text.replies.arguments.schemas import Schema
from tokenseam.text.replies.lark import GrammarWriter
from tokenseam.text.replies.reader import Reading, StreamReader


@dataclass(frozen=True)
class OpenCall:
    """A call whose arguments are being read."""

    reader: StreamReader
    schema: Schema
    write: Callable[[str], None]
    """Takes the next part of the arguments, as JSON."""
    is_at_end: Callable[[], Reading[bool]]
    """Whether the text that follows a call's arguments comes next. It reads nothing."""
    markers: Sequence[str]
    """The tags around a call."""


class ArgumentSyntax(Protocol):
    def begins(self, call: OpenCall) -> Reading[bool]:
        """Whether arguments come next. The caller puts the reader back."""

    def read(self, call: OpenCall) -> Reading[bool]:
        """Read arguments that `begins` has found, and say whether they are whole. If not, their JSON stays open."""

    def rule(self, grammar: GrammarWriter, schema: Schema) -> str:
        """The rule for arguments that fit the schema."""


class LearnedSyntax(NamedTuple):
    """A syntax, and the rest of a reply with one call."""

    before: str
    syntax: ArgumentSyntax
    after: str


Sample = Callable[[Mapping[str, Any]], str]
"""Gives the reply that has one call with these arguments, with a `Slot`'s character for its name and id."""
