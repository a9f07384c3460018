"""Content that was given as several text parts: joined by newlines, unless the template joins the parts itself."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from tokenseam.errors import TokenseamError
from tokenseam.text.chat.limits import LimitError
from tokenseam.text.chat.messages import Chat, Message

ROLES = ("system", "developer", "user", "assistant", "tool")
_FIRST, _SECOND = "ProbeFirstPart", "ProbeSecondPart"


def messages_with_parts(chat: Chat) -> list[Message]:
    """The messages, with the content of those that the chat keeps apart as a list of parts again."""
    return [
        message | {"content": _parts(message["content"], chat.part_lines[index])}
        if message["role"] in chat.roles_in_parts and index in chat.part_lines
        else message
        for index, message in enumerate(chat.messages)
    ]


def keeping_parts(chat: Chat, render: Callable[[Chat], str]) -> Chat:
    """The chat, with parts kept apart for each role whose parts the template joins."""
    given = {message["role"] for index, message in enumerate(chat.messages) if index in chat.part_lines}
    return replace(chat, roles_in_parts=[role for role in ROLES if role in given and _joins(chat, role, render)])


def _joins(chat: Chat, role: str, render: Callable[[Chat], str]) -> bool:
    """Whether two parts are written as one text would be. Other templates fail, drop a part, or print the list."""
    part_lines = {index: [1, 1] for index in chat.part_lines}

    def written(separator: str, roles_in_parts: list[str]) -> str:
        messages = [
            each | {"content": _FIRST + separator + _SECOND} if each["role"] == role and index in part_lines else each
            for index, each in enumerate(chat.messages)
        ]
        return render(replace(chat, messages=messages, part_lines=part_lines, roles_in_parts=roles_in_parts))

    try:
        text = written("\n", [role])
        separator, found, _ = text.partition(_FIRST)[2].partition(_SECOND)
        return bool(found) and written(separator, []) == text
    except LimitError:
        raise
    except TokenseamError:
        return False


def _parts(content: str, line_counts: list[int]) -> list[dict[str, str]]:
    lines = iter(content.split("\n"))
    return [{"type": "text", "text": "\n".join(islice(lines, count))} for count in (*line_counts[:-1], None)]
