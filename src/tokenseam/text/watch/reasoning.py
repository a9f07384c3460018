"""Follows a reply into and out of its reasoning block, and names the tokens that cross the block's edges."""

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from tokenseam.text.reply import Reasoning
from tokenseam.text.table import TokenTable


class Phase(Enum):
    UNDECIDED = auto()
    """The text so far is whitespace and a beginning of the opener."""
    REASONING = auto()
    CLOSED = auto()
    """Only whitespace has followed the closer. It belongs to the block."""
    ANSWER = auto()


class BlockState(NamedTuple):
    phase: Phase
    tail: str = ""
    """The ending of the text that may begin the next marker."""
    answer_start: int = 0
    """How many tokens the block took."""


def first_state(reasoning: Reasoning | None) -> BlockState:
    if reasoning is None:
        return BlockState(Phase.ANSWER)
    return BlockState(Phase.REASONING if reasoning.opened_by_prompt else Phase.UNDECIDED)


def follow(reasoning: Reasoning, place: BlockState, text: str, count: int, is_last: bool) -> tuple[BlockState, str]:
    """Advance over `text`, from the `count`th token. Returns the new position and any text that is now answer."""
    phase, text, answer_start = place.phase, place.tail + text, place.answer_start
    if phase is Phase.UNDECIDED:
        opening = text.lstrip()
        if not opening.startswith(reasoning.opener):
            may_open = reasoning.opener.startswith(opening) and not is_last
            return (BlockState(phase, text), "") if may_open else (BlockState(Phase.ANSWER), text)
        phase, text = Phase.REASONING, opening.removeprefix(reasoning.opener)
    if phase is Phase.REASONING:
        _, closed, after = text.partition(reasoning.closer)
        if not closed:
            return BlockState(phase, text[-len(reasoning.closer) :]), ""
        text, answer_start = after, count
    answer = text.lstrip()
    return BlockState(Phase.ANSWER if answer else Phase.CLOSED, "", answer_start), answer


def ids_that_open(table: TokenTable, reasoning: Reasoning, written: bytes, dummy_space: bool) -> list[int]:
    """The ids that carry on the opener after `written`."""
    opener, written = reasoning.opener.encode(), written.lstrip()
    return _ids_that_spell(table, opener[len(written) :], dummy_space) if opener.startswith(written) else []


def ids_that_overrun(table: TokenTable, reasoning: Reasoning, written: bytes) -> list[int]:
    """The ids that end the closer and go on, so that a grammar would miss the start of the answer."""
    closer = reasoning.closer.encode()
    begun = next(closer[:length] for length in reversed(range(len(closer))) if written.endswith(closer[:length]))
    return _ids_that_overrun(table, closer, begun)


@lru_cache(maxsize=64)
def _ids_that_spell(table: TokenTable, rest: bytes, dummy_space: bool) -> list[int]:
    spellings = [data.removeprefix(b" ") for data in table.token_bytes] if dummy_space else table.token_bytes
    # A marker that has its own token may not be spelled in pieces, or any reply could start with "<" and reason.
    in_pieces = rest not in spellings
    return [
        token
        for token, data in enumerate(spellings)
        if data.startswith(rest) or (in_pieces and data and rest.startswith(data))
    ]


@lru_cache(maxsize=64)
def _ids_that_overrun(table: TokenTable, closer: bytes, begun: bytes) -> list[int]:
    return [token for token, data in enumerate(table.token_bytes) if closer in (begun + data)[:-1]]
