"""Turns the fields that all protocols share into `SamplingParams`, and cuts a prompt where a request asks for that."""

from typing import Any

from tokenseam.params import SamplingParams, StructuredOutputsParams
from tokenseam.server.errors import ApiError
from tokenseam.server.schema import GenerationRequest, SamplingFields
from tokenseam.server.service import ServerSettings


def sampling_params(
    request: GenerationRequest, settings: ServerSettings, shape: StructuredOutputsParams | None, **decided: Any
) -> SamplingParams:
    """`shape` is the format that the protocol's own field asks for, and `decided` holds its other options."""
    options = {name: getattr(request, name) for name in SamplingFields.model_fields} | decided
    options |= {name: each for name, each in settings.default_penalties.items() if name not in request.model_fields_set}
    # These three values mean something at llama-server, OpenAI or both, and `SamplingParams` takes none of them.
    options["stop"] = [each for each in ([request.stop] if isinstance(request.stop, str) else request.stop) if each]
    if request.top_p == 0:
        options |= {"top_p": None, "temperature": 0.0}
    limits: list[Any] = [options["max_tokens"], settings.max_output_tokens]
    options["max_tokens"] = min((limit for limit in limits if limit not in (None, -1)), default=None)
    if request.logit_bias:
        options["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
    if request.structured_outputs:
        if shape:
            raise ApiError("a format cannot work with structured_outputs: drop one of them", "structured_outputs")
        shape = StructuredOutputsParams(**request.structured_outputs.model_dump(by_alias=True))
    return SamplingParams(**options, structured_outputs=shape)


def truncated(ids: list[int], request: GenerationRequest, params: SamplingParams, window: int) -> list[int]:
    """What `truncate_prompt_tokens` keeps of a prompt."""
    count = request.truncate_prompt_tokens
    if count is None:
        return ids
    if count == -1:
        fits = params.max_tokens is not None and params.max_tokens < window
        count = window - (params.max_tokens or 0) if fits else max(window - max(params.min_tokens, 1), 1)
    return ids[-count:] if request.truncation_side == "left" else ids[:count]
