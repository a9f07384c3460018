"""The request bodies: OpenAI's fields, and vLLM's under vLLM's names. `SamplingParams` checks the numbers' ranges."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from tokenseam.params import MAX_OUTPUTS
from tokenseam.server import limits
from tokenseam.server.errors import ApiError

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Batch = Annotated[list[T], Field(fail_fast=True, max_length=limits.MAX_SEQUENCES_PER_REQUEST)]
Object = dict[str, Any]
TopCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Count = Annotated[int, Field(ge=1, le=MAX_OUTPUTS)]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]

_INSTEAD = {
    "chat_template": "start the server with --chat-template",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "truncate_prompt_tokens": "shorten the prompt, for which /tokenize gives the ids",
    **{f"guided_{kind}": f"use structured_outputs.{kind}" for kind in ("json", "regex", "choice", "grammar")},
}


def _expecting(description: str) -> WrapValidator:
    """A validator that gives one error message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            raise ValueError(f"must be {description}") from error

    return WrapValidator(validate)


class StrictFields(BaseModel):
    """A JSON object in which null means unset, and an unknown field that could change the output is refused."""

    model_config = ConfigDict(strict=True, extra="forbid")
    ignored: ClassVar[frozenset[str]] = frozenset()
    """Fields that clients send and that have no bearing on the output."""
    off_values: ClassVar[Mapping[str, Any]] = {}
    """Unsupported fields, each with the value that turns it off. Only that value is accepted."""
    nullable: ClassVar[frozenset[str]] = frozenset()
    """Fields for which null means something other than their default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            if name in known:
                if value is not None or name in cls.nullable:
                    kept[name] = value
            elif value is not None and name not in cls.ignored and value != cls.off_values.get(name):
                close = [] if name in cls.off_values else get_close_matches(name[:100], known, 1, 0.8)
                way_out = _INSTEAD.get(name) or (f"did you mean {close[0]}?" if close else "leave it out")
                raise ApiError(f"the field {name!r} is not supported: {way_out}", name, code="unsupported_parameter")
        return kept


class StreamOptions(StrictFields):
    ignored = frozenset({"include_obfuscation"})
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(StrictFields):
    ignored = frozenset({"name", "description", "strict"})
    definition: Object = Field(alias="schema")


class ResponseFormat(StrictFields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(StrictFields):
    ignored = frozenset({"disable_fallback"})
    off_values = {"disable_any_whitespace": False, "disable_additional_properties": False}
    json_schema: Annotated[Object | str | None, _expecting("a JSON Schema, or its text")] = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class ModelRequest(StrictFields):
    model: str | None = None


class SamplingFields(StrictFields):
    """The fields that `SamplingParams` takes under the same names."""

    n: Count = 1
    min_tokens: int = 0
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int | None = None
    allowed_token_ids: Items[int] | None = None
    stop: Annotated[
        Stop | Annotated[list[Stop], Field(max_length=limits.MAX_STOPS, fail_fast=True)],
        _expecting(f"a string or up to {limits.MAX_STOPS}, each of at most {limits.MAX_STOP_LENGTH} characters"),
    ] = []
    stop_token_ids: Items[int] = Field([], max_length=limits.MAX_STOPS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    bad_words: Items[str] = Field([], max_length=limits.MAX_BAD_WORDS)
    bad_words_ignore_case: bool = False
    bad_words_match_inside: bool = False
    num_beam_groups: int = 1
    diversity_penalty: float = 0.0
    length_penalty: float | None = None
    token_healing: bool = False


class GenerationRequest(SamplingFields, ModelRequest):
    ignored = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    off_values = {"priority": 0, "spaces_between_special_tokens": False, "suffix": ""}
    max_tokens: int | None = None
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float] | None, _expecting("a map of token ids to numbers")
    ] = None
    use_beam_search: bool = False
    best_of: Count | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def width(self) -> int:
        """How many sequences each prompt runs."""
        return max(self.n, self.best_of or 1)


class CompletionRequest(GenerationRequest):
    nullable = frozenset({"max_tokens"})
    prompt: Annotated[
        str | Items[int] | Batch[str] | Batch[Items[int]],
        _expecting(f"text, a list of ids, or a list of up to {limits.MAX_SEQUENCES_PER_REQUEST} of either"),
    ]
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True


class Message(BaseModel):
    """One message of a chat. Unknown keys reach the template too, since some templates read keys of their own."""

    model_config = ConfigDict(strict=True, extra="allow")
    role: str
    content: Annotated[str | Items[Object] | None, _expecting("text, or a list of content parts")] = None
    tool_calls: Items[Object] | None = None


class TemplateFields(StrictFields):
    """What goes into a chat template, besides the messages."""

    tools: Items[Object] = []
    documents: Items[Object] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Object = {}
    reasoning_effort: str | None = None


class ChatRequest(GenerationRequest, TemplateFields):
    off_values = {
        **GenerationRequest.off_values,
        "echo": False,
        "add_special_tokens": False,
        "modalities": ["text"],
        "verbosity": "medium",
    }
    messages: Items[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Object,
        _expecting("none, auto, required, a named function or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class TokenizeRequest(TemplateFields, ModelRequest):
    prompt: str | None = None
    messages: Items[Message] | None = Field(None, min_length=1, max_length=limits.MAX_MESSAGES)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Items[int]
