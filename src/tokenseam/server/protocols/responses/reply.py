"""Writes a reply as a response with output items, or as the events that build one."""

import secrets
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from tokenseam.defaults import resolve
from tokenseam.params import StructuredOutputsParams
from tokenseam.server.blocks import BlockResponse, ReplyBlock
from tokenseam.server.conversation import Conversation
from tokenseam.server.errors import ApiError
from tokenseam.server.protocols.errors import openai_error
from tokenseam.server.protocols.responses.request import read_conversation, read_format, read_history
from tokenseam.server.protocols.responses.schema import ResponsesRequest
from tokenseam.server.protocols.responses.store import ResponseStore
from tokenseam.server.protocols.responses.tools import OWN_TYPES, OfferedTool, custom_input, read_tools
from tokenseam.server.response import Event
from tokenseam.server.schema import Object
from tokenseam.server.service import Service

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
# For each type of item: the events that carry its text, the key of the whole text, and their other fields.
_TEXT_EVENTS: dict[str, tuple[str, str, Object]] = {
    "message": ("output_text", "text", {"content_index": 0, "logprobs": []}),
    "reasoning": ("reasoning_text", "text", {"content_index": 0}),
    "function_call": ("function_call_arguments", "arguments", {}),
    "custom_tool_call": ("custom_tool_call_input", "input", {}),
}
_ECHOED_FIELDS = {"instructions", "previous_response_id", "tool_choice", "parallel_tool_calls", "store", "metadata"}


class ItemsResponse(BlockResponse):
    def __init__(self, service: Service, request: ResponsesRequest, store: ResponseStore) -> None:
        super().__init__(service, request)
        self._request, self._store = request, store
        self._id, self._created_at = f"resp_{secrets.token_hex(16)}", int(time.time())
        self._numbers = count()
        self._done: list[Object] = []
        self._open: Object = {}

    def read_request(self) -> tuple[Conversation, StructuredOutputsParams | None]:
        request = self._request
        self._history = read_history(request, self._store)
        functions, self._offered = read_tools(request.tools)
        conversation = read_conversation(request, self._history, functions, self._offered.values())
        return conversation, read_format(request.text.format)

    def finished(self) -> Object:
        assert self.end
        usage = self.usage
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
        }
        if self.end.finish_reason == "length":
            response = self._response("incomplete", usage=counts, incomplete_details={"reason": "max_output_tokens"})
        else:
            response = self._response("completed", usage=counts, completed_at=int(time.time()))
        if self._request.store:
            self._store.add(response, self._history)
        return response

    def opening(self) -> Iterable[Event]:
        return [self._event("created", response=self._response("in_progress")), self.keep_alive()]

    def block_started(self, block: ReplyBlock) -> Iterator[Object]:
        item: Object
        if block.kind == "call":
            tool = self._offered.get(block.name, OfferedTool(block.name))
            item = {"type": "custom_tool_call" if tool.is_custom else "function_call", "call_id": block.call_id}
            item |= {"name": tool.name, _TEXT_EVENTS[item["type"]][1]: ""}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
        elif block.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        else:
            item = {"type": "message", "role": "assistant", "content": []}
        self._open = {"id": f"{_ID_PREFIXES[item['type']]}_{secrets.token_hex(16)}", "status": "in_progress"} | item
        yield self._event("output_item.added", output_index=block.index, item=self._open)
        if block.kind != "call":
            yield self._about(block, "content_part.added", content_index=0, part=_part(block))

    def block_grew(self, block: ReplyBlock, text: str) -> Iterable[Object]:
        # A custom tool's input is inside JSON, so it is sent once it is whole.
        return [] if self._open["type"] == "custom_tool_call" else [self._delta(block, text)]

    def block_ended(self, block: ReplyBlock) -> Iterator[Object]:
        name, key, more = _TEXT_EVENTS[self._open["type"]]
        text = block.text
        if self._open["type"] == "custom_tool_call":
            text = custom_input(text)
            yield self._delta(block, text)
        named = {"name": self._open["name"]} if self._open["type"] == "function_call" else {}
        yield self._about(block, f"{name}.done", **{key: text}, **named, **more)
        if block.kind != "call":
            yield self._about(block, "content_part.done", content_index=0, part=_part(block))
        is_cut = block.is_cut and (block.kind == "call" or bool(self.end and self.end.finish_reason == "length"))
        body = {key: text} if block.kind == "call" else {"content": [_part(block)]}
        self._done.append(self._open | body | {"status": "incomplete" if is_cut else "completed"})
        yield self._event("output_item.done", output_index=block.index, item=self._done[-1])

    def closing(self) -> Iterable[Event]:
        response = self.finished()
        return [self._event(response["status"], response=response)]

    def failing(self, error: ApiError) -> Iterator[Event]:
        body = openai_error(error)
        # The specification puts the error's fields at the top, and OpenAI's own clients look for them under `error`.
        yield body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)}
        failure = {"code": "server_error" if error.status_code >= 500 else "invalid_prompt", "message": error.detail}
        yield self._event("failed", response=self._response("failed", error=failure))

    def keep_alive(self) -> Event:
        """An event and no comment, since Codex CLI times the gaps between events."""
        return self._event("in_progress", response=self._response("in_progress"))

    def _event(self, name: str, /, **fields: Any) -> Object:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields

    def _about(self, block: ReplyBlock, name: str, /, **fields: Any) -> Object:
        return self._event(name, item_id=self._open["id"], output_index=block.index, **fields)

    def _delta(self, block: ReplyBlock, text: str) -> Object:
        name, _, more = _TEXT_EVENTS[self._open["type"]]
        return self._about(block, f"{name}.delta", delta=text, **more)

    def _response(self, status: str, **fields: Any) -> Object:
        request, defaults = self._request, self.service.pipeline.defaults
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            "status": status,
            "output": [*self._done],
            **dict.fromkeys(("usage", "error", "incomplete_details")),
            **request.model_dump(include=_ECHOED_FIELDS),
            "tools": [tool for tool in request.tools if tool["type"] in OWN_TYPES],
            "text": request.text.model_dump(by_alias=True, exclude_none=True),
            "reasoning": {"effort": request.reasoning.effort, "summary": None},
            "max_output_tokens": self.params.max_tokens,
            **{name: resolve(self.params, defaults, name) for name in ("temperature", "top_p")},
            "truncation": "disabled",
            **fields,
        }


def _part(block: ReplyBlock) -> Object:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
