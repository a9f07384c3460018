"""Writes a reply as Anthropic's message, or as the events that build one."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress

from pydantic_core import from_json

from tokenseam.params import StructuredOutputsParams
from tokenseam.server.blocks import BlockResponse, ReplyBlock
from tokenseam.server.conversation import Conversation
from tokenseam.server.errors import ApiError
from tokenseam.server.json_text import to_json
from tokenseam.server.protocols.errors import anthropic_error
from tokenseam.server.protocols.messages.request import read_conversation, read_format
from tokenseam.server.protocols.messages.schema import MessagesRequest
from tokenseam.server.response import Event
from tokenseam.server.schema import Object
from tokenseam.server.service import Service
from tokenseam.text.chat import broken_arguments

# Some clients do not send a thinking block back unless it has a signature. No signature is checked.
_SIGNATURE = "unsigned"
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageResponse(BlockResponse):
    def __init__(self, service: Service, request: MessagesRequest) -> None:
        super().__init__(service, request)
        self._request, self._id = request, f"msg_{secrets.token_hex(16)}"

    def read_request(self) -> tuple[Conversation, StructuredOutputsParams | None]:
        return read_conversation(self._request), read_format(self._request)

    def finished(self) -> Object:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": list(map(_content_block, self.blocks))} | self._stop() | {"usage": self._usage()}

    def opening(self) -> Iterable[Event]:
        return [{"type": "message_start", "message": self.finished()}]

    def block_started(self, block: ReplyBlock) -> Iterable[Object]:
        empty = _content_block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": empty}]

    def block_grew(self, block: ReplyBlock, text: str) -> Iterable[Object]:
        kind, key = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}]

    def block_ended(self, block: ReplyBlock) -> Iterator[Object]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> Iterable[Event]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def failing(self, error: ApiError) -> Iterable[Event]:
        return [anthropic_error(error)]

    def keep_alive(self) -> Event:
        return {"type": "ping"}

    def _stop(self) -> Object:
        if (end := self.end) is None:
            return {"stop_reason": None, "stop_sequence": None}
        if end.stop_reason in self.params.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_reason}
        has_called = not end.is_cut and any(block.kind == "call" for block in self.blocks)
        reason = "max_tokens" if end.finish_reason == "length" else "tool_use" if has_called else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Object:
        usage = self.usage
        # Anthropic counts cached tokens apart from the input, and clients add the two.
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _content_block(block: ReplyBlock) -> Object:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _input(block: ReplyBlock) -> Object:
    """A call's input must be an object. Of one that was cut off it is the finished values, as in a client's stream."""
    with suppress(ValueError):
        value = from_json(block.text or "{}", allow_partial=block.is_cut)
        to_json(value)  # It refuses numbers that are not finite.
        if isinstance(value, dict):
            return value
    return {broken_arguments.KEY: block.text}
