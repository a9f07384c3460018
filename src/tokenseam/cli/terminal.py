"""Reads and writes the standard streams. Control characters are escaped, so that no text can drive a terminal."""

import os
import re
import sys
from collections.abc import Iterable, Iterator

from typer import style

from tokenseam.errors import TokenseamError

# The C0 and C1 controls except tab and newline. Each is escaped alone, so a sequence split over two writes is safe.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The text with each control character spelled out, as in \\x1b."""
    return _CONTROL.sub(_spelled, text)


def _spelled(match: re.Match[str]) -> str:
    # json.dumps escapes only the C0 controls. The others get JSON's own escapes here, so printed JSON stays valid.
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 0x20 else f"\\u{code:04x}"


def write(text: str) -> None:
    """Write and flush. Output to a pipe is escaped too, as it often reaches a terminal, but keeps carriage returns."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else "\r".join(map(printable, text.split("\r"))))
    sys.stdout.flush()


def write_coloured(spans: Iterable[tuple[str, str | None]]) -> None:
    """Write each text in its colour, on a terminal and unless NO_COLOR is set."""
    plain = not sys.stdout.isatty() or os.environ.get("NO_COLOR")
    for text, colour in spans:
        sys.stdout.write(printable(text) if plain or not colour else style(printable(text), fg=colour))
    sys.stdout.flush()


def notify(message: str) -> None:
    """Print one line on standard error."""
    print(f"tokenseam: {printable(' '.join(message.splitlines()))}", file=sys.stderr, flush=True)


def check_arguments(arguments: list[str]) -> None:
    """Refuse arguments that are not UTF-8. Python turns such bytes into lone surrogates, which no tokenizer takes."""
    for number, argument in enumerate(arguments, 1):
        try:
            argument.encode()
        except UnicodeEncodeError as error:
            raise TokenseamError(f"argument {number} is not UTF-8: convert it to UTF-8") from error


def input_lines() -> Iterator[str]:
    """Standard input line by line, read as files are: UTF-8, without a byte-order mark, with plain newlines."""
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as lines:
            yield from lines
    except UnicodeDecodeError as error:
        raise TokenseamError("standard input is not UTF-8: convert it to UTF-8") from error
