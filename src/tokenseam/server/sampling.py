"""Turns a request's fields into `SamplingParams`."""

from typing import Any

from tokenseam.params import SamplingParams, StructuredOutputsParams
from tokenseam.server.errors import ApiError
from tokenseam.server.schema import GenerationRequest, SamplingFields


def sampling_params(request: GenerationRequest, **decided: Any) -> SamplingParams:
    """`decided` holds the options that completions and chats spell differently."""
    options = {name: getattr(request, name) for name in SamplingFields.model_fields}
    if request.logit_bias:
        options["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
    if request.use_beam_search:
        options["num_beams"] = request.width
        if request.width == 1:
            if request.temperature:
                raise ApiError("beam search does not sample: drop temperature or use_beam_search", "temperature")
            # One beam is greedy decoding, with no rival whose length could matter.
            options |= {"temperature": 0.0, "length_penalty": None}
    elif request.width > request.n:
        raise ApiError("best_of above n works only as the width of use_beam_search: set that, or raise n", "best_of")
    return SamplingParams(**options, **decided)


def requested_structure(request: GenerationRequest) -> StructuredOutputsParams | None:
    form = request.response_format
    if form and (form.type == "json_schema") != (form.json_schema is not None):
        raise ApiError(
            "response_format needs both the type json_schema and a json_schema, or neither", "response_format"
        )
    if form is None or form.type == "text":
        shape = request.structured_outputs
        return StructuredOutputsParams(**shape.model_dump(by_alias=True)) if shape else None
    if request.structured_outputs:
        raise ApiError("response_format cannot work with structured_outputs: drop one of them", "response_format")
    if form.json_schema:
        return StructuredOutputsParams(json=form.json_schema.definition)
    return StructuredOutputsParams(json_object=True)
