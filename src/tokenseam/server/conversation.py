"""A request's messages as ids. Chats and /tokenize both come here, so the latter shows what the former runs."""

from collections.abc import Sequence

from tokenseam.server.errors import ApiError
from tokenseam.server.schema import Conversation, Message
from tokenseam.text.codec import Codec


def conversation_ids(codec: Codec, messages: Sequence[Message], request: Conversation) -> list[int]:
    continues, variables = request.continue_final_message, dict(request.chat_template_kwargs)
    if continues and request.add_generation_prompt:
        raise ApiError(
            "continue_final_message cannot work with add_generation_prompt: drop one", "add_generation_prompt"
        )
    if "chat_template" in variables:
        message = "a request cannot bring its own template: start the server with --chat-template"
        raise ApiError(message, "chat_template_kwargs")
    if request.reasoning_effort:
        if "reasoning_effort" not in (codec.chat_template or ""):
            raise ApiError("this model's template does not read reasoning_effort: leave it out", "reasoning_effort")
        variables["reasoning_effort"] = request.reasoning_effort
    return codec.encode_chat(
        [{key: value for key, value in message if value is not None or key == "content"} for message in messages],
        request.tools or None,
        request.add_generation_prompt is not False and not continues,
        documents=request.documents,
        continue_final_message=continues,
        template_kwargs=variables or None,
    )
