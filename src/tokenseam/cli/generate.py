"""`tokenseam generate`: continue a prompt or answer it as a chat message, or do so for each row of a file."""

from contextlib import closing
from pathlib import Path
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
    sampling: SamplingOptions,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="The text, or - to read standard input.")] = None,
    dataset: Annotated[
        Path | None, Option(metavar="FILE", help="Answer each prompt or chat in this file, in place of PROMPT.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the replies to --dataset here, as JSON Lines. A run resumes it."),
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    system: System = None,
    as_json: Json = False,
) -> None:
    """Continue a prompt, streaming the text. Or answer a whole file of prompts."""
    if dataset is not None:
        if prompt is not None:
            raise TokenseamError("--dataset holds the prompts: leave PROMPT out")
        if output is None:
            raise TokenseamError("--dataset needs a file for the replies: add --output replies.jsonl")
        if as_json:
            raise TokenseamError("the replies to --dataset are JSON already, in --output: leave --json out")

        from tokenseam.cli.generate_dataset import generate_dataset

        generate_dataset(loading, dataset, output, sampling.params(), chat, system)
        return
    if prompt is None:
        raise TokenseamError("there is nothing to continue: give a PROMPT, or a file of them with --dataset")
    if output is not None:
        raise TokenseamError("--output is for the replies to --dataset: redirect one reply with > instead")
    if system is not None and not chat:
        raise TokenseamError("--system is a chat message: add --chat")
    params = sampling.params()
    text = "".join(input_lines()) if prompt == "-" else prompt

    from tokenseam.llm import LLM

    llm = LLM(**vars(loading))
    stream = llm.chat_stream(as_messages(system, text), params) if chat else llm.generate_stream(text, params)
    with closing(stream):
        show(stream, params, as_json)
