"""The parts into which a parser sorts a reply's text."""

import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Thought:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str
    id: str | None
    """The model's own, if it wrote a usable one before the arguments."""


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str


Piece = Content | Thought | CallStart | CallArguments


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """The same pieces, with each run of one kind as one."""
    result: list[Piece] = []
    for _, group in groupby(pieces, type):
        run = list(group)
        if isinstance(run[0], CallStart):
            result += run
        else:
            result.append(replace(run[0], text="".join(each.text for each in run if not isinstance(each, CallStart))))
    return result


def new_call_id() -> str:
    """A tool call's id. It has nine letters and digits, since Mistral's templates refuse any other in a later turn."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
