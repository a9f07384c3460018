"""A task is a part of a request that has at most one HTTP call open. The tasks here need only one call each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tokenseam.engine.requests import Request, SequenceState
from tokenseam.engine.sampling import Sampling
from tokenseam.engine.scoring import ScoredItem, Scoring
from tokenseam.remote.wire import JsonObject, ResponseChunk, completion_body
from tokenseam.runtimes.interface import Logprob


class Task(ABC):
    request: Request
    finished = False
    failures = 0
    """Failed calls since it last made progress."""
    pause = 0.0
    """Seconds to wait before the next attempt."""

    @abstractmethod
    def body(self) -> JsonObject | None:
        """The body of the next call, or None if the task is finished without one."""

    @abstractmethod
    def read(self, chunk: ResponseChunk) -> bool:
        """Take a chunk of the response, and return whether to keep reading that response."""


def scoring_body(ids: list[int], start: int) -> JsonObject:
    """Asks for the log-probabilities of `ids[start:]`.

    The last id is forced as the output, so that it is never run. A continuation of one id then needs no prompt
    log-probabilities, for which vLLM would bypass its prefix cache.
    """
    prompt_top = 1 if start < len(ids) - 1 else None
    return completion_body(ids[:-1], 1, Sampling(), allowed=ids[-1:], logprobs=1, prompt_logprobs=prompt_top)


def scored(chunk: ResponseChunk, start: int) -> Sequence[Logprob]:
    return [*chunk.prompt_logprobs[start - 1 :], *chunk.logprobs]


class ScoreTask(Task):
    request: Scoring

    def __init__(self, request: Scoring, item: ScoredItem) -> None:
        self.request, self._item = request, item

    def body(self) -> JsonObject:
        return scoring_body(self._item.ids, self._item.start)

    def read(self, chunk: ResponseChunk) -> bool:
        self._item.add(scored(chunk, self._item.start))
        self.request.finished += 1
        self.finished = True
        return False


class PromptTask(Task):
    """A prompt's own log-probabilities, which vLLM does not stream."""

    def __init__(self, prompt: SequenceState) -> None:
        self.request, self._prompt = prompt.request, prompt

    def body(self) -> JsonObject:
        return completion_body(self._prompt.ids, 1, Sampling(), prompt_logprobs=self._prompt.top)

    def read(self, chunk: ResponseChunk) -> bool:
        self._prompt.target_logprobs += chunk.prompt_logprobs
        self.finished = True
        return False
