"""The bodies of completions and chat completions: OpenAI's fields, and vLLM's under vLLM's names."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from tokenseam.params import MAX_OUTPUTS
from tokenseam.server import limits
from tokenseam.server.schema import GenerationRequest, Items, Object, StrictFields, T, Thinking, expecting
from tokenseam.text.replies.switches import Effort

Batch = Annotated[list[T], Field(fail_fast=True, max_length=limits.MAX_SEQUENCES_PER_REQUEST)]
TopCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Count = Annotated[int, Field(ge=1, le=MAX_OUTPUTS)]


class StreamOptions(StrictFields):
    ignored = frozenset({"include_obfuscation"})
    include_usage: bool | None = None
    continuous_usage_stats: bool = False


class JsonSchema(StrictFields):
    ignored = frozenset({"name", "description"})
    definition: Object = Field(alias="schema")
    strict: bool = False


class ResponseFormat(StrictFields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChoicesRequest(GenerationRequest):
    synonyms = {**GenerationRequest.synonyms, "n_predict": "max_tokens"}
    n: Count = 1
    use_beam_search: bool = False
    best_of: Count | None = None
    num_beam_groups: int = 1
    diversity_penalty: float = 0.0
    length_penalty: float | None = None
    response_format: ResponseFormat | None = None
    prompt_logprobs: TopCount | None = None
    logprob_token_ids: Items[int] | None = Field(None, max_length=limits.MAX_TOP_LOGPROBS)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def width(self) -> int:
        """How many sequences each prompt runs."""
        return max(self.n, self.best_of or 1)


class CompletionRequest(ChoicesRequest):
    nullable = frozenset({"max_tokens"})
    prompt: Annotated[
        str | Items[int] | Batch[str] | Batch[Items[int]],
        expecting(f"text, a list of ids, or a list of up to {limits.MAX_SEQUENCES_PER_REQUEST} of either"),
    ]
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True


class Message(BaseModel):
    """One message of a chat. Unknown keys reach the template too, since some templates read keys of their own."""

    model_config = ConfigDict(strict=True, extra="allow")
    role: str
    content: Annotated[str | Items[Object] | None, expecting("text, or a list of content parts")] = None
    tool_calls: Items[Object] | None = None


class ChatReasoning(StrictFields):
    """OpenRouter's form of `reasoning_effort`."""

    ignored = frozenset({"summary"})
    off_values = {"exclude": False}
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = Field(default=None, ge=0)


class TemplateFields(StrictFields):
    """What goes into a chat template, besides the messages."""

    tools: Items[Object] = []
    documents: Items[Object] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Object = {}
    reasoning_effort: str | None = None
    reasoning: ChatReasoning | None = None
    thinking: Thinking | None = None


class ChatRequest(ChoicesRequest, TemplateFields):
    off_values = {
        **ChoicesRequest.off_values,
        "echo": False,
        "add_special_tokens": False,
        "modalities": ["text"],
    }
    messages: Items[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Object,
        expecting("none, auto, required, a named function or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
