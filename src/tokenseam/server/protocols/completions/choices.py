"""What completions and chat completions share: the options for several outputs, and the envelope around choices."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

from tokenseam.params import SamplingParams, StructuredOutputsParams
from tokenseam.results import Output, Result
from tokenseam.server.errors import ApiError
from tokenseam.server.protocols.completions.schema import ChoicesRequest, ResponseFormat
from tokenseam.server.protocols.errors import openai_error
from tokenseam.server.response import Event, GenerationResponse, Usage
from tokenseam.server.sampling import sampling_params
from tokenseam.server.schema import Object
from tokenseam.server.service import Service

_DONE = "data: [DONE]\n\n"


class ChoicesResponse(GenerationResponse):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, request: ChoicesRequest, prompt_count: int) -> None:
        super().__init__(service, request, prompt_count * request.width)
        self._options = request
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.model,
        }

    @abstractmethod
    def fields(self, results: Sequence[Result]) -> Object:
        """The fields of a whole reply that are particular to this route, such as its choices."""

    @abstractmethod
    def chunks(self, result: Result) -> Iterable[Object]:
        """The same fields for each chunk that one streamed result makes."""

    def params(self, **decided: Any) -> SamplingParams:
        """`decided` holds the options whose fields differ between completions and chats."""
        request = self._options
        decided |= request.model_dump(include={"n", "num_beam_groups", "diversity_penalty", "length_penalty"})
        decided["logprob_token_ids"] = request.logprob_token_ids
        if request.use_beam_search:
            decided["num_beams"] = request.width
            if request.width == 1:
                if request.temperature:
                    raise ApiError("beam search does not sample: drop temperature or use_beam_search", "temperature")
                # One beam is greedy decoding, where a length penalty has nothing to rank.
                decided |= {"temperature": 0.0, "length_penalty": None}
        elif request.width > request.n:
            message = "best_of above n works only as the width of use_beam_search: set that, or raise n"
            raise ApiError(message, "best_of")
        shape = _shape(request.response_format) if request.response_format else None
        return sampling_params(request, self.service.settings, shape, **decided)

    def ending(self, output: Output) -> Object:
        """The fields that both kinds of choice end with."""
        fields: Object = {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        return fields | {"token_ids": output.token_ids} if self._options.return_token_ids else fields

    def chunk_usage(self, usage: Usage) -> Object:
        options = self._options.stream_options
        if options.continuous_usage_stats and options.include_usage is not False:
            return {"usage": _usage(usage)}
        return {"usage": None} if options.include_usage else {}

    def whole(self, results: Sequence[Result]) -> Object:
        return self._head | self.fields(results) | {"usage": _usage(self.usage)}

    def events(self, result: Result) -> Iterator[Event]:
        for chunk in self.chunks(result):
            yield self._head | chunk | ({} if "usage" in chunk else self.chunk_usage(self.usage))

    def closing(self) -> Iterator[Event]:
        if self._options.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": _usage(self.usage)}
        yield _DONE

    def failing(self, error: ApiError) -> Iterable[Event]:
        return [openai_error(error), _DONE]


def _shape(form: ResponseFormat) -> StructuredOutputsParams | None:
    if (form.type == "json_schema") != (form.json_schema is not None):
        message = "response_format needs both the type json_schema and a json_schema, or neither"
        raise ApiError(message, "response_format")
    if form.json_schema:
        return StructuredOutputsParams(json=form.json_schema.definition, strict=form.json_schema.strict)
    return StructuredOutputsParams(json_object=True) if form.type == "json_object" else None


def _usage(usage: Usage) -> Object:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
