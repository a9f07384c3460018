"""Checks the text of a row that a trainer has yet to tokenize."""

import json
from collections.abc import Iterator

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.dataset import faults
from tokenseam.audit.dataset.faults import Found
from tokenseam.audit.probes import Evidence
from tokenseam.dataset.chats import ROLES, text_of
from tokenseam.dataset.rows import Row


def message_faults(model: CheckedModel, row: Row) -> Iterator[Found]:
    source = model.codec.chat_template or ""
    for number, message in enumerate(row.messages or (), 1):
        role, text, calls = message.get("role"), text_of(message), message.get("tool_calls")
        if role not in ROLES and f"'{role}'" not in source and f'"{role}"' not in source:
            yield faults.UNKNOWN_ROLE, Evidence(f"message {number}", ", ".join(ROLES), repr(role)[:60])
        if role == "assistant" and not calls and not text.strip():
            yield faults.EMPTY_ANSWER, Evidence(f"message {number}", "an answer", repr(text)[:60])
        marker = model.codec.spelled_marker(text, role == "assistant")
        if not marker and (calls or len(message) > 2):
            rest = [value for key, value in message.items() if key != "content"]
            marker = model.codec.spelled_marker(json.dumps(rest, ensure_ascii=False, default=str))
        if marker:
            yield _spelled(model, f"message {number}", marker)


def raw_text_faults(model: CheckedModel, row: Row, is_chat: bool) -> Iterator[Found]:
    """`is_chat` says that the text is a chat that the user rendered, and so holds markers on purpose."""
    text, codec = row_text(row), model.codec
    bos = list(codec.files.vocabulary.prefix_ids)
    if bos and text.startswith(spelling := codec.decode(bos)):
        start = model.encode(text[:200])[:3]
        yield faults.BOS_DOUBLED, Evidence("its text in a trainer", model.tokens(start), model.tokens(bos + start))
        text = text.removeprefix(spelling)
    for stop in codec.stop_token_ids:
        text = text.rstrip().removesuffix(codec.decode([stop]))
    if not is_chat and (marker := codec.spelled_marker(text)):
        yield _spelled(model, "its text", marker)


def row_text(row: Row) -> str:
    return row.text or (row.prompt or "") + (row.completion or "")


def _spelled(model: CheckedModel, where: str, marker: str) -> Found:
    as_text = model.tokens(model.codec.encode_literal(marker))
    return faults.CONTROL_TEXT, Evidence(f"{marker!r} in {where}", as_text, model.tokens_of(marker))
