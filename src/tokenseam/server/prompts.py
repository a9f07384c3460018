"""A request's messages as ids. /tokenize comes here too, so it shows what generation runs."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from tokenseam.errors import TokenseamError
from tokenseam.pipeline import Pipeline
from tokenseam.server.errors import ApiError
from tokenseam.server.schema import Message, TemplateFields


def conversation_ids(pipeline: Pipeline, messages: Sequence[Message], request: TemplateFields) -> list[int]:
    codec = pipeline.codec
    chat = [message.model_dump(exclude_none=True) for message in messages]
    # A template may write any of this, not only the messages' content.
    given = [chat, request.tools, request.documents, request.chat_template_kwargs, request.reasoning_effort]
    pipeline.check_text_size(len(json.dumps(given, ensure_ascii=False)))
    continues, variables = request.continue_final_message, dict(request.chat_template_kwargs)
    if continues and request.add_generation_prompt:
        raise ApiError(
            "continue_final_message cannot work with add_generation_prompt: drop one", "add_generation_prompt"
        )
    if "chat_template" in variables:
        message = "a request cannot bring its own template: start the server with --chat-template"
        raise ApiError(message, "chat_template_kwargs")
    if request.reasoning_effort:
        if codec.chat_template and "reasoning_effort" not in codec.chat_template:
            raise ApiError("this model's template does not read reasoning_effort: leave it out", "reasoning_effort")
        variables["reasoning_effort"] = request.reasoning_effort
    encode = partial(
        codec.encode_chat,
        chat,
        request.tools or None,
        request.add_generation_prompt is not False,
        continue_final_message=continues,
        template_kwargs=variables or None,
    )
    ids = encode(documents=request.documents)
    with suppress(TokenseamError):  # A template that fails without the documents does read them.
        if request.documents and ids == encode():
            raise ApiError("this model's template does not show documents: put them in a message", "documents")
    return ids
