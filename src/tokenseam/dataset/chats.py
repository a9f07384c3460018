"""Turns the forms in which data sets hold a chat into OpenAI's messages."""

import json
from collections.abc import Mapping
from typing import Any

from tokenseam.errors import TokenseamError

ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}


def decoded(value: Any, what: str) -> Any:
    """A list or an object, which a cell of a table holds as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise TokenseamError(f"its {what} are not valid JSON: write them with json.dumps") from error


def chat_messages(value: Any, what: str) -> list[dict[str, Any]]:
    messages = decoded(value, what)
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        raise TokenseamError(f"its {what} must be a list of one or more messages, each an object")
    for number, message in enumerate(messages, 1):
        if (role := message.get("role")) not in ROLES and str(role).strip().lower() in ROLES:
            raise TokenseamError(f"message {number} has the role {role!r}: write it as {role.strip().lower()!r}")
    return [_from_sharegpt(each) if "from" in each and not each.get("role") else each for each in messages]


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    speaker, value = str(turn["from"]).strip().lower(), turn.get("value")
    rest = {key: each for key, each in turn.items() if key not in ("from", "value")}
    if speaker == "function_call":
        calls = decoded(value, "function calls")
        listed = calls if isinstance(calls, list) else [calls]
        return rest | {"role": "assistant", "tool_calls": [{"type": "function", "function": each} for each in listed]}
    return rest | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value}


def alpaca_messages(question: str, answer: str | None, history: Any) -> list[dict[str, Any]]:
    pairs = decoded(history, "history's turns") or []
    if not (isinstance(pairs, list) and all(isinstance(each, list) and len(each) == 2 for each in pairs)):
        raise TokenseamError("its history must be a list of pairs, each a question and its answer")
    texts = [*(text for pair in pairs for text in pair), question, *([] if answer is None else [answer])]
    return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]


def tool_list(value: Any) -> list[dict[str, Any]] | None:
    """ShareGPT lists bare functions, where templates expect each inside a tool."""
    tools = decoded(value, "tools") or []
    if not (isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
        raise TokenseamError("its tools must be a list of objects")
    return [each if "type" in each else {"type": "function", "function": each} for each in tools] or None


def text_of(message: Mapping[str, Any]) -> str:
    """The words of a message whose content may be absent, or given in parts."""
    content = message.get("content") or ""
    if isinstance(content, list):
        return "\n".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content)
