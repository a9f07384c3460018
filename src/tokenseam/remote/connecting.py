"""Connects to servers, and probes each for the right vocabulary and for exact handling of ids."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import httpx

from tokenseam.engine.sampling import Sampling
from tokenseam.errors import TokenseamError
from tokenseam.params import check_number
from tokenseam.remote.engine import RemoteEngine, Server
from tokenseam.remote.tasks import scored, scoring_body
from tokenseam.remote.transport import KEY_VARIABLE, Transport
from tokenseam.remote.wire import (
    COMPLETIONS,
    JsonObject,
    RefusedError,
    ResponseChunk,
    ResponseReader,
    ServerError,
    TransientError,
    completion_body,
    expecting,
)

TIMEOUT_SECONDS = 300
_IDS_PER_REQUEST = 16_384
# Far above the noise of 16-bit arithmetic, and far below what forcing an unlikely id does to its log-probability.
_LOGPROB_TOLERANCE = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExpectedModel:
    """The model that each server must have."""

    name: str
    vocab_size: int
    plain: Mapping[int, str]
    """The text to which a server must decode each id. It is only compared, and never encoded."""
    special: Mapping[int, str]
    """The same for ids that a server may also hide."""
    is_adapter: bool = False
    """An adapter must be served under its name, because its base model would pass every probe."""


def connect(
    urls: str,
    expected: ExpectedModel,
    *,
    served_name: str | None,
    timeout: float | None,
    max_model_len: int | None,
    max_calls: int,
) -> tuple[RemoteEngine, int]:
    """The engine and its window."""
    if timeout is not None:
        check_number("backend_timeout, in seconds,", timeout, Real, 0.001, 86_400)
    if max_model_len is not None:
        check_number("max_model_len", max_model_len, Integral, 2)
    bases = dict.fromkeys(map(base_url, re.findall(r"[^,\s]+", urls)))
    transport = Transport(float(timeout or TIMEOUT_SECONDS))
    try:
        servers = [_open(transport, url, expected, served_name) for url in bases]
        window = _window(servers, max_model_len)
    except BaseException:
        transport.close()
        raise
    return RemoteEngine(transport, servers, expected.vocab_size, max_calls), window


def base_url(text: str) -> str:
    """The URL without its /v1 path. No error quotes `text`, in case it holds an API key."""
    if any(mark in text for mark in "@?#"):
        raise TokenseamError(f"a server's URL cannot hold a user, a query or a fragment: put a key in {KEY_VARIABLE}")
    wrong = TokenseamError("a server's URL must be like http://host:8000")
    try:
        url = httpx.URL(text)
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) <= 65_535:
            raise wrong
    except (httpx.InvalidURL, UnicodeError):
        raise wrong from None
    return re.sub(r"/v1(/chat/completions|/completions|/models)?$", "", str(url).rstrip("/"))


def _window(servers: Sequence[Server], max_model_len: int | None) -> int:
    """Scoring predicts one id beyond the window, and a server counts that id against its own."""
    shortest = min(servers, key=lambda server: server.window)
    most = shortest.window - 1
    if max_model_len is not None and max_model_len > most:
        raise TokenseamError(
            f"max_model_len must be below the {shortest.window} tokens of {shortest.url}, which needs one to spare: "
            f"give at most {most}, or leave it out"
        )
    return most if max_model_len is None else int(max_model_len)


def _open(transport: Transport, url: str, expected: ExpectedModel, served_name: str | None) -> Server:
    try:
        server = _find_model(transport, url, expected, served_name)
        probe = _Probe(transport, server, expected)
        probe.check_vocabulary()
        try:
            probe.check_generation(with_bias=True)
        except RefusedError as error:
            # vLLM refuses logit_bias while it speculates.
            probe.check_generation(with_bias=False)
            server.bias_fault = f"{url} {error}"
            log.warning("%s takes no logit_bias, so bans and grammars will need more requests.", url)
        try:
            probe.check_logprobs()
        except TransientError:
            raise
        except ServerError as error:
            server.logprobs_fault = f"{url} {error}"
    except ServerError as error:
        raise TokenseamError(f"{url} {error}") from None
    log.info("%s runs %s, with a window of %d tokens.", url, server.model, server.window)
    return server


def _find_model(transport: Transport, url: str, expected: ExpectedModel, served_name: str | None) -> Server:
    (listing,) = transport.fetch(url, "/v1/models")
    with expecting("a list of models"):
        cards = {str(card["id"]): card for card in listing["data"]}
        model = served_name or (next(iter(cards)) if len(cards) == 1 and not expected.is_adapter else expected.name)
        if model not in cards:
            raise ServerError(f"serves {list(cards)[:20]}, and not {model!r}: name one of them as backend_model")
        # vLLM states an adapter's window under its base model.
        window = cards[model].get("max_model_len") or cards.get(cards[model].get("parent"), {}).get("max_model_len")
    if type(window) is not int or window < 2:
        raise ServerError("states no max_model_len in /v1/models: give the URL of vLLM or tokenseam")
    return Server(url, model, window, is_tokenseam=cards[model].get("owned_by") == "tokenseam")


class _Probe:
    def __init__(self, transport: Transport, server: Server, expected: ExpectedModel) -> None:
        self._transport, self._server, self._expected = transport, server, expected
        plain = list(expected.plain)
        self._one, self._other = plain[len(plain) // 2], plain[-1]
        # The prompt lacks BOS, to expose a server that adds one. It has the highest id, which a smaller model refuses.
        self._prompt = [self._one, max([*plain, *expected.special]), self._one]

    def check_vocabulary(self) -> None:
        """Compares only decoding. How a server encodes text does not matter, and vLLM's way differs from the files'."""
        plain, special = self._expected.plain, self._expected.special
        ids = list(plain)
        for start in range(0, len(ids), _IDS_PER_REQUEST):
            self._compare(ids[start : start + _IDS_PER_REQUEST], plain)
        if special and self._spelling(list(special)) != "":
            self._compare(list(special), special)

    def check_generation(self, with_bias: bool) -> None:
        pair = [self._one, self._other]
        for forbidden, wanted in (pair, pair[::-1]):
            allowed, bias = (pair, {forbidden: -100}) if with_bias else ([wanted], None)
            body = completion_body(self._prompt, 2, Sampling(), allowed=allowed, bias=bias, stream=True)
            events, chunks = self._complete(body)
            ids = [token for chunk in chunks for token in chunk.ids]
            if not ids:
                raise ServerError("does not stream generated ids: use one that knows return_token_ids, as vLLM does")
            if not any("prompt_tokens" in (event.get("usage") or ()) for event in events):
                raise ServerError("does not say how many prompt ids it ran: use a server that reports usage")
            if ids != [wanted, wanted]:
                raise ServerError("ignores logit_bias or max_tokens: use a server that keeps to them")

    def check_logprobs(self) -> None:
        """Scores one id twice, as a forced output and inside a longer prompt, and checks that the results agree."""
        ids, start = [*self._prompt, self._other], len(self._prompt)
        forced, echoed = (
            scored(self._complete(scoring_body(each, start))[1][0], start)[0] for each in (ids, [*ids, self._one])
        )
        if abs(forced.value - echoed.value) > _LOGPROB_TOLERANCE:
            raise ServerError(
                "reports log-probabilities that are not the model's own: start vLLM with --logprobs-mode raw_logprobs"
            )

    def _complete(self, body: JsonObject) -> tuple[list[JsonObject], list[ResponseChunk]]:
        events = self._transport.fetch(self._server.url, COMPLETIONS, body | {"model": self._server.model})
        return events, list(map(ResponseReader(body, self._expected.vocab_size).read, events))

    def _compare(self, ids: list[int], spellings: Mapping[int, str]) -> None:
        """Ignores whitespace, since decoders add and drop it between tokens."""
        theirs = self._spelling(ids)
        if theirs is not None and "".join(theirs.split()) == "".join("".join(map(spellings.__getitem__, ids)).split()):
            return
        if len(ids) == 1:
            said = "unknown" if not theirs else repr(theirs[:80])
            raise ServerError(
                f"has another vocabulary than {self._expected.name}: id {ids[0]} is {said} there and "
                f"{spellings[ids[0]]!r} here. Name the model that it serves"
            )
        # A decoder may change tokens where they meet, so only a difference in a single id counts. Bisect to find one.
        self._compare(ids[: len(ids) // 2], spellings)
        self._compare(ids[len(ids) // 2 :], spellings)

    def _spelling(self, ids: list[int]) -> str | None:
        try:
            (answer,) = self._transport.fetch(
                self._server.url, "/detokenize", {"model": self._server.model, "tokens": ids}
            )
        except RefusedError:
            return None
        with expecting("a prompt at /detokenize"):
            return str(answer["prompt"])
