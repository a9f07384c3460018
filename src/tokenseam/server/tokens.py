"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from tokenseam.pipeline import Pipeline
from tokenseam.server.errors import ApiError
from tokenseam.server.logprobs import spelling
from tokenseam.server.schema import DetokenizeRequest, Object, TemplateFields, TokenizeRequest
from tokenseam.server.translation import chat_arguments


def tokenize(pipeline: Pipeline, request: TokenizeRequest) -> Object:
    codec = pipeline.codec
    if request.messages is not None and request.prompt is None:
        if request.add_special_tokens:
            raise ApiError("a chat's template decides its special tokens: leave this out", "add_special_tokens")
        ids = pipeline.encode_chat(chat_arguments(pipeline, request.messages, request))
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
