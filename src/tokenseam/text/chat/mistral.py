"""Chats for Mistral's own vocabularies, which mistral-common turns into ids without passing through text."""

import json
from collections.abc import Callable
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.text.chat.messages import Chat, Message, with_functions


def encode_mistral_chat(open_tokenizer: Callable[[], Any], chat: Chat) -> list[int]:
    if unread := [*(["documents"] if chat.documents else []), *sorted(chat.variables.keys() - {"reasoning_effort"})]:
        raise TokenseamError(f"mistral-common has no place for {unread[0]!r}: drop it, or give a --chat-template")
    ends_answered = chat.messages[-1]["role"] == "assistant"
    try:
        tokenizer = open_tokenizer()
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        messages: list[Any] = list(map(_openai_message, chat.messages))
        # The library takes only chats that await a reply, so a closed turn is an open one with its EOS.
        is_open = chat.continue_final_message or ends_answered
        if ends_answered and not messages[-1].get("content") and "tool_calls" not in messages[-1]:
            messages, is_open = messages[:-1], False
        request = ChatCompletionRequest.from_openai(messages, chat.tools, is_open, **chat.variables)
        ids: list[int] = tokenizer.encode_chat_completion(request).tokens
    except TokenseamError:
        raise
    except Exception as error:
        raise TokenseamError(f"mistral-common refuses this chat: {' '.join(str(error).split())[:300]}") from error
    is_closed = ends_answered and not chat.continue_final_message
    return [*ids, tokenizer.instruct_tokenizer.tokenizer.eos_id] if is_closed else ids


def _openai_message(message: Message) -> Message:
    message = with_functions(message, lambda call: call | {"arguments": json.dumps(call["arguments"])})
    role = "system" if message["role"] == "developer" else message["role"]
    return {key: value for key, value in message.items() if key not in ("thinking", "reasoning")} | {"role": role}
