"""Reads a request to the Responses API as a conversation."""

from collections.abc import Iterable, Sequence
from typing import Any

from tokenseam.params import StructuredOutputsParams
from tokenseam.reply_fields import tool_call
from tokenseam.server.conversation import Conversation, add_to_reply, text_parts
from tokenseam.server.errors import ApiError
from tokenseam.server.protocols.responses.schema import ResponsesRequest, TextFormat
from tokenseam.server.protocols.responses.store import ResponseStore
from tokenseam.server.protocols.responses.tools import CUSTOM_KEY, OWN_TYPES, OfferedTool, read_tool_choice, shown_name
from tokenseam.server.schema import Object
from tokenseam.text.replies.switches import thinks_at


def read_history(request: ResponsesRequest, store: ResponseStore) -> list[Object]:
    """The messages of the earlier responses and of the input. Instructions are not among them, nor handed on."""
    messages: list[Object] = []
    if request.previous_response_id is not None:
        messages, output = store.conversation(request.previous_response_id)
        add_to_reply(messages)
        _add_items(messages, output)
    items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    _add_items(messages, store.resolved(items))
    return messages


def read_conversation(
    request: ResponsesRequest, history: list[Object], tools: list[Object], offered: Iterable[OfferedTool]
) -> Conversation:
    if "message.output_text.logprobs" in request.include:
        raise ApiError("this route gives no log-probabilities: use /v1/chat/completions", "include")
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    effort = request.reasoning.effort
    asked = {
        "truncation": request.truncation == "auto",
        "context_management": bool(request.context_management),
        "the Lark grammar of a custom tool": any(tool.has_lark_grammar for tool in offered),
    }
    return Conversation(
        messages=[*system, *history],
        tools=tools,
        has_hosted_tools=any(tool["type"] not in OWN_TYPES for tool in request.tools),
        tool_choice=read_tool_choice(request.tool_choice),
        parallel_tool_calls=request.parallel_tool_calls,
        variables=request.chat_template_kwargs,
        thinks=thinks_at(effort),
        effort=effort,
        not_applied=[name for name, is_asked in asked.items() if is_asked],
    )


def read_format(form: TextFormat) -> StructuredOutputsParams | None:
    if (form.type == "json_schema") != (form.definition is not None):
        raise ApiError("text.format needs both the type json_schema and a schema, or neither", "text.format")
    if form.definition is not None:
        return StructuredOutputsParams(json=form.definition, strict=bool(form.strict))
    return StructuredOutputsParams(json_object=True) if form.type == "json_object" else None


def _add_items(messages: list[Object], items: Sequence[Object]) -> None:
    for index, item in enumerate(items):
        where = f"input[{index}]"
        match item | {"type": item.get("type") or "message"}:
            case {"type": "message", "role": "assistant", "content": content}:
                add_to_reply(messages, parts=text_parts(content, f"{where}.content"))
            case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
                messages.append({"role": role, "content": text_parts(content, f"{where}.content")})
            case {"type": "reasoning"}:
                if thought := _thought(item.get("content") or item.get("summary") or [], where):
                    add_to_reply(messages, thought=thought)
            case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
                add_to_reply(messages, call=tool_call(call_id, shown_name(name, item.get("namespace")), arguments))
            case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": str(text)}:
                call = tool_call(call_id, shown_name(name, item.get("namespace")), {CUSTOM_KEY: text})
                add_to_reply(messages, call=call)
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call_id), "output": out}:
                result = text_parts(out, f"{where}.output")
                messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case {"type": kind}:
                raise ApiError(
                    f"{where}: this item of type {kind!r} cannot be read: give a message with a role and content, "
                    "reasoning, or the call of a function or custom tool or its output, with a call_id",
                    where,
                )


def _thought(parts: Any, where: str) -> str:
    if not (isinstance(parts, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts)):
        raise ApiError(f"{where}: the content and summary of reasoning must be lists of parts with a text", where)
    return "\n\n".join(part["text"] for part in parts)
