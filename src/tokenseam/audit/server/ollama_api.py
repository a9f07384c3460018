"""Ollama's own routes, which show what its OpenAI routes do not: a prompt's text and ids, and a model's settings."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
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
        self._edges: tuple[list[int], list[int]] | None = None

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
        answer = self.complete(text, 1, stop=STOP_AT_ONCE)
        if not answer.get("context"):
            return int(answer["prompt_eval_count"])
        prefix, suffix = self._added_ids()
        return [*prefix, *map(int, answer["context"]), *suffix]

    def window(self) -> int:
        """The context that the model is loaded with. It is known only while the model is loaded."""
        loaded = {each["name"]: each for each in self._ask("/api/ps", None)[0]["models"]}
        return int(loaded[self._name]["context_length"])

    def _added_ids(self) -> tuple[list[int], list[int]]:
        """`context` lacks the BOS and EOS that the model is given, but the count of a short prompt includes them."""
        if self._edges is None:
            answer = self.complete("a", 1, stop=STOP_AT_ONCE)
            added = answer["prompt_eval_count"] - len(answer["context"])
            ends = bool(added and self.metadata.get("tokenizer.ggml.add_eos_token"))
            prefix, suffix = [self.token_id("bos")] * (added - ends), [self.token_id("eos")] * ends
            if None in prefix + suffix:
                raise Skip("Ollama adds a BOS or EOS that its model's metadata does not name")
            self._edges = [token or 0 for token in prefix], [token or 0 for token in suffix]
        return self._edges


def _parameters(text: str) -> dict[str, list[Any]]:
    """Each line has a name and a value in Go's syntax, whose strings and numbers Python reads alike."""
    values: dict[str, list[Any]] = {}
    for name, value in re.findall(r"^(\w+) +(.+)$", text, re.MULTILINE):
        with suppress(ValueError, SyntaxError):
            values.setdefault(name, []).append(ast.literal_eval(value))
    return values
