"""Ollama's own routes, which show what its OpenAI routes do not: a prompt's text and ids, and a model's settings."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokenseam.audit.corpus import Messages
from tokenseam.audit.probes import Skip
from tokenseam.remote.wire import JsonObject

# Every text holds the empty string, so Ollama stops at its first token and leaves that out.
STOP_AT_ONCE = [""]

Ask = Callable[[str, JsonObject | None], list[JsonObject]]


class Ollama:
    """A malformed answer raises as it is met, so callers use `client.readable`."""

    def __init__(self, ask: Ask, name: str) -> None:
        self._ask, self._name = ask, name
        shown = ask("/api/show", {})[0]
        self.metadata: JsonObject = dict(shown["model_info"])
        """The GGUF file's, less its lists."""
        self.parameters = _parameters(shown.get("parameters") or "")
        self._system, self._messages = shown.get("system"), list(shown.get("messages") or ())

    def token_id(self, name: str) -> int | None:
        token = self.metadata.get(f"tokenizer.ggml.{name}_token_id")
        return token if type(token) is int and token >= 0 else None

    def as_run(self, messages: Messages) -> Messages:
        """The chat with what the Modelfile's SYSTEM and MESSAGE lines put before it."""
        is_due = self._system and messages[0]["role"] != "system"
        return [*([{"role": "system", "content": self._system}] if is_due else []), *self._messages, *messages]

    def complete(self, text: str, max_tokens: int, **options: Any) -> JsonObject:
        """Go on from raw text. A template that adds nothing is used, since `raw` leaves the ids out of the answer."""
        options |= {"num_predict": max_tokens, "temperature": 0, "repeat_penalty": 1}
        # Only the last message is written, since a Modelfile's MESSAGE lines come before the prompt.
        template = '{{ $text := "" }}{{ range .Messages }}{{ $text = .Content }}{{ end }}{{ $text }}'
        return self._ask("/api/generate", {"prompt": text, "template": template, "stream": False, "options": options})[
            0
        ]

    def prompt_ids(self, text: str) -> list[int] | int:
        ids, count = self._read(text)
        if not ids:
            return count
        prefix, suffix = self._added_ids
        return [*prefix, *ids, *suffix]

    def window(self) -> int:
        """The context that the model is loaded with. It is known only while the model is loaded."""
        loaded = {each["name"]: each for each in self._ask("/api/ps", None)[0]["models"]}
        return int(loaded[self._name]["context_length"])

    def _read(self, text: str) -> tuple[list[int], int]:
        """The text's ids, if Ollama shows them, and how many ids it ran."""
        # Ollama's own engine looks for no stop in the last token that the limit allows.
        answer = self.complete(text, 2, stop=STOP_AT_ONCE)
        # `context` holds the ids of the prompt and the reply together.
        ids = () if answer["response"] else answer.get("context") or ()
        return list(map(int, ids)), int(answer["prompt_eval_count"])

    @cached_property
    def _added_ids(self) -> tuple[list[int], list[int]]:
        """`context` lacks the BOS and EOS that the model is given, but the count of a short prompt includes them."""
        ids, count = self._read("a")
        ends = count > len(ids) and bool(self.metadata.get("tokenizer.ggml.add_eos_token"))
        return self._repeated("bos", count - len(ids) - ends), self._repeated("eos", ends)

    def _repeated(self, name: str, times: int) -> list[int]:
        token = self.token_id(name)
        if times and (token is None or times > 1):
            raise Skip(f"Ollama adds other ids to a prompt than the {name.upper()} of its model's metadata")
        return [] if token is None else [token] * times


def _parameters(text: str) -> dict[str, list[Any]]:
    """Each line has a name and a value in Go's syntax, whose strings and numbers Python reads alike."""
    values: dict[str, list[Any]] = {}
    for name, value in re.findall(r"^(\w+) +(.+)$", text, re.MULTILINE):
        with suppress(ValueError, SyntaxError):
            values.setdefault(name, []).append(ast.literal_eval(value))
    return values
