"""Gives every failure a status, a message, a parameter and a code, which each protocol puts in its own envelope."""

from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tokenseam.errors import TokenseamError
from tokenseam.pipeline import PromptTooLongError

# A message may quote the request, which can be megabytes long.
_MAX_MESSAGE_LENGTH = 600


class ApiError(HTTPException):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, _shortened(message), headers)
        self.param, self.code = param and _shortened(param), code


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLongError):
        # Agents look for one of these three phrases, which are those of Anthropic and OpenAI.
        message = (
            f"prompt is too long: {error.excess}. It exceeds the context window, since this model's maximum context "
            f"length is {error.window} tokens with the output: shorten it"
        )
        return ApiError(message, code="context_length_exceeded")
    if isinstance(error, TokenseamError):
        return ApiError(str(error))
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        return invalid_field("", problem | {"loc": problem["loc"][1:]})
    # uvicorn closes the connection once it has logged the cause, so the client must not use it again.
    status, party = (502, "the remote backend") if isinstance(error, ConnectionError) else (500, "the server")
    message = f"{party} failed on this request: the server's log has the cause"
    return ApiError(message, status=status, headers={"Connection": "close"})


def invalid_field(within: str, problem: Mapping[str, Any]) -> ApiError:
    """From one of pydantic's errors, whose location starts at the field `within`."""
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    param = (within + path).removeprefix(".") or None
    reason = problem["msg"].removeprefix("Value error, ")
    return ApiError(f"{param or 'the request body'}: {reason[0].lower()}{reason[1:]}", param)


def _shortened(text: str) -> str:
    half = _MAX_MESSAGE_LENGTH // 2
    short = text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:half]} … {text[-half:]}"
    return short.encode(errors="backslashreplace").decode()
