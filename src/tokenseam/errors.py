"""The errors that tokenseam raises on purpose. Each message is one line that names the cause and the way out."""

import importlib
from types import ModuleType


class TokenseamError(Exception):
    """A wrong call or an input that cannot be used."""


class UnsupportedError(TokenseamError):
    """A sound model that one backend cannot run. The message names the feature, and its catcher adds the way out."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module that only an optional extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise TokenseamError(
            f"{purpose} needs the '{extra}' extra ({error}): in tokenseam's folder, run pip install '.[{extra}]'"
        ) from error


def first_line(error: BaseException) -> str:
    """What a library's error says, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
