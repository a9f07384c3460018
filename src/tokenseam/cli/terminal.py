"""Writes text that models and users wrote, so that it cannot drive a terminal."""

import re
import sys
from typing import TextIO

# C0 and C1 controls but for tab and newline. They are shown one by one, so a sequence split over two writes is safe.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The text with each control character spelled out, as in \\x1b."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write(text: str, stream: TextIO | None = None) -> None:
    """Write a result at once. A pipe or file gets exactly the text."""
    stream = stream or sys.stdout
    stream.write(printable(text) if stream.isatty() else text)
    stream.flush()


def notify(message: str) -> None:
    """Say one line on standard error."""
    print(f"tokenseam: {printable(' '.join(message.splitlines()))}", file=sys.stderr, flush=True)
