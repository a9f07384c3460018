"""`tokenseam chat`: a conversation at the terminal, or one message for each line of piped input."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

from tokenseam.cli.chat_history import ChatHistory, Message
from tokenseam.cli.options import Json, System, expand_groups
from tokenseam.cli.sampling import SamplingOptions
from tokenseam.cli.show import show
from tokenseam.cli.terminal import input_lines, notify
from tokenseam.errors import TokenseamError
from tokenseam.model_options import ModelOptions
from tokenseam.results import Output, Result


@expand_groups
def chat(loading: ModelOptions, sampling: SamplingOptions, system: System = None, as_json: Json = False) -> None:
    """Talk with a model. Ctrl-C stops a reply and Ctrl-D ends the chat."""
    params = sampling.params()

    from tokenseam.llm import LLM

    llm = LLM(**vars(loading))
    history = ChatHistory(llm.codec, llm.max_model_len, params, system)
    history.messages_for("Hi")  # Refuse a model that cannot chat before anyone types.
    interactive = sys.stdin.isatty()
    if interactive:
        notify(f"chatting with {loading.model}. Ctrl-C stops a reply and Ctrl-D ends the chat.")
    for line in _typed_lines() if interactive else input_lines():
        if not line.strip():
            continue
        question = line.removesuffix("\n")
        try:
            messages = history.messages_for(question)
        except TokenseamError as error:
            if not interactive:
                raise
            notify(f"error: {error}")
            continue
        pieces: list[Result] = []
        try:
            with closing(llm.chat_stream(messages, params)) as stream:
                show(_noting(stream, pieces), params, as_json)
        except KeyboardInterrupt:
            if not interactive:
                raise
            notify("stopped")
            if not any(output.text for output in _first_output(pieces)):
                continue
        history.add(question, _as_message(_first_output(pieces)), len(pieces[0].prompt_token_ids))


def _first_output(pieces: list[Result]) -> list[Output]:
    return [output for piece in pieces for output in piece.outputs if output.index == 0]


def _as_message(reply: list[Output]) -> Message:
    message = {"role": "assistant", "content": "".join(piece.content or "" for piece in reply)}
    reasoning = "".join(piece.reasoning or "" for piece in reply)
    return message | {"reasoning": reasoning} if reasoning else message


def _noting(stream: Iterable[Result], pieces: list[Result]) -> Iterator[Result]:
    """Pass the stream on and copy it to `pieces`, so that the history keeps an interrupted reply too."""
    for piece in stream:
        pieces.append(piece)
        yield piece


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows has no readline, and its console edits lines itself.
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines make one message.
    while True:
        try:
            if sys.stdout.isatty():
                yield input("\n> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except EOFError:
            print(file=sys.stderr)
            return
