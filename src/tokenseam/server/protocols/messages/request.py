"""Reads a request to the Messages API as a conversation."""

from typing import Any

from tokenseam.params import StructuredOutputsParams
from tokenseam.reply_fields import tool_call
from tokenseam.server.conversation import Conversation, add_to_reply, function_tool, text_parts
from tokenseam.server.errors import ApiError
from tokenseam.server.protocols.messages.schema import ClientTool, CountRequest, ToolUse
from tokenseam.server.schema import Object

# Claude Code starts its system prompt with such a block. It differs in every request, so no prefix could be reused.
_BILLING_HEADER = "x-anthropic-billing-header:"


def read_conversation(request: CountRequest) -> Conversation:
    messages: list[Object] = []
    _add_system(messages, request.system, "system")
    for index, turn in enumerate(request.messages):
        add = {"system": _add_system, "user": _add_user, "assistant": _add_assistant}[turn.role]
        add(messages, turn.content, f"messages[{index}].content")
    # The types of Anthropic's own tools are like web_search_20250305.
    own = {index: tool for index, tool in enumerate(request.tools) if "_" not in str(tool.get("type"))}
    return Conversation(
        messages=messages,
        tools=[_tool(ClientTool.parsed(tool, f"tools[{index}]")) for index, tool in own.items()],
        has_hosted_tools=len(own) < len(request.tools),
        tool_choice=_tool_choice(request.tool_choice),
        parallel_tool_calls=not request.tool_choice.disable_parallel_tool_use,
        continue_final_message=request.messages[-1].role == "assistant",
        variables=request.chat_template_kwargs,
        thinks=request.thinking.is_on if request.thinking else None,
        effort=request.output_config.effort,
        reasoning_budget=request.thinking.budget_tokens if request.thinking else None,
        not_applied=[name for name in ("context_management", "safeguards") if getattr(request, name)],
    )


def read_format(request: CountRequest) -> StructuredOutputsParams | None:
    if request.output_config.format and request.output_format:
        raise ApiError("output_format is an older name of output_config.format: give one of them", "output_format")
    form = request.output_config.format or request.output_format
    return StructuredOutputsParams(json=form.definition, strict=True) if form else None


def _add_system(messages: list[Object], content: str | list[Object], where: str) -> None:
    parts = [part for part in text_parts(content, where) if not part["text"].startswith(_BILLING_HEADER)]
    if any(part["text"] for part in parts):
        messages.append({"role": "system", "content": parts})


def _add_user(messages: list[Object], content: str | list[Object], where: str) -> None:
    """Each tool's result is a message of its own, and the user's words follow them."""
    words: list[Object] = []
    blocks = text_parts(content, where) if isinstance(content, str) else content
    for index, block in enumerate(blocks):
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                result = text_parts(_with_tool_names(block.get("content") or ""), f"{where}[{index}].content")
                messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case {"type": "text", "text": str(text)}:
                words += text_parts(text, where)
            case _:
                raise _unread(block, f"{where}[{index}]", "text, or a tool_result with a tool_use_id")
    if words or not blocks:
        messages.append({"role": "user", "content": words})


def _add_assistant(messages: list[Object], content: str | list[Object], where: str) -> None:
    add_to_reply(messages)
    for index, block in enumerate(text_parts(content, where) if isinstance(content, str) else content):
        match block:
            case {"type": "text", "text": str(text)}:
                add_to_reply(messages, parts=text_parts(text, where))
            case {"type": "thinking", "thinking": str(thought)}:
                add_to_reply(messages, thought=thought)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                add_to_reply(messages, call=tool_call(call_id, name, arguments))
            case {"type": "redacted_thinking"}:
                pass  # Only Anthropic's models can read it.
            case _:
                raise _unread(block, f"{where}[{index}]", "text, thinking, or a tool_use with an id, name and input")


def _with_tool_names(content: Any) -> Any:
    """A search for tools answers with references to them. The model is shown every tool, so their names will do."""
    if not isinstance(content, list):
        return content
    return [
        {"type": "text", "text": each["tool_name"]} if isinstance(each, dict) and "tool_name" in each else each
        for each in content
    ]


def _unread(block: Object, where: str, wanted: str) -> ApiError:
    return ApiError(f"{where}: this block of type {block.get('type')!r} cannot be read: give {wanted}", where)


def _tool(tool: ClientTool) -> Object:
    examples = {"examples": tool.input_examples} if tool.input_examples else {}
    return function_tool(tool.name, tool.description, tool.input_schema | examples, tool.strict)


def _tool_choice(choice: ToolUse) -> str | Object:
    if (choice.type == "tool") != (choice.name is not None):
        raise ApiError("tool_choice needs both the type tool and a name, or neither", "tool_choice")
    if choice.name is not None:
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type
