"""`tokenseam tokens`: the ids of a text, a pair, a chat or a data set, and the ids that stop a generation."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tokenseam.checkpoint.files import read_json
from tokenseam.cli.chat_history import as_messages
from tokenseam.cli.options import (
    AllowControlText,
    Base,
    ChatTemplateFile,
    EosToken,
    Json,
    Model,
    Revision,
    System,
    Tokenizer,
)
from tokenseam.cli.terminal import input_lines, write, write_coloured
from tokenseam.errors import TokenseamError
from tokenseam.text.table import text_or_bytes

if TYPE_CHECKING:
    from tokenseam.text.codec import Codec

_ROWS_SHOWN = 3
# From the keys of a chat request to the arguments of `encode_chat`.
_REQUEST_KEYS = {
    **{key: key for key in ("messages", "tools", "documents", "add_generation_prompt", "continue_final_message")},
    "chat_template_kwargs": "template_kwargs",
    "reasoning_effort": "reasoning_effort",
}


def tokens(
    model: Model,
    text: Annotated[
        str | None, Argument(metavar="[TEXT]", help="The text, or - to read standard input.", show_default=False)
    ] = None,
    continuation: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Cut this from the text as scoring does. Repeatable.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Send the text as a user's message.")] = False,
    system: System = None,
    messages: Annotated[
        Path | None, Option(metavar="FILE", help="A chat in JSON: a list of messages, or a whole chat request.")
    ] = None,
    dataset: Annotated[
        Path | None, Option(metavar="FILE", help="A data set: show what is learned from it, and its lengths.")
    ] = None,
    rows: Annotated[int | None, Option(metavar="N", min=0, help="Show this many of its rows; 3 by default.")] = None,
    output: Annotated[Path | None, Option(metavar="FILE", help="Write its rows, tokenized for a trainer.")] = None,
    revision: Revision = None,
    base: Base = None,
    tokenizer: Tokenizer = None,
    chat_template: ChatTemplateFile = None,
    eos_token: EosToken = None,
    allow_control_text: AllowControlText = False,
    as_json: Json = False,
) -> None:
    """Show the tokens of a text, a pair, a chat or a data set, and the stop ids. Needs no weights."""
    if dataset is not None and (chat or continuation or (text, system, messages) != (None, None, None)):
        raise TokenseamError(
            "--dataset is the whole input: drop the text, --chat, --system, --messages and --continuation"
        )
    if dataset is None and (output is not None or rows is not None):
        raise TokenseamError("--output and --rows are for a data set: add --dataset FILE")
    if messages is not None and (text is not None or continuation or system is not None):
        raise TokenseamError("--messages is the whole chat: drop the text, --system and --continuation")
    if system is not None and not chat:
        raise TokenseamError("--system is a chat message: add --chat")
    if chat and continuation:
        raise TokenseamError("--continuation follows plain text: drop it or --chat")
    if text is None and messages is None and (chat or continuation):
        raise TokenseamError("--chat and --continuation need a text: give it after the model")
    text = "".join(input_lines()) if text == "-" else text
    request = None if messages is None else _read_request(messages)
    if chat and text is not None:
        request = {"messages": as_messages(system, text)}

    from tokenseam.text.codec import Codec

    options: dict[str, Any] = {"revision": revision, "base": base, "tokenizer": tokenizer, "eos_token": eos_token}
    codec = Codec.load(model, chat_template, allow_control_text=allow_control_text, **options)
    if dataset is not None:
        _show_dataset(codec, dataset, output, _ROWS_SHOWN if rows is None else rows, as_json)
        return
    ids: list[int] | None = None
    choices: list[list[int]] = []
    if request is not None:
        ids = codec.encode_chat(**_with_effort(codec, request))
    elif text is not None:
        ids, choices = codec.encode_choices(text, continuation) if continuation else (codec.encode(text), [])
    if as_json:
        write(json.dumps(_report(codec, ids, choices)) + "\n")
    else:
        write_coloured((f"{line}\n", colour) for line, colour in _listing(codec, ids, choices))


def _show_dataset(codec: "Codec", path: Path, output: Path | None, rows: int, as_json: bool) -> None:
    from tokenseam.cli.tokens_dataset import summary_spans, tokenize_dataset

    summary = tokenize_dataset(codec, path.expanduser(), output and output.expanduser(), rows)
    if as_json:
        write(json.dumps(_report(codec, None, []) | {"dataset": summary.as_json()}) + "\n")
    else:
        write_coloured((f"{line}\n", colour) for line, colour in _listing(codec, None, []))
        write_coloured(summary_spans(codec, summary, output))


def _refuse_dataset(path: Path) -> None:
    from tokenseam.dataset.rows import read_dataset

    try:
        next(read_dataset(path))
    except TokenseamError:
        return
    raise TokenseamError(f"{path} is a data set, and --messages takes one chat: give it with --dataset")


def _read_request(path: Path) -> dict[str, Any]:
    try:
        value = read_json(path)
    except TokenseamError:
        _refuse_dataset(path)
        raise
    request = value if isinstance(value, dict) else {"messages": value}
    listed = request.get("messages")
    first = listed[0] if listed and isinstance(listed, list) and isinstance(listed[0], dict) else {}
    if "role" not in first:
        _refuse_dataset(path)
        if "from" in first:
            raise TokenseamError(f'{path} is in ShareGPT\'s form: put it under "conversations", and give --dataset')
    if request.get("messages") is None:
        raise TokenseamError(f'{path} holds no chat: give a list of messages, or an object with "messages"')
    if request.get("chat_template"):
        raise TokenseamError(f"{path} brings its own chat_template: save it in a file, and give --chat-template")
    return {argument: request[key] for key, argument in _REQUEST_KEYS.items() if request.get(key) is not None}


def _with_effort(codec: "Codec", request: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `encode_chat`, with the request's effort set as the server sets it."""
    from tokenseam.text.replies.switches import reasoning_variables, thinks_at

    chat = dict(request)
    effort, given = chat.pop("reasoning_effort", None), chat.get("template_kwargs", {})
    if effort and isinstance(given, dict):
        chat["template_kwargs"] = reasoning_variables(codec, thinks_at(effort), effort, given)
    return chat


