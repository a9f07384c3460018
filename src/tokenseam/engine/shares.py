"""Fair shares: how callers divide the tokens of a step, and whose sequences give way when room runs out."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence

from tokenseam.engine.requests import SequenceState

# How long a step should take while a caller waits for its end.
SHORT_STEP_SECONDS = 0.25
# A smaller step spends most of its time on reading the weights, so it would cost throughput and save little time.
MIN_SHORT_STEP_TOKENS = 32
# The part of its share that a prompt keeps beside shorter ones, so that a flow of them cannot hold it up for ever.
KEPT_PART_OF_SHARE = 0.25


class CallerQueue:
    """One caller's sequences. They start and run in their order."""

    def __init__(self, turn: int) -> None:
        self.turn = turn
        """Its place in the line of callers. The lowest is the first."""
        self.running: dict[SequenceState, None] = {}
        self.has_cancelled = False
        self._waiting: deque[SequenceState] = deque()

    @property
    def waiting(self) -> deque[SequenceState]:
        # Cancelled requests are removed here, so that cancelling many takes one pass over the queue.
        if self.has_cancelled:
            self._waiting = deque(seq for seq in self._waiting if not seq.request.done)
            self.has_cancelled = False
        return self._waiting


class StepSizer:
    """Learns how many tokens make a short step on this model and machine."""

    def __init__(self, full_step: int) -> None:
        self.full_step = full_step
        self._short_step = MIN_SHORT_STEP_TOKENS

    def record(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_SHORT_STEP_TOKENS and seconds > 0:
            fitting = min(max(tokens * SHORT_STEP_SECONDS / seconds, MIN_SHORT_STEP_TOKENS), self.full_step)
            self._short_step = round((self._short_step + fitting) / 2)

    def size(self, callers: int, least_pending: int) -> int:
        """Enough for the caller with the least to do to finish it, in equal shares, and no less than a short step.

        Each caller's first token comes on top of a short step, or many streams would leave a prompt nothing.
        """
        return min(max(callers * least_pending, callers + self._short_step), self.full_step)


def divide_step(groups: Sequence[Sequence[CallerQueue]], budget: int, serve: Callable[[CallerQueue, int], int]) -> int:
    """Give each group an equal share for each of its callers. This and `serve` return the tokens that are left.

    The least busy group comes first, so what it leaves goes to those that can use it. Within a group, earlier callers
    take what they need: prompts that run one after another get their first tokens sooner than those that run together.
    """
    callers = sum(map(len, groups))
    for group in filter(None, groups):
        left = share = -(-budget * len(group) // callers)
        kept = max(int(share / len(group) * KEPT_PART_OF_SHARE), 1)
        for number, queue in enumerate(group, 1):
            offered = max(left - kept * (len(group) - number), min(left, 1))
            left -= offered - serve(queue, offered)
        budget, callers = budget - (share - left), callers - len(group)
    return budget


def first_to_give_way(queues: Iterable[CallerQueue]) -> SequenceState:
    """The youngest sequence of the caller that runs the most. Among equals, the last in line gives way."""
    return next(reversed(max(queues, key=lambda queue: (len(queue.running), queue.turn)).running))


def displaceable(queues: Collection[CallerQueue], claimant: CallerQueue) -> Sequence[SequenceState]:
    """The sequences that must make room for one more of the claimant's, in the order in which they do.

    A caller keeps as many as the claimant will then have. It loses its last one only to a caller that is ahead in line
    and runs nothing, so that the first in line is never kept out by those that overtook it.
    """
    ranked = []
    for queue in queues:
        kept = 0 if not claimant.running and queue.turn > claimant.turn else len(claimant.running) + 1
        if len(queue.running) > kept:
            ranked += [(rank, queue.turn, seq) for rank, seq in enumerate(queue.running) if rank >= kept]
    return [seq for _, _, seq in sorted(ranked, reverse=True)]
