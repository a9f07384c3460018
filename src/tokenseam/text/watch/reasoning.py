"""Follows a reply into and out of its reasoning block, and names the tokens that cross the block's edges."""

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from tokenseam.text.reply import Reasoning, Reply
from tokenseam.text.table import TokenTable


class Phase(Enum):
    UNDECIDED = auto()
    """The text so far is whitespace and a beginning of the opener, or of the answer's opening."""
    REASONING = auto()
    CLOSED = auto()
    """Only whitespace and a beginning of the answer's opening have followed the closer."""
    ANSWER = auto()


class BlockState(NamedTuple):
    phase: Phase
    tail: str = ""
    """The ending of the text that may begin the next marker."""
    answer_start: int = 0
    """How many tokens the block took, with its gap."""


def first_state(reply: Reply) -> BlockState:
    if reply.reasoning is None:
        return BlockState(Phase.UNDECIDED if reply.answer_opening else Phase.ANSWER)
    return BlockState(Phase.REASONING if reply.reasoning.opened_by_prompt else Phase.UNDECIDED)


def follow(reply: Reply, place: BlockState, text: str, count: int, is_last: bool) -> tuple[BlockState, str]:
    """Advance over `text`, from the `count`th token. Returns the new position and any text that is now answer."""
    block, opening = reply.reasoning, reply.answer_opening
    phase, text, answer_start = place.phase, place.tail + text, place.answer_start
    if phase is Phase.UNDECIDED:
        start = text.lstrip()
        if block and start.startswith(block.opener):
            phase, text = Phase.REASONING, start.removeprefix(block.opener)
        elif not is_last and any(each.startswith(start) for each in (opening, block.opener if block else "")):
            return BlockState(phase, text), ""
        else:
            return BlockState(Phase.ANSWER), start[len(opening) :] if opening and start.startswith(opening) else text
    assert block
    if phase is Phase.REASONING:
        _, closed, after = text.partition(block.closer)
        if not closed:
            return BlockState(phase, text[-len(block.closer) :]), ""
        text, answer_start = after, count
    elif len(place.tail) < len(block.gap):
        answer_start = count
    answer = text.lstrip()
    if answer and (is_last or len(answer) >= len(opening) or not opening.startswith(answer)):
        return BlockState(Phase.ANSWER, "", answer_start), answer.removeprefix(opening)
    return BlockState(Phase.CLOSED, block.gap + answer if answer else text[: len(block.gap)], answer_start), ""


def ids_in_gap(table: TokenTable, reasoning: Reasoning, place: BlockState) -> list[int]:
    """The ids that carry on the whitespace after the closer. There are none once it is whole."""
    rest = reasoning.gap[len(place.tail) :] if place.phase is Phase.CLOSED else ""
    return _ids_within(table, rest.encode()) if rest else []


def ids_that_open(table: TokenTable, reasoning: Reasoning, written: bytes, dummy_space: bool) -> list[int]:
    """The ids that carry on the opener, or the whitespace before it, after `written`."""
    opener, lead, begun = reasoning.opener.encode(), reasoning.lead.encode(), written.lstrip()
    spaces = _ids_within(table, lead[len(written) :]) if not begun and len(written) < len(lead) else []
    return spaces + _ids_that_spell(table, opener[len(begun) :], dummy_space) if opener.startswith(begun) else []


def ids_that_overrun(table: TokenTable, reasoning: Reasoning, written: bytes) -> list[int]:
    """The ids that end the closer and go on past its gap, so that a grammar would miss the start of the answer."""
    closer = reasoning.closer.encode()
    return _ids_that_overrun(table, closer, reasoning.gap.encode(), _begun(closer, written))


def ids_that_close(table: TokenTable, reasoning: Reasoning, written: bytes) -> list[int]:
    """The ids that carry on the closer after `written`, and do not go past its gap."""
    closer = reasoning.closer.encode()
    # A closer that has its own token is written whole, even after text that looks like its start.
    rest = closer if _has_own_token(table, closer) else closer.removeprefix(_begun(closer, written))
    return [*{*_ids_that_spell(table, rest, False)}.difference(ids_that_overrun(table, reasoning, written))]


def _begun(marker: bytes, written: bytes) -> bytes:
    return next(marker[:length] for length in reversed(range(len(marker))) if written.endswith(marker[:length]))


@lru_cache(maxsize=64)
def _has_own_token(table: TokenTable, marker: bytes) -> bool:
    return marker in table.token_bytes


@lru_cache(maxsize=64)
def _ids_that_spell(table: TokenTable, rest: bytes, dummy_space: bool) -> list[int]:
    spellings = [data.removeprefix(b" ") for data in table.token_bytes] if dummy_space else table.token_bytes
    # A marker that has its own token may not be spelled in pieces, or any reply could start with "<" and reason.
    in_pieces = rest not in spellings
    if markers := [token for token in table.control_ids if spellings[token] and rest.startswith(spellings[token])]:
        return markers
    return [
        token
        for token, data in enumerate(spellings)
        if data.startswith(rest) or (in_pieces and data and rest.startswith(data))
    ]


@lru_cache(maxsize=64)
def _ids_that_overrun(table: TokenTable, closer: bytes, gap: bytes, begun: bytes) -> list[int]:
    return [
        token for token, data in enumerate(table.token_bytes) if not gap.startswith((begun + data).partition(closer)[2])
    ]


@lru_cache(maxsize=64)
def _ids_within(table: TokenTable, rest: bytes) -> list[int]:
    return [token for token, data in enumerate(table.token_bytes) if data and rest.startswith(data)]
