"""The `tokenseam` command: its subcommands, and how errors and notices reach the user.

A subcommand imports what is heavy inside its function, so that `--help` is quick.
"""

import io
import logging
import sys
from typing import Annotated

import typer

from tokenseam.cli.chat import chat
from tokenseam.cli.check import check
from tokenseam.cli.evaluate import evaluate
from tokenseam.cli.generate import generate
from tokenseam.cli.serve import serve
from tokenseam.cli.serve_arguments import ServeCommand
from tokenseam.cli.terminal import check_arguments, notify
from tokenseam.cli.tokens import tokens
from tokenseam.errors import TokenseamError, first_line

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate)
app.command()(chat)
app.command()(tokens)
app.command("eval")(evaluate)
app.command(cls=ServeCommand)(serve)
app.command()(check)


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.exit(_run(sys.argv[1:] if arguments is None else arguments))


def _run(arguments: list[str]) -> int:
    """Run a command and return its exit status. Typer itself handles Ctrl-C, with 130, and a closed pipe, with 1."""
    try:
        check_arguments(arguments)
        return app(arguments or ["--help"], prog_name="tokenseam", standalone_mode=False) or 0
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "tokenseam"
        notify(f"error: {error.format_message().rstrip('.')}: see `{command} --help`")
        return 2
    except TokenseamError as error:
        notify(f"error: {error}")
        return 2
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        notify(f"error: the run failed ({type(error).__name__}: {first_line(error)}): PYTHONDEVMODE=1 shows where")
        return 1
