"""The `tokenseam` command: its subcommands, and how errors and notices reach the user.

A subcommand imports what is heavy inside its function, so that `--help` is quick.
"""

import logging
import sys
from typing import Annotated

import typer

from tokenseam.cli.chat import chat
from tokenseam.cli.evaluate import evaluate
from tokenseam.cli.generate import generate
from tokenseam.cli.terminal import notify
from tokenseam.errors import TokenseamError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate)
app.command()(chat)
app.command("eval")(evaluate)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tokenseam {version('tokenseam')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Run, serve and evaluate language models with exactly the tokens they were trained on."""


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notify(self.format(record))


def main(arguments: list[str] | None = None) -> None:
    logger = logging.getLogger("tokenseam")
    logger.handlers, logger.propagate = [_Notices()], False
    logger.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="tokenseam")
    except TokenseamError as error:
        notify(f"error: {error}")
        sys.exit(2)
