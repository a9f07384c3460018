"""Turns the fields of an HTTP request into what the pipeline takes: a chat's arguments, and `SamplingParams`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.params import SamplingParams, StructuredOutputsParams
from tokenseam.pipeline import Pipeline
from tokenseam.server.errors import ApiError
from tokenseam.server.schema import GenerationRequest, Message, Object, SamplingFields, TemplateFields


def chat_arguments(pipeline: Pipeline, messages: Sequence[Message], request: TemplateFields) -> Object:
    """The arguments of `Codec.encode_chat`. /tokenize uses them too, so it shows the ids that generation runs."""
    template, variables = pipeline.codec.chat_template, dict(request.chat_template_kwargs)
    if request.continue_final_message and request.add_generation_prompt:
        message = "continue_final_message cannot work with add_generation_prompt: drop one"
        raise ApiError(message, "add_generation_prompt")
    if "chat_template" in variables:
        message = "a request cannot bring its own template: start the server with --chat-template"
        raise ApiError(message, "chat_template_kwargs")
    if request.reasoning_effort:
        if template and "reasoning_effort" not in template:
            raise ApiError("this model's template does not read reasoning_effort: leave it out", "reasoning_effort")
        variables["reasoning_effort"] = request.reasoning_effort
    chat = {
        "messages": [message.model_dump(exclude_none=True) for message in messages],
        "tools": request.tools or None,
        "add_generation_prompt": request.add_generation_prompt is not False,
        "documents": request.documents,
        "continue_final_message": request.continue_final_message,
        "template_kwargs": variables or None,
    }
    if request.documents:
        ids = pipeline.encode_chat(chat)
        with suppress(TokenseamError):  # A template that fails without the documents does read them.
            if ids == pipeline.encode_chat(chat | {"documents": None}):
                raise ApiError("this model's template does not show documents: put them in a message", "documents")
    return chat


def sampling_params(request: GenerationRequest, **decided: Any) -> SamplingParams:
    """`decided` holds the options whose fields differ between completions and chats."""
    options = {name: getattr(request, name) for name in SamplingFields.model_fields}
    if request.logit_bias:
        options["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
    if request.use_beam_search:
        options["num_beams"] = request.width
        if request.width == 1:
            if request.temperature:
                raise ApiError("beam search does not sample: drop temperature or use_beam_search", "temperature")
            # One beam is greedy decoding, where a length penalty has nothing to rank.
            options |= {"temperature": 0.0, "length_penalty": None}
    elif request.width > request.n:
        raise ApiError("best_of above n works only as the width of use_beam_search: set that, or raise n", "best_of")
    return SamplingParams(**options, **decided, structured_outputs=_structure(request))


def _structure(request: GenerationRequest) -> StructuredOutputsParams | None:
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
