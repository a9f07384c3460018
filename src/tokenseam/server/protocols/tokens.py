"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from pydantic import Field

from tokenseam.pipeline import Pipeline
from tokenseam.server.conversation import encode_conversation
from tokenseam.server.errors import ApiError
from tokenseam.server.limits import MAX_MESSAGES
from tokenseam.server.protocols.completions.chat import conversation_of
from tokenseam.server.protocols.completions.logprobs import spelling
from tokenseam.server.protocols.completions.schema import Message, TemplateFields
from tokenseam.server.schema import Items, ModelRequest, Object
from tokenseam.server.service import Service


class TokenizeRequest(TemplateFields, ModelRequest):
    prompt: str | None = None
    messages: Items[Message] | None = Field(None, min_length=1, max_length=MAX_MESSAGES)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Items[int]


def tokenize(service: Service, request: TokenizeRequest) -> Object:
    pipeline, codec = service.pipeline, service.pipeline.codec
    if request.messages is not None and request.prompt is None:
        _, ids = encode_conversation(service, conversation_of(request.messages, request))
        if request.add_special_tokens and ids[: len(added := codec.encode(""))] != added:
            raise ApiError("a chat's template decides its special tokens: leave this out", "add_special_tokens")
    elif request.prompt is not None and request.messages is None:
        for name in TemplateFields.model_fields:
            if getattr(request, name):
                raise ApiError(f"{name} works with messages, not with a prompt: leave it out", name)
        ids = pipeline.encode(request.prompt, request.add_special_tokens is not False)
    else:
        raise ApiError("give either prompt or messages")
    answer: Object = {"count": len(ids), "max_model_len": pipeline.window, "tokens": ids, "token_strs": None}
    if request.return_token_strs:
        answer["token_strs"] = [spelling(codec.table.bytes_of(token)) for token in ids]
        answer["control"] = [token in codec.table.control_ids for token in ids]
    return answer


def detokenize(pipeline: Pipeline, request: DetokenizeRequest) -> Object:
    return {"prompt": pipeline.codec.decode(pipeline.checked_ids("tokens", request.tokens))}


def tokenizer_info(pipeline: Pipeline) -> Object:
    codec = pipeline.codec
    stop_ids = list(codec.stop_sources)
    return {
        "tokenizer_class": codec.files.config.options.get("tokenizer_class"),
        "bos_token": None if codec.bos_token_id is None else codec.decode([codec.bos_token_id]),
        "eos_token": codec.files.named.get("eos_token") or codec.decode(stop_ids[:1]) or None,
        "pad_token": codec.files.named.get("pad_token"),
        "stop_token_ids": sorted(stop_ids),
        "model_max_length": pipeline.window,
        "chat_template": codec.chat_template,
    }
