"""A request's parts, each of which has at most one HTTP request open. Here are those that need a single one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tokenseam.engine.remote.wire import Object, Piece, completion_body
from tokenseam.engine.requests import Request, Track
from tokenseam.engine.sampling import Sampling
from tokenseam.engine.scoring import Scored, Scoring
from tokenseam.runtimes.interface import Logprob


class Task(ABC):
    request: Request
    finished = False
    failures = 0
    """Since it last made progress."""
    pause = 0.0
    """Before the next attempt."""

    @abstractmethod
    def body(self) -> Object | None:
        """What to ask next, or None if that turns out to be nothing."""

    @abstractmethod
    def read(self, piece: Piece) -> bool:
        """Take news of the last body, and say whether the rest of that answer is of use."""


def scoring_body(ids: list[int], start: int) -> Object:
    """Asks for the log-probabilities of `ids[start:]`.

    The last id is forced as the output, so that it is never run. A continuation of one id then needs no prompt
    log-probabilities, for which vLLM would bypass its prefix cache.
    """
    prompt_top = 1 if start < len(ids) - 1 else None
    return completion_body(ids[:-1], 1, Sampling(), allowed=ids[-1:], logprobs=1, prompt_logprobs=prompt_top)


def scored(piece: Piece, start: int) -> Sequence[Logprob]:
    return [*piece.prompt_logprobs[start - 1 :], *piece.logprobs]


class ScoreTask(Task):
    request: Scoring

    def __init__(self, request: Scoring, item: Scored) -> None:
        self.request, self._item = request, item

    def body(self) -> Object:
        return scoring_body(self._item.ids, self._item.start)

    def read(self, piece: Piece) -> bool:
        logprobs = scored(piece, self._item.start)
        self._item.logprob = sum(each.value for each in logprobs)
        self._item.is_greedy = all(each.is_greedy for each in logprobs)
        self.request.finished += 1
        self.finished = True
        return False


class PromptTask(Task):
    """A prompt's own log-probabilities, which vLLM does not stream."""

    def __init__(self, prompt: Track) -> None:
        self.request, self._prompt = prompt.request, prompt

    def body(self) -> Object:
        return completion_body(self._prompt.ids, 1, Sampling(), prompt_logprobs=self._prompt.top)

    def read(self, piece: Piece) -> bool:
        self._prompt.answers += piece.prompt_logprobs
        self.finished = True
        return False
