"""What the scheduler runs. A request (sampling, beam search, scoring) is one or more tracks of ids."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenseam.runtimes.interface import Cache, Logits, Logprob

if TYPE_CHECKING:
    from tokenseam.engine.scheduler import Scheduler


@dataclass(slots=True, eq=False)
class Track:
    """One sequence of ids. Its request hears of it whenever all of them have been run."""

    request: Request
    ids: list[int]
    state: Any = None
    """The request's own."""
    wants_logits: bool = True
    targets: Sequence[tuple[int, int]] = ()
    """The (position, id) pairs whose log-probability after that position is wanted, in the order of positions."""
    top: int = 0
    targets_own_ids: bool = False
    """Whether the targets are the track's own ids from the second on, which the prefix tree can store."""
    answers: list[Logprob] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)
    """Guesses at the next ids, run after the last one."""
    cache: Cache | None = None
    computed: int = 0
    """How many of the ids the cache holds."""
    reused: int | None = None
    """How many of them the prefix tree supplied when the track was first admitted."""
    keep: set[int] = field(default_factory=set)
    """The positions at which a state is worth keeping."""
    rewinds_to: int | None = None
    """The earliest position to which a ban can take it back, if one can."""
    replays_to: int = 0
    """The ids before this position have been run before, and run again only for want of a state."""
    parent: Track | None = None
    """A parked track that holds the state from which this one will start."""
    waiting_children: int = 0

    @property
    def pending(self) -> int:
        return len(self.ids) - self.computed

    @property
    def first_wanted(self) -> int:
        """The first position whose output is still wanted. A cached prefix counts only up to it."""
        return self.targets[len(self.answers)][0] if len(self.answers) < len(self.targets) else len(self.ids) - 1


class Request(ABC):
    done = False
    error: BaseException | None = None

    @abstractmethod
    def start(self, scheduler: Scheduler) -> None:
        """Queue the first tracks."""

    @abstractmethod
    def advance(self, track: Track, logits: Logits, scheduler: Scheduler) -> None:
        """Extend, branch, park or retire a track. `logits` has a row for its last id and for each drafted one."""


@dataclass
class Stats:
    steps: int = 0
    computed_tokens: int = 0
    """Run through the model, drafted and recomputed ones included."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of the prompt tokens that came from the prefix cache."""
    generated_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    replayed_tokens: int = 0
    """Those of the computed tokens that were cached, but after the last position at which the model could resume."""
