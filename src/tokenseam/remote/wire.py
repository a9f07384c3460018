"""What is sent to /v1/completions, and what is read from its answers: ids and numbers, never the text."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tokenseam.engine.sampling import Sampling
from tokenseam.runtimes.interface import Logprob

JsonObject = dict[str, Any]

COMPLETIONS = "/v1/completions"
# Stop ids only spare the server work, since the watcher ends the output. So a longer list can be cut.
_MAX_STOP_IDS = 64


class ServerError(ConnectionError):
    """A failure of the server. The message is worded to follow the server's URL."""


class TransientError(ServerError):
    """A failure that is worth a retry."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RefusedError(ServerError):
    """The server rejected the request as invalid."""


class ResponseChunk(NamedTuple):
    """A whole answer, or one event of a stream."""

    ids: list[int]
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]
    """From the prompt's second id on."""
    is_last: bool
    cached_tokens: int


def completion_body(
    prompt: list[int],
    max_tokens: int,
    sampling: Sampling,
    *,
    bias: Mapping[int, float] | None = None,
    allowed: Sequence[int] | None = None,
    stop_ids: Collection[int] = (),
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
    stream: bool = False,
) -> JsonObject:
    """Every field that bears on the output is named, since a server fills the others from its own configs."""
    return {
        "prompt": prompt,
        "add_special_tokens": False,
        "n": 1,
        "max_tokens": int(max_tokens),
        "min_tokens": 0,
        # vLLM takes a signed 64-bit number.
        "seed": (sampling.seed + 2**63) % 2**64 - 2**63,
        "temperature": float(sampling.temperature),
        "top_k": int(sampling.top_k) or -1,
        "top_p": float(sampling.top_p),
        "min_p": float(sampling.min_p),
        "repetition_penalty": float(sampling.repetition_penalty),
        "presence_penalty": float(sampling.presence_penalty),
        "frequency_penalty": float(sampling.frequency_penalty),
        # vLLM lacks this option, so it is applied on our side.
        "no_repeat_ngram_size": 0,
        "logit_bias": {str(token): value for token, value in bias.items()} if bias else None,
        "allowed_token_ids": allowed,
        "stop": [],
        "stop_token_ids": sorted(stop_ids)[:_MAX_STOP_IDS],
        "ignore_eos": True,
        "echo": False,
        "logprobs": None if logprobs is None else int(logprobs),
        "prompt_logprobs": None if prompt_logprobs is None else int(prompt_logprobs),
        "return_token_ids": True,
        # Tokens that hold parts of characters can have the same text, so they are named by id.
        "return_tokens_as_token_ids": True,
        "stream": stream,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True} if stream else None,
    }


class ResponseReader:
    """Parses the response to one request body, and checks that the server did what was asked."""

    def __init__(self, body: JsonObject, vocab_size: int) -> None:
        self._body, self._vocab_size = body, vocab_size
        self._count = 0

    def read(self, event: JsonObject) -> ResponseChunk:
        with expecting("a completion"):
            return self._read(event)

    def _read(self, event: JsonObject) -> ResponseChunk:
        prompt, top, prompt_top = self._body["prompt"], self._body["logprobs"], self._body["prompt_logprobs"]
        usage = event.get("usage") or {}
        # The event that holds only the usage has no choice.
        choice = event["choices"][0] if event["choices"] else {"token_ids": []}
        ran = choice.get("prompt_token_ids") or prompt
        if ran != prompt or usage.get("prompt_tokens", len(prompt)) != len(prompt):
            raise ServerError("adds to a prompt of ids, or changes it: use a server that runs ids as they are")
        if (reason := choice.get("finish_reason")) not in (None, "stop", "length"):
            raise TransientError("gave up on a request")

        ids = choice.get("token_ids")
        if ids is None and (choice.get("text") or not self._count):
            raise ServerError("does not return generated ids: use one that knows return_token_ids, as vLLM does")
        ids = ids or []
        self._count += len(ids)
        if usage.get("completion_tokens", self._count) != self._count or (reason and not self._count):
            raise ServerError("leaves out some of the ids that it generates: use a server that returns them all")
        if not all(type(token) is int and 0 <= token < self._vocab_size for token in ids):
            raise ServerError("wrote an id outside the vocabulary: name the model that it serves")
        if (allowed := self._body["allowed_token_ids"]) and not set(ids).issubset(allowed):
            raise ServerError("ignores allowed_token_ids: use a server that keeps to them")
        if not self._body["stream"] and len(ids) != self._body["max_tokens"]:
            raise ServerError("does not write as many ids as max_tokens asks for: use a server that does")

        logprobs = [] if top is None or not ids else _output_logprobs(ids, choice.get("logprobs"), top)
        of_prompt = [] if prompt_top is None else _prompt_logprobs(prompt, choice.get("prompt_logprobs"), prompt_top)
        cached = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        return ResponseChunk(ids, logprobs, of_prompt, reason is not None or not self._body["stream"], cached)


def _wrong_server(cause: str) -> ServerError:
    return ServerError(f"{cause}: give the URL of vLLM or tokenseam")


@contextmanager
def expecting(what: str, failure: Callable[[str], Exception] = _wrong_server) -> Iterator[None]:
    """Turns the errors of parsing a malformed response into one that says what was expected."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise failure(f"answered with something other than {what}") from error


def _output_logprobs(ids: list[int], given: JsonObject | None, top: int) -> list[Logprob]:
    if not given or len(given["token_logprobs"]) != len(ids):
        raise ServerError("does not return a log-probability for each id: use a server that does")
    found = []
    for token, value, named in zip(ids, given["token_logprobs"], given["top_logprobs"], strict=True):
        if not all(name.startswith("token_id:") for name in named or ()):
            raise ServerError("does not name log-probabilities by id: use one that knows return_tokens_as_token_ids")
        values = {int(name.removeprefix("token_id:")): float(each) for name, each in (named or {}).items()}
        found.append(_logprob(token, values | {token: float(value)}, top))
    return found


def _prompt_logprobs(prompt: list[int], given: list[JsonObject] | None, top: int) -> list[Logprob]:
    if not given or len(given) != len(prompt) or not all(given[1:]):
        raise ServerError("does not return prompt log-probabilities: use one that knows prompt_logprobs, as vLLM does")
    return [
        _logprob(token, {int(other): float(each["logprob"]) for other, each in entry.items()}, top)
        for token, entry in zip(prompt[1:], given[1:], strict=True)
    ]


def _logprob(token: int, values: dict[int, float], top: int) -> Logprob:
    if not all(value < float("inf") for value in values.values()):
        raise ServerError("returned a log-probability that is not a number: check its weights and its precision")
    best = sorted(values.items(), key=lambda pair: (-pair[1], pair[0]))
    return Logprob(values[token], best[0][0] == token, tuple(best[:top]))
