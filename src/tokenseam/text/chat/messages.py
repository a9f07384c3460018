"""A caller's chat, checked and copied into the plain data that a template may see."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, time
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.text.chat import broken_arguments

MAX_DEPTH = 64
MAX_SIZE = 16_000_000
"""A chat's largest size in characters. Each value counts for at least `_VALUE_SIZE`."""
_VALUE_SIZE = 64
_LISTS = (list, tuple)

Message = dict[str, Any]

_RESERVED = ("messages", "tools", "documents", "add_generation_prompt", "continue_final_message")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    """Content is a string or absent, and a tool call's arguments are an object."""
    tools: list[dict[str, Any]] | None
    documents: list[dict[str, Any]] | None
    add_generation_prompt: bool
    continue_final_message: bool
    variables: dict[str, Any]
    now: datetime
    part_lines: Mapping[int, list[int]] = field(default_factory=dict)
    """For each message that came as several text parts, by its index, how many lines of the content each part has."""
    roles_in_parts: Sequence[str] = ()
    """The roles whose parts the template gets as a list."""


def read_chat(
    messages: object,
    tools: object = None,
    add_generation_prompt: object = True,
    documents: object = None,
    continue_final_message: object = False,
    template_kwargs: object = None,
) -> Chat:
    if not isinstance(template_kwargs, Mapping | None):
        raise TokenseamError("the template's kwargs must be an object of names and values")
    if isinstance(add_generation_prompt, str) or isinstance(continue_final_message, str):
        raise TokenseamError("add_generation_prompt and continue_final_message are true or false: drop the quotes")
    variables = dict(template_kwargs or {})
    now = _datetime(variables.pop("now", None))
    if taken := [name for name in _RESERVED if name in variables]:
        raise TokenseamError(f"'{taken[0]}' cannot be among the template's kwargs: pass it as its own argument")
    copy = _Copier().copy
    listed = _objects("messages", copy(messages))
    if not listed:
        raise TokenseamError("a chat needs at least one message")
    checked = [_message(f"message {number}", message, copy) for number, message in enumerate(listed, 1)]
    if continue_final_message and checked[-1].get("tool_calls"):
        raise TokenseamError("a message with tool calls cannot be continued: end the chat with plain content")
    return Chat(
        checked,
        _objects("tools", copy(tools)),
        _objects("documents", copy(documents)),
        bool(add_generation_prompt and not continue_final_message),
        bool(continue_final_message),
        copy(variables),
        now,
        {
            index: [part["text"].count("\n") + 1 for part in message["content"]]
            for index, message in enumerate(listed)
            if isinstance(message.get("content"), list) and len(message["content"]) > 1
        },
    )


def checked_text(text: object, what: str = "the text") -> str:
    if not isinstance(text, str):
        raise TokenseamError(f"{what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"U+{ord(text[error.start]):04X}"
        raise TokenseamError(f"{what} holds the lone surrogate {half}: give valid Unicode") from error
    return text


def with_functions(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    """The message with `change` applied to the name and arguments of each of its tool calls."""
    if "tool_calls" not in message:
        return message
    calls = message["tool_calls"]
    return message | {
        "tool_calls": [
            call | {"function": change(call["function"])} if "function" in call else change(call) for call in calls
        ]
    }


class _Copier:
    def __init__(self) -> None:
        self._size = 0

    def copy(self, value: Any, depth: int = 0) -> Any:
        self._size += max(len(value), _VALUE_SIZE) if isinstance(value, str) else _VALUE_SIZE
        if self._size > MAX_SIZE:
            raise TokenseamError(f"the chat is larger than {MAX_SIZE:,} characters: shorten it")
        if depth > MAX_DEPTH:
            raise TokenseamError(f"the chat nests deeper than {MAX_DEPTH} levels: flatten its tools or arguments")
        if isinstance(value, str):
            return value if type(value) is str and value.isascii() else checked_text(str.__str__(value), "the chat")
        if value is None or type(value) in (bool, int, float):
            return value
        if isinstance(value, _LISTS):
            return [self.copy(item, depth + 1) for item in value]
        if type(value) is dict and set(map(type, value)) <= {str} and "".join(value).isascii():
            self._size += max(_VALUE_SIZE * len(value), sum(map(len, value)))
            return {key: self.copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {self.copy(key): self.copy(item, depth + 1) for key, item in value.items()}
        if not isinstance(value, type) and hasattr(value, "model_dump"):  # A reply from the OpenAI client, passed back.
            return self.copy(value.model_dump(), depth + 1)
        raise TokenseamError(f"the chat holds a {type(value).__name__} that JSON could not hold: give plain data")


def _objects(what: str, value: Any) -> list[dict[str, Any]] | None:
    if value is not None and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise TokenseamError(f"{what} must be a list of objects")
    return value or None


def _message(what: str, given: Message, copy: Callable[[Any], Any]) -> Message:
    # Most messages are only a role and its words.
    if len(given) == 2 and type(given.get("content")) is type(given.get("role")) is str and given["role"]:
        return given
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise TokenseamError(f"{what} needs a role, such as system, user, assistant or tool")
    if "function_call" in message and not message.get("tool_calls"):
        raise TokenseamError(f"{what} has a function_call, which templates do not read: give it in tool_calls")
    if not _objects(f"the tool_calls of {what}", message.get("tool_calls")):
        message.pop("tool_calls", None)
    if "content" in message:
        message["content"] = _content(what, message["content"])
    elif "tool_calls" not in message:
        if message["role"] != "assistant":
            raise TokenseamError(f"{what} has no content: give it a string")
        message["content"] = _content(what, message.get("refusal", ""))
    # Templates read a turn's reasoning under any of these names.
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message |= {key: reasoning[0] for key in REASONING_KEYS if key not in message}
    return with_functions(message, lambda function: _function(what, function, copy))


def _content(what: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        texts = [
            part.get("text") if isinstance(part, dict) and part.get("type") == "text" else None for part in content
        ]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    raise TokenseamError(f'the content of {what} must be a string, or parts like {{"type": "text", "text": "..."}}')


def _function(what: str, function: Any, copy: Callable[[Any], Any]) -> dict[str, Any]:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise TokenseamError(f"a tool call in {what} needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parsed_arguments(arguments, copy)
    if not isinstance(arguments, dict):
        raise TokenseamError(
            f"the arguments of a tool call in {what} must be a JSON object, or a string that holds one"
        )
    return function | {"arguments": arguments}


def _parsed_arguments(text: str, copy: Callable[[Any], Any]) -> dict[str, Any] | None:
    """A client may send back whatever a reply held as arguments, which is any text that starts as an object does."""
    if not text.lstrip().startswith("{"):
        return None if text.strip() else {}
    for parse in (json.loads, broken_arguments.completed):
        with suppress(ValueError, RecursionError, TokenseamError):
            return dict(copy(parse(text)))
    return dict(copy({broken_arguments.KEY: text}))


def _datetime(now: Any) -> datetime:
    if now is None:
        return datetime.now()
    if isinstance(now, date):
        return now if isinstance(now, datetime) else datetime.combine(now, time())
    try:
        return datetime.fromisoformat(now)
    except (TypeError, ValueError) as error:
        raise TokenseamError("'now' among the template's kwargs must be a date, such as 2025-01-31") from error
