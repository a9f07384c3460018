"""The body of /v1/responses."""

from typing import Annotated, Literal

from pydantic import Field

from tokenseam.server.schema import GenerationRequest, Items, Object, StrictFields, expecting
from tokenseam.text.replies.switches import Effort


class NamedTool(StrictFields):
    ignored = frozenset({"type", "defer_loading", "allowed_callers", "output_schema"})
    off_values = {"async": False}
    name: str
    description: str | None = None


class FunctionTool(NamedTool):
    parameters: Object | None = None
    strict: bool | None = None


class CustomFormat(StrictFields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(NamedTool):
    format: CustomFormat = CustomFormat()


class ToolNamespace(NamedTool):
    tools: Items[Object]


class TextFormat(StrictFields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    definition: Object | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(StrictFields):
    ignored = frozenset({"verbosity"})
    format: TextFormat = TextFormat()


class ReasoningOptions(StrictFields):
    ignored = frozenset({"summary", "generate_summary", "context", "mode"})
    effort: Effort | None = None


class ResponsesRequest(GenerationRequest):
    ignored = GenerationRequest.ignored | {
        *("stream_options", "client_metadata", "access_programs", "storage_routing"),
        "max_tool_calls",  # It limits only hosted tools.
    }
    off_values = {**GenerationRequest.off_values, "background": False, "top_logprobs": 0}
    input: Annotated[str | Items[Object], expecting("text, or a list of items")] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    max_tokens: int | None = Field(None, alias="max_output_tokens")
    tools: Items[Object] = []
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Object, expecting("none, auto, required, a named tool or allowed_tools")
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[str] = []
    store: bool = True
    metadata: dict[str, str] = {}
    chat_template_kwargs: Object = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Items[Object] = []
