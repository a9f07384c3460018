"""`tokenseam generate`: continue one prompt, or answer it as a chat message."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from tokenseam.cli.chat_history import as_messages
from tokenseam.cli.options import Json, System, expand_groups
from tokenseam.cli.sampling import SamplingOptions
from tokenseam.cli.show import show
from tokenseam.cli.terminal import input_lines
from tokenseam.errors import TokenseamError
from tokenseam.model_options import ModelOptions


@expand_groups
def generate(
    loading: ModelOptions,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text, or - to read standard input.")],
    sampling: SamplingOptions,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    system: System = None,
    as_json: Json = False,
) -> None:
    """Continue a prompt, streaming the text."""
    if system is not None and not chat:
        raise TokenseamError("--system is a chat message: add --chat")
    params = sampling.params()
    text = "".join(input_lines()) if prompt == "-" else prompt

    from tokenseam.llm import LLM

    llm = LLM(**vars(loading))
    stream = llm.chat_stream(as_messages(system, text), params) if chat else llm.generate_stream(text, params)
    with closing(stream):
        show(stream, params, as_json)
