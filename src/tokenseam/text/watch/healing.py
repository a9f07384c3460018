"""Token healing: which of a prompt's last tokens the model chooses again, and from what.

A prompt that ends inside a word has tokens that no whole text has. So its end is taken off, and the output must spell
those bytes again, the last of them perhaps with a token that goes on past them.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, takewhile

from tokenseam.text.table import TokenTable, text_or_bytes

Encode = Callable[[str], list[int]]

MAX_HEALED_TOKENS = 16
# How many longer tokens are encoded to learn whether a text may be cut at some place inside a token.
_TRIED_TOKENS = 32


@dataclass(frozen=True)
class Healing:
    removed: int
    """How many tokens come off the prompt's end."""
    data: bytes
    """Their bytes."""
    inside: Mapping[int, Collection[int]]
    """By the number of bytes spelled so far, the ids that may come next and end within the prompt."""
    past: Mapping[int, Sequence[int]]
    """Likewise, the ids that spell all the rest and go on."""
    most_tokens: int
    """The longest way to spell the bytes."""


def plan_healing(
    table: TokenTable, encode: Encode, prompt_ids: Sequence[int], stop_ids: Collection[int]
) -> Healing | None:
    """None if no other token could stand at the prompt's end. `encode` takes text in the middle of other text.

    Only cuts that the vocabulary's encoder makes in some longer text are offered. A model that could choose any cut
    would often take a likely first token, such as a lone space, and be left with a spelling that it has never seen.
    """
    barred = table.control_ids.union(stop_ids)
    # The first token stays, since the model needs one to go on from.
    last = prompt_ids[max(1, len(prompt_ids) - MAX_HEALED_TOKENS) :]
    tail = list(takewhile(lambda token: token not in barred and table.bytes_of(token), reversed(last)))[::-1]
    data = b"".join(map(table.bytes_of, tail))
    starts = list(accumulate((len(table.bytes_of(token)) for token in tail), initial=0))

    @cache
    def longer(position: int) -> list[int]:
        return [token for token in _ids_that_extend(table, data[position:]) if token not in barred]

    def spelling(text: bytes) -> list[int] | None:
        ids = encode(decoded) if isinstance(decoded := text_or_bytes(text), str) else []
        return ids if barred.isdisjoint(ids) and b"".join(map(table.bytes_of, ids)) == text else None

    def other_spellings(start: int, end: int) -> Iterator[list[int]]:
        """The bytes from `start` on, with a cut before `end` where a longer token may begin."""
        for cut in range(start + 1, end):
            for token in longer(cut)[:_TRIED_TOKENS]:
                ids = spelling(data[start:cut] + table.bytes_of(token))
                if ids and ids[-1] == token and (rest := spelling(data[cut:])):
                    yield ids[:-1] + rest
                    break

    inside: defaultdict[int, set[int]] = defaultdict(set)
    for token, start, end in zip(tail, starts, starts[1:], strict=False):
        for ids in ([token], *other_spellings(start, end)):
            position = start
            for each in ids:
                inside[position].add(each)
                position += len(table.bytes_of(each))
    past = {position: longer(position) for position in inside}
    first = next((start for start in starts[:-1] if past[start] or len(inside[start]) > 1), None)
    if first is None:
        return None
    most = {len(data): 0}
    for position in sorted(inside, reverse=True):
        most[position] = 1 + max(most[position + len(table.bytes_of(token))] for token in inside[position])
    return Healing(
        len(tail) - starts.index(first),
        data[first:],
        {position - first: ids for position, ids in inside.items() if position >= first},
        {position - first: ids for position, ids in past.items() if position >= first},
        most[first],
    )


def _ids_that_extend(table: TokenTable, data: bytes) -> list[int]:
    """The tokens that begin with `data` and are longer, lowest id first, which tends to be the commonest."""
    ordered, key = _by_bytes(table), table.bytes_of
    start = bisect_left(ordered, data + b"\0", key=key)
    end = bisect_left(ordered, True, start, key=lambda token: not key(token).startswith(data))
    return sorted(ordered[start:end])


@lru_cache(maxsize=4)
def _by_bytes(table: TokenTable) -> list[int]:
    return sorted(range(len(table.token_bytes)), key=table.token_bytes.__getitem__)
