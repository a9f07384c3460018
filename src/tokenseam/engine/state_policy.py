"""Where a sequence's state is worth keeping, for models that cannot resume at every position."""

from collections.abc import Collection, Iterable

from tokenseam.engine.prefix_tree import shared_length
from tokenseam.engine.requests import SequenceState

# States nearer to one another than this save too little to pay for a slot.
MIN_GAP = 8
# A long chat keeps the end of its first message, which other chats may share, and of its last few.
LAST_MESSAGES = 3
# A template's generation prompt is taken to be no longer than this.
GENERATION_PROMPT = 16
# A ban seldom withdraws more tokens than this, and replaying a few beside the next one costs next to nothing.
REWIND_TOKENS = 12
REWIND_STRIDE = 4


def message_ends(prompt: list[int], markers: Collection[int], is_chat: bool) -> list[int]:
    """Where a prompt's messages end, judged by its markers. A chat's next turn can resume at one of these."""
    ends = [0]
    for position, token in enumerate(prompt, 1):
        if token in markers and position - ends[-1] >= MIN_GAP:
            ends.append(position)
    if is_chat and len(prompt) - ends[-1] > 2 * GENERATION_PROMPT:
        ends.append(len(prompt) - GENERATION_PROMPT)
    return ends[1:2] + ends[2:][-LAST_MESSAGES:]


def branch_points(seq: SequenceState, first: int, last: int, others: Iterable[SequenceState]) -> set[int]:
    """The positions from `first` to `last` at which other sequences diverge from this one."""
    points = set()
    start = seq.ids[:first]
    for other in others:
        if other.ids[first - 1 : first] == start[-1:] and other.ids[:first] == start and other.salt == seq.salt:
            shared = first + shared_length(seq.ids[first : last + 1], other.ids[first : last + 1])
            points.add(min(shared, other.max_reusable_prefix))
    return {point for point in points if first <= point <= last}


def rewind_points(seq: SequenceState) -> range:
    """The recent positions of an output, newest first."""
    if seq.rewinds_to is None:
        return range(0)
    newest = len(seq.ids) // REWIND_STRIDE * REWIND_STRIDE
    return range(newest, max(len(seq.ids) - REWIND_TOKENS - REWIND_STRIDE, seq.rewinds_to), -REWIND_STRIDE)
