"""The client for the server under check. It sends one small, harmless request at a time."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import Messages
from tokenseam.audit.probes import Abort, Skip
from tokenseam.audit.server.ollama_api import Ollama
from tokenseam.remote.connecting import base_url
from tokenseam.remote.transport import Transport, UnreachableError
from tokenseam.remote.wire import COMPLETIONS, JsonObject, RefusedError, ServerError, TransientError, expecting

TIMEOUT_SECONDS = 120
CHAT = "/v1/chat/completions"
_OTHER_ENGINES = ("vllm", "llamacpp", "tokenseam")

Prompt = str | list[int] | list[str] | Messages


class Refused(Skip):
    """The server rejected the request, which for some probes is the right answer."""


class Failed(Skip):
    """The server answered with a 5xx, or closed the connection."""


@dataclass(frozen=True)
class ServerReply:
    """A whole answer, or a stream put together. What the server leaves out is None."""

    texts: list[str]
    """The text of each choice. The other fields describe the first choice."""
    finish_reason: str | None
    ids: list[int] | None
    prompt_ids: list[int] | None
    count: int | None
    prompt_count: int | None
    logprobs: JsonObject | None

    @property
    def text(self) -> str:
        return self.texts[0]

    def prompt(self) -> list[int] | int:
        if not (seen := self.prompt_ids or self.prompt_count):
            raise Skip("the server shows neither a prompt's ids nor how many they are")
        return seen


class CheckedServer:
    def __init__(self, transport: Transport, url: str, model: CheckedModel, name: str | None) -> None:
        self._transport, self.url, self.model = transport, url, model
        with readable("a list of models"):
            # Ollama lists no models as null, and each of its names has a tag, which users leave out.
            cards = {str(card["id"]): card for card in self.ask("/v1/models")[0]["data"] or ()}
            self._name: str = name or (next(iter(cards)) if len(cards) == 1 else model.name)
            if self._name not in cards and f"{self._name}:latest" in cards:
                self._name += ":latest"
            if self._name not in cards:
                served = list(cards)[:20]
                raise Abort(f"{url} serves {served}, and not {self._name!r}: name one of them with --server-model")
            self.card: JsonObject = cards[self._name]
        self.engine = str(self.card.get("owned_by"))
        self.ollama = None if self.engine in _OTHER_ENGINES else self._find_ollama()
        if self.ollama:
            self.engine = "ollama"
        self.obeys_bias: bool | None = None
        """Whether logit_bias works. The first probe that forces a token finds out."""

    def advice(self, other: str, **by_engine: str) -> str:
        """The advice for this server's engine, `vllm`, `llamacpp` or `ollama`, or else `other`."""
        return by_engine.get(self.engine, other)

    def ask(self, path: str, body: JsonObject | None = None) -> list[JsonObject]:
        """The response, or each event of a stream. It retries once, in case an idle connection was closed."""
        body = None if body is None else {"model": self._name, **body}
        for is_last in (False, True):
            news: list[Any] = []
            start = time.monotonic()
            self._transport.send(self.url, path, body, news.append).result()
            *events, error = news
            if error is None:
                return events
            if isinstance(error, UnreachableError):
                raise Abort(f"{self.url} {error}")
            if time.monotonic() - start >= TIMEOUT_SECONDS:
                raise Abort(f"{self.url} gave no answer in {TIMEOUT_SECONDS} s: check its load")
            if is_last or not isinstance(error, TransientError):
                break
        if isinstance(error, RefusedError):
            raise Refused(f"the server {error}")
        if not isinstance(error, ServerError):
            raise error
        # Drop the advice that ends most of the transport's messages, since it is meant for --backend.
        cause = str(error) if "API key" in str(error) else str(error).rpartition(": ")[0]
        raise (Failed if isinstance(error, TransientError) else Skip)(f"the server {cause}")

    def generate(self, prompt: Prompt, max_tokens: int, **options: Any) -> ServerReply:
        """A greedy completion, or a chat's reply."""
        is_chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
        body = {"messages" if is_chat else "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, **options}
        events = self.ask(CHAT if is_chat else COMPLETIONS, body | self._id_options)
        with readable("a completion"):
            return _reply(events)

    def prompt_ids(self, prompt: str | Messages) -> list[int] | int:
        """What the server runs for a prompt: its ids, or only how many they are."""
        if self.ollama:
            return self._ollama_prompt_ids(self.ollama, prompt)
        if isinstance(prompt, str) and self._tokenize_field:
            return self._tokenize(prompt, self._tokenize_field)
        seen = self.generate(prompt, 1).prompt()
        if isinstance(seen, int) and not isinstance(prompt, str) and self._tokenize_field:
            ids = self._tokenize_chat(prompt)
            # /tokenize may differ from the route that generates, so its ids are trusted only if the count matches.
            if ids and len(ids) == seen:
                return ids
        return seen

    def _find_ollama(self) -> Ollama | None:
        """Ollama's list of models does not say that it is Ollama's."""
        with suppress(Skip), readable("Ollama's settings"):
            if self.ask("/api/version")[0]["version"]:
                return Ollama(self.ask, self._name)
        return None

    def _ollama_prompt_ids(self, ollama: Ollama, prompt: str | Messages) -> list[int] | int:
        with readable("a prompt"):
            if isinstance(prompt, str):
                return ollama.prompt_ids(prompt)
            # An older Ollama ignores the last field, and then tells only the count.
            events = self.ask(CHAT, {"messages": prompt, "max_tokens": 1, "_debug_render_only": True})
            text = events[0].get("_debug_info", {}).get("rendered_template")
            return ollama.prompt_ids(text) if text else _reply(events).prompt()

    @cached_property
    def _id_options(self) -> JsonObject:
        option = {"return_token_ids": True}
        try:
            self.ask(COMPLETIONS, {"prompt": "a", "max_tokens": 1, **option})
        except Skip:
            return {}
        return option

    @cached_property
    def _tokenize_field(self) -> str | None:
        """The name of /tokenize's text field: `prompt` in vLLM, `content` in llama-server. None without the route."""
        for field in ("prompt", "content"):
            try:
                if self._tokenize("a", field):
                    return field
            except Skip:
                continue
        return None

    def _tokenize(self, text: str, field: str) -> list[int]:
        events = self.ask("/tokenize", {field: text} | ({"add_special": True} if field == "content" else {}))
        with readable("a list of ids"):
            return _ids(events[0]["tokens"]) or []

    def _tokenize_chat(self, messages: Messages) -> list[int] | None:
        try:
            with readable("a chat's prompt"):
                if self._tokenize_field == "prompt":
                    return _ids(self.ask("/tokenize", {"messages": messages})[0]["tokens"])
                return self._tokenize(self.ask("/apply-template", {"messages": messages})[0]["prompt"], "content")
        except Skip:
            return None


@contextmanager
def open_server(address: str, model: CheckedModel, name: str | None) -> Iterator[CheckedServer]:
    url, transport = base_url(address), Transport(TIMEOUT_SECONDS)
    try:
        try:
            server = CheckedServer(transport, url, model, name)
        except Skip as error:
            way_out = "" if "API key" in str(error) else ": give the URL of a running OpenAI-compatible server"
            raise Abort(f"at {url}, {error}{way_out}") from None
        yield server
    finally:
        transport.close()


def readable(what: str) -> AbstractContextManager[None]:
    """Skip the probe if the block finds that the response has another shape."""
    return expecting(what, lambda cause: Skip(f"the server {cause}"))


def _reply(events: list[JsonObject]) -> ServerReply:
    texts: dict[int, str] = {}
    first: JsonObject = {}
    ids: list[int] = []
    usage: JsonObject = {}
    for event in events:
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            index, said = choice.get("index") or 0, choice.get("message") or choice.get("delta") or {}
            # A reasoning model's first words are reported apart from its answer.
            parts = (choice.get("text"), said.get("reasoning_content") or said.get("reasoning"), said.get("content"))
            texts[index] = texts.get(index, "") + "".join(filter(None, parts))
            if index == 0:
                first |= {key: value for key, value in choice.items() if value is not None}
                ids += _ids(choice.get("token_ids")) or []
    counts = [usage.get(name) for name in ("completion_tokens", "prompt_tokens")]
    count, prompt_count = (None if each is None else int(each) for each in counts)
    return ServerReply(
        [texts[index] for index in range(max(len(texts), 1))],
        first.get("finish_reason"),
        ids if "token_ids" in first else None,
        _ids(first.get("prompt_token_ids") or events[0].get("prompt_token_ids")),
        count,
        prompt_count,
        first.get("logprobs"),
    )


def _ids(value: Any) -> list[int] | None:
    if value is not None and not (isinstance(value, list) and all(type(each) is int and each >= 0 for each in value)):
        raise ValueError("these are not ids")
    return value
