"""One output of a request. Both engines append to it here, so they treat stops and rewinds alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tokenseam.runtimes.interface import Logprob
from tokenseam.watcher import Verdict, Watcher

W = TypeVar("W", bound=Watcher)


@dataclass(eq=False)
class Completion(Generic[W]):
    """The watcher holds the ids and the finish reason, and enforces the token limit."""

    index: int
    watcher: W
    logprobs: list[Logprob] = field(default_factory=list)
    rewinds: int = 0
    beam_score: float | None = None
    draft_history: Any = None
    """The speculator's record of this output."""

    @property
    def noise_key(self) -> tuple[int, int, int]:
        """Identifies the next draw, so that its random numbers do not depend on batching or speculation."""
        return self.index, len(self.watcher.token_ids), self.rewinds

    def push(self, token: int | None, logprobs: Sequence[Logprob] = ()) -> Verdict:
        """Append an id with its log-probability, if that is wanted. None ends the output, since no id is allowed."""
        if token is None:
            self.watcher.finish()
        verdict = Verdict.STOP if token is None else self.watcher.push(token)
        self.rewinds += verdict is Verdict.REWIND
        self.logprobs += logprobs
        # A banned phrase may have shortened the output.
        del self.logprobs[len(self.watcher.token_ids) :]
        return verdict
