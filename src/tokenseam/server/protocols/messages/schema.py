"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tokenseam.server.limits import MAX_MESSAGES
from tokenseam.server.schema import (
    GenerationRequest,
    Items,
    ModelRequest,
    Object,
    Stops,
    StrictFields,
    Thinking,
    expecting,
)
from tokenseam.text.replies.switches import Effort

Blocks = Annotated[str | Items[Object], expecting("text, or a list of content blocks")]


class Turn(StrictFields):
    ignored = frozenset({"cache_control", "output_config"})
    role: Literal["user", "assistant", "system"]
    content: Blocks


class ClientTool(StrictFields):
    ignored = frozenset({"cache_control", "defer_loading", "eager_input_streaming", "allowed_callers"})
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Object
    input_examples: Items[Object] = []
    strict: bool | None = None


class ToolUse(StrictFields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(StrictFields):
    type: Literal["json_schema"]
    definition: Object = Field(alias="schema")


class OutputConfig(StrictFields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountRequest(ModelRequest):
    """The fields that make the prompt."""

    ignored = frozenset({"cache_control", "diagnostics", "inference_geo", "speed"} | {"metadata", "max_tokens"})
    off_values = {"mcp_servers": []}
    messages: Items[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Blocks = ""
    tools: Items[Object] = []
    tool_choice: ToolUse = ToolUse()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: Object = {}
    context_management: Object = {}
    safeguards: Any = None


class MessagesRequest(GenerationRequest, CountRequest):
    ignored = GenerationRequest.ignored | CountRequest.ignored
    off_values = {**GenerationRequest.off_values, **CountRequest.off_values}
    max_tokens: int
    stop: Stops = Field([], alias="stop_sequences")
