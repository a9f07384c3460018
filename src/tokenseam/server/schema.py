"""What the bodies of all protocols share. `SamplingParams` checks the numbers' ranges."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from tokenseam.server import limits
from tokenseam.server.errors import ApiError, invalid_field

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Object = dict[str, Any]

_INSTEAD = {
    "chat_template": "start the server with --chat-template",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "conversation": "use previous_response_id",
    "top_logprobs": "use /v1/chat/completions",
    **{f"guided_{kind}": f"use structured_outputs.{kind}" for kind in ("json", "regex", "choice", "grammar")},
}


def expecting(description: str) -> WrapValidator:
    """A validator that gives one error message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            raise ValueError(f"must be {description}") from error

    return WrapValidator(validate)


_Stop = Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[
    _Stop | Annotated[list[_Stop], Field(max_length=limits.MAX_STOPS, fail_fast=True)],
    expecting(f"a string or up to {limits.MAX_STOPS}, each of at most {limits.MAX_STOP_LENGTH} characters"),
]


class StrictFields(BaseModel):
    """A JSON object in which null means unset, and an unknown field that could change the output is refused."""

    model_config = ConfigDict(strict=True, extra="forbid")
    ignored: ClassVar[frozenset[str]] = frozenset()
    """Fields that clients send and that have no bearing on the output."""
    off_values: ClassVar[Mapping[str, Any]] = {}
    """Unsupported fields, each with the value that turns it off. Only that value is accepted."""
    nullable: ClassVar[frozenset[str]] = frozenset()
    """Fields for which null means something other than their default."""
    synonyms: ClassVar[Mapping[str, str]] = {}
    """Other servers' names for a field."""

    @classmethod
    def parsed(cls, given: Any, where: str) -> Self:
        """For an entry of a list whose entries are of many types. `where` is its place in the body."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise invalid_field(where, error.errors()[0]) from error

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            if name in known:
                if value is not None or (name in cls.nullable and name not in kept):
                    kept[name] = value
            elif value is not None and (own := cls.synonyms.get(name)):
                if given.get(own) not in (None, value):
                    raise ApiError(f"{name} and {own} differ: give one of them", name)
                kept[own] = value
            elif value is not None and name not in cls.ignored and value != cls.off_values.get(name):
                close = [] if name in cls.off_values else get_close_matches(name[:100], known, 1, 0.8)
                way_out = _INSTEAD.get(name) or (f"did you mean {close[0]}?" if close else "leave it out")
                raise ApiError(f"the field {name!r} is not supported: {way_out}", name, code="unsupported_parameter")
        return kept


class StructuredOutputs(StrictFields):
    ignored = frozenset({"disable_fallback"})
    off_values = {"disable_any_whitespace": False, "disable_additional_properties": False}
    json_schema: Annotated[Object | str | None, expecting("a JSON Schema, or its text")] = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class ModelRequest(StrictFields):
    model: str | None = None


class Thinking(StrictFields):
    """Anthropic's switch for reasoning, which chat clients send too."""

    ignored = frozenset({"display", "clear_thinking"})
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"


class SamplingFields(StrictFields):
    """The fields that `SamplingParams` takes under the same names."""

    max_tokens: int | None = None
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
    stop: Stops = []
    stop_token_ids: Items[int] = Field([], max_length=limits.MAX_STOPS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    bad_words: Items[str] = Field([], max_length=limits.MAX_BAD_WORDS)
    bad_words_ignore_case: bool = False
    bad_words_match_inside: bool = False
    token_healing: bool = False
    cache_salt: str | None = None


class GenerationRequest(SamplingFields, ModelRequest):
    """What a request that generates may hold in any protocol."""

    ignored = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id", "verbosity"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
        # Hints for llama-server and Ollama.
        | {"cache_prompt", "id_slot", "timings_per_token", "return_progress", "keep_alive"}
    )
    off_values = {
        "priority": 0,
        "spaces_between_special_tokens": False,
        "suffix": "",
        "n": 1,
        "typical_p": 1,
        "mirostat": 0,
        "dry_multiplier": 0,
        "xtc_probability": 0,
        "dynatemp_range": 0,
    }
    synonyms = {"repeat_penalty": "repetition_penalty"}
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float] | None, expecting("a map of token ids to numbers")
    ] = None
    structured_outputs: StructuredOutputs | None = None
    truncate_prompt_tokens: Annotated[
        Literal[-1] | Annotated[int, Field(ge=1)] | None, expecting("a number of tokens, or -1 for as many as fit")
    ] = None
    truncation_side: Literal["left", "right"] = "left"
    stream: bool = False
