"""A request (sampling, beam search or scoring), and the sequences of ids that the scheduler runs for it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from tokenseam.errors import TokenseamError
from tokenseam.runtimes.interface import Cache, Logprob


class Request:
    prompt_tokens: int
    caller: Hashable = None
    """The requests of one caller run in their order, and all of them together get one share of the engine."""
    cache_salt: str | None = None
    """It shares computed work only with requests that have the same salt."""
    done = False
    error: BaseException | None = None

    def abort(self, cause: Exception | None) -> None:
        self.done = True
        self.error = cause or TokenseamError("the engine was interrupted or reset: send the request again")


@dataclass(slots=True, eq=False)
class SequenceState:
    """One sequence of ids. Its request is called back whenever the model has run all of them."""

    request: Request
    ids: list[int]
    data: Any = None
    """Whatever the request attaches to it, such as the output that it belongs to."""
    wants_logits: bool = True
    targets: Sequence[tuple[int, int]] = ()
    """The (position, id) pairs whose log-probability after that position is wanted, in the order of positions."""
    top: int = 0
    wants_prompt_logprobs: bool = False
    """Whether the targets are the sequence's own ids from the second on, which the prefix tree can store."""
    target_logprobs: list[Logprob] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)
    """Speculative ids, which run after the last real one."""
    cache: Cache | None = None
    computed: int = 0
    """How many of the ids the cache holds."""
    num_cached_tokens: int | None = None
    """How many of the ids the prefix tree supplied when the sequence was first admitted."""
    was_preempted: bool = False
    snapshot_at: set[int] = field(default_factory=set)
    """The positions at which the model's state is worth saving."""
    rewinds_to: int | None = None
    """The earliest position to which a banned phrase can rewind it, or None if nothing is banned."""
    replays_to: int = 0
    """The ids before this position have run before, and run again only because no state was saved."""
    shared_to: int = 0
    """How many of its ids were put in the prefix tree while it ran, for sequences that waited for them."""
    parent: Self | None = None
    """A parked sequence that holds the state from which this one will start."""
    waiting_children: int = 0

    @property
    def salt(self) -> str | None:
        return self.request.cache_salt

    @property
    def pending(self) -> int:
        return len(self.ids) - self.computed

    @property
    def max_reusable_prefix(self) -> int:
        """The first position whose output is still wanted. A cached prefix can be reused only up to it."""
        answered = len(self.target_logprobs)
        return self.targets[answered][0] if answered < len(self.targets) else len(self.ids) - 1
