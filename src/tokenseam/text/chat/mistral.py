"""Chats for Mistral's own vocabularies, which mistral-common turns into ids without passing through text."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.text.chat.messages import REASONING_KEYS, Chat, Message, with_functions
from tokenseam.text.chat.parts import ROLES, messages_with_parts
from tokenseam.text.chat.turn_texts import first_messages, learned_turns


def encode_mistral_chat(tokenizer: Any, chat: Chat, encode_literal: Callable[[str], list[int]]) -> list[int]:
    from mistral_common.protocol.instruct.request import ChatCompletionRequest

    vocabulary = tokenizer.instruct_tokenizer.tokenizer
    _refuse_what_would_be_lost(chat, vocabulary.version.value)
    # The library joins parts itself.
    messages: list[Any] = list(map(_openai_message, messages_with_parts(replace(chat, roles_in_parts=ROLES))))
    last, ending = messages[-1], []
    # mistral-common takes only chats that await a reply, so a finished last turn is encoded as an open one plus EOS.
    is_open = chat.continue_final_message or last["role"] == "assistant"
    if last["role"] == "assistant":
        if chat.continue_final_message:
            # The library would strip these spaces.
            part, key = (last, "content") if isinstance(last["content"], str) else (last["content"][-1], "text")
            words = part[key].rstrip(" ")
            ending, part[key] = encode_literal(part[key][len(words) :]), words
        else:
            ending = [vocabulary.eos_id]
        if not last.get("content") and "tool_calls" not in last:
            messages, is_open = messages[:-1], False
    for message in messages:
        # The library refuses an empty turn, as a reply that was cut off in its reasoning is.
        if message["role"] == "assistant" and not message.get("content") and "tool_calls" not in message:
            message["content"] = " "
    try:
        request = ChatCompletionRequest.from_openai(messages, chat.tools, is_open, **chat.variables)
        return [*tokenizer.encode_chat_completion(request).tokens, *ending]
    except KeyError as error:
        raise TokenseamError(f"mistral-common refuses this chat, as a message or tool lacks {error}: add it") from error
    except Exception as error:
        raise TokenseamError(f"mistral-common refuses this chat: {' '.join(str(error).split())[:300]}") from error


def mistral_turns(chat: Chat, encode: Callable[[Chat], list[int]]) -> Iterator[tuple[list[int], list[int]]]:
    """The ids of each learned turn's prompt and reply."""
    for index in learned_turns(chat):
        prompt, finished = encode(first_messages(chat, index, True)), encode(first_messages(chat, index + 1, False))
        if finished[: len(prompt)] != prompt:
            raise TokenseamError(
                f"mistral-common does not write message {index + 1} after its prompt: join it to the message before"
            )
        yield prompt, finished[len(prompt) :]


def _refuse_what_would_be_lost(chat: Chat, version: str) -> None:
    unread = sorted(chat.variables.keys() - {"reasoning_effort"})
    unread += ["documents"] if chat.documents else []
    unread += ["tools"] if chat.tools and version == "v1" else []
    if unread:
        raise TokenseamError(f"mistral-common has no place for {unread[0]!r}: drop it, or give a --chat-template")
    if version == "v2":
        last_user = max((index for index, each in enumerate(chat.messages) if each["role"] == "user"), default=0)
        for number, message in enumerate(chat.messages[:last_user], 1):
            if "tool_calls" in message or message["role"] == "tool":
                raise TokenseamError(
                    f"mistral-common would drop message {number}, as v2 keeps no tool use before the last user "
                    "message: remove it, or give a --chat-template"
                )


def _openai_message(message: Message) -> Message:
    message = with_functions(message, lambda call: call | {"arguments": json.dumps(call["arguments"])})
    role = "system" if message["role"] == "developer" else message["role"]
    return {key: value for key, value in message.items() if key not in REASONING_KEYS[1:]} | {"role": role}