def _report(codec: "Codec", ids: list[int] | None, choices: list[list[int]]) -> dict[str, Any]:
    def run(run_ids: list[int]) -> dict[str, Any]:
        return {"token_ids": run_ids, "tokens": [codec.table.text_of(token) for token in run_ids]}

    return {
        "version": 1,
        "vocabulary": codec.files.vocabulary_file,
        "chat_template": codec.chat_template_origin,
        "bos_token_id": codec.bos_token_id,
        "stop_tokens": [
            {"id": token, "token": codec.table.text_of(token), "sources": sources}
            for token, sources in sorted(codec.stop_sources.items())
        ],
        **({} if ids is None else run(ids)),
        **({"continuations": list(map(run, choices))} if choices else {}),
    }


def _listing(codec: "Codec", ids: list[int] | None, choices: list[list[int]]) -> Iterator[tuple[str, str | None]]:
    """Each line with its colour: control tokens, parts of a character and plain text each have their own."""
    files, table = codec.files, codec.table

    def row(token: int, note: str) -> tuple[str, str]:
        shown = text_or_bytes(table.bytes_of(token))
        colour = "magenta" if token in table.control_ids else "green" if isinstance(shown, str) else "yellow"
        return f"{token:>8}  {shown!r:<24}  {note}".rstrip(), colour

    yield f"vocabulary: {files.vocabulary_file} ({files.vocabulary_format}), {len(table.token_bytes):,} tokens", None
    yield f"chat template: {codec.chat_template_origin or 'none; --chat-template supplies one'}", None
    yield "stop ids:" if codec.stop_sources else "stop ids: none; --eos-token supplies one", None
    yield from (row(token, ", ".join(sources)) for token, sources in sorted(codec.stop_sources.items()))
    runs = {} if ids is None else {"context" if choices else "prompt": ids}
    runs |= {f"continuation {number}": choice for number, choice in enumerate(choices, 1)}
    for title, run in runs.items():
        yield f"\n{title}, {len(run)} {'token' if len(run) == 1 else 'tokens'}: {run}", None
        yield from (row(token, "control" if token in table.control_ids else "") for token in run)
