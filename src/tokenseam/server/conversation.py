"""Prepares a chat, whichever protocol it came in. So the same chat gets the same ids in all of them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.job import Job
from tokenseam.params import SamplingParams
from tokenseam.pipeline import Pipeline, PromptTooLongError
from tokenseam.reply_fields import ReplyFields
from tokenseam.server.errors import ApiError
from tokenseam.server.limits import MAX_MESSAGES
from tokenseam.server.sampling import truncated
from tokenseam.server.schema import GenerationRequest, Object
from tokenseam.server.service import Service
from tokenseam.text.replies.switches import reasoning_variables

_SYSTEM_ROLES = ("system", "developer")
# Each type of content part that is text, and the key that holds it.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """A chat whose messages and tools are in the form that chat templates take."""

    messages: list[Object]
    tools: list[Object]
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    documents: list[Object] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    thinks: bool | None = None
    effort: str | None = None
    reasoning_budget: int | None = None
    has_hosted_tools: bool = False
    """Whether the request also listed tools that only the protocol's owner can run or describe."""
    not_applied: Sequence[str] = ()
    """What the request asks for and does not get. Agents ask for these by default, so they are not refused."""


def prepare_conversation(
    service: Service, conversation: Conversation, request: GenerationRequest, params: SamplingParams
) -> tuple[Job, ReplyFields]:
    chat, ids = encode_conversation(service, conversation)
    return service.pipeline.prepare_chat(
        chat,
        params,
        prompt_ids=truncated(ids, request, params, service.pipeline.window),
        tool_choice=conversation.tool_choice,
        parallel_tool_calls=conversation.parallel_tool_calls,
        reasoning_budget=conversation.reasoning_budget,
        ends_at_window=True,
    )


def encode_conversation(service: Service, conversation: Conversation) -> tuple[Object, list[int]]:
    """The arguments of `Codec.encode_chat`, and its ids. The routes that count tokens use this too."""
    pipeline = service.pipeline
    _check(pipeline, conversation)
    variables = reasoning_variables(pipeline.codec, conversation.thinks, conversation.effort, conversation.variables)
    chat: Object = {
        "messages": conversation.messages,
        "tools": conversation.tools or None,
        "add_generation_prompt": conversation.add_generation_prompt,
        "documents": conversation.documents,
        "continue_final_message": conversation.continue_final_message,
        "template_kwargs": {**service.settings.template_kwargs, **variables} or None,
    }
    chat, ids = _encode(pipeline, chat)
    if conversation.documents and _ignores_documents(pipeline, chat, ids):
        raise ApiError("this model's template does not show documents: put them in a message", "documents")
    return chat, ids


def _encode(pipeline: Pipeline, chat: Object) -> tuple[Object, list[int]]:
    """Agents put system messages anywhere, and send several user messages in a row. Some templates take neither."""
    try:
        return chat, pipeline.encode_chat(chat)
    except PromptTooLongError:
        raise
    except TokenseamError:
        if (joined := chat | {"messages": _in_strict_order(chat["messages"])}) != chat:
            with suppress(TokenseamError):  # The first error is about the chat as it was sent.
                ids = pipeline.encode_chat(joined)
                pipeline.warn_once(
                    "the chat template refuses a later system message or two user messages in a row, so these are "
                    "joined to the first"
                )
                return joined, ids
        raise


def text_parts(content: Any, where: str) -> list[Object]:
    """Content in any protocol's spelling, as parts that a template takes. `where` is its place in the body."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise ApiError(f"{where}: must be text, or a list of content parts", where)
    parts = []
    for index, part in enumerate(content):
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        if kind not in _TEXT_KEYS or not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
            message = f'{where}[{index}]: the model reads only text, so give parts like {{"type": "text", "text": "…"}}'
            raise ApiError(message, f"{where}[{index}]")
        parts.append({"type": "text", "text": text})
    return parts


def add_to_reply(
    messages: list[Object], *, parts: Sequence[Object] = (), thought: str = "", call: Object | None = None
) -> None:
    """Add to the assistant's message that ends the chat, or start one. Protocols with blocks send a turn in pieces."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant"})
    reply = messages[-1]
    if parts:
        reply.setdefault("content", []).extend(parts)
    if thought:
        # Python extends a string in place if nothing else holds it, so many pieces do not take quadratic time.
        text = reply.pop("reasoning_content", "")
        text += f"\n\n{thought}" if text else thought
        reply["reasoning_content"] = text
    if call:
        reply.setdefault("tool_calls", []).append(call)


def function_tool(name: str, description: str | None, parameters: Object | None, strict: bool | None) -> Object:
    """Templates print a tool as it is, so its keys have the order that models were trained on."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _check(pipeline: Pipeline, conversation: Conversation) -> None:
    if len(conversation.messages) > MAX_MESSAGES:
        raise ApiError(f"the chat has {len(conversation.messages):,} messages, and may have {MAX_MESSAGES:,}")
    if "chat_template" in conversation.variables:
        message = "a request cannot bring its own template: start the server with --chat-template"
        raise ApiError(message, "chat_template_kwargs")
    for name in conversation.not_applied:
        pipeline.warn_once(f"a request sets {name}, which this server does not apply")
    if conversation.has_hosted_tools:
        # Agents list such a tool beside their own in every request. One that lists no other depends on it.
        if not conversation.tools:
            raise ApiError("this server runs no hosted tools, such as web search: give tools of your own", "tools")
        pipeline.warn_once("a request lists hosted tools, such as web search, which the model is not shown")


def _ignores_documents(pipeline: Pipeline, chat: Object, ids: list[int]) -> bool:
    with suppress(TokenseamError):  # A template that fails without the documents does read them.
        return pipeline.encode_chat(chat | {"documents": None}) == ids
    return False


def _in_strict_order(messages: list[Object]) -> list[Object]:
    """The chat with one system message, at its start, and no two user messages in a row."""
    system = [each | {"role": "system"} for each in messages if each["role"] in _SYSTEM_ROLES]
    ordered: list[Object] = []
    for message in (*system, *(each for each in messages if each["role"] not in _SYSTEM_ROLES)):
        if message["role"] not in ("system", "user") or "content" not in message:
            ordered.append(message)
        elif ordered and ordered[-1]["role"] == message["role"] and "content" in ordered[-1]:
            ordered[-1]["content"] += text_parts(message["content"], "content")
        else:
            ordered.append(message | {"content": text_parts(message["content"], "content")})
    return messages if [each["role"] for each in ordered] == [each["role"] for each in messages] else ordered
