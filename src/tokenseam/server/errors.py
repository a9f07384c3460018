"""Reports every failure as OpenAI does: a status, and a body with a message, a type, a parameter and a code."""

from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from tokenseam.errors import TokenseamError

# A message may quote the request, which can be megabytes long.
_MAX_MESSAGE_LENGTH = 600
_TYPES = {401: "authentication_error", 429: "rate_limit_error"} | dict.fromkeys((500, 502, 503), "server_error")


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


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
        super().__init__(status, message, headers)
        self.param, self.code = param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status_code, "invalid_request_error")
        param = self.param and _shortened(self.param)
        return {"error": {"message": _shortened(self.detail), "type": kind, "param": param, "code": self.code}}

    def response(self) -> Response:
        return JSONResponse(self.body(), self.status_code, self.headers)


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TokenseamError):
        return ApiError(str(error))
    if isinstance(error, RequestValidationError):
        return _invalid_field(error.errors()[0])
    # uvicorn closes the connection once it has logged the cause, so the client must not use it again.
    status, party = (502, "the remote backend") if isinstance(error, ConnectionError) else (500, "the server")
    message = f"{party} failed on this request: the server's log has the cause"
    return ApiError(message, status=status, headers={"Connection": "close"})


async def answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and not isinstance(error, ApiError):
        message = f"{request.method} {request.scope['path']}: {error.detail}. /openapi.json lists the routes"
        error = ApiError(message, status=error.status_code, headers=error.headers)
    return as_api_error(error).response()


def _invalid_field(problem: Mapping[str, Any]) -> ApiError:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"][1:])
    param = path.removeprefix(".") or None
    reason = problem["msg"].removeprefix("Value error, ")
    return ApiError(f"{param or 'the request body'}: {reason[0].lower()}{reason[1:]}", param)


def _shortened(text: str) -> str:
    half = _MAX_MESSAGE_LENGTH // 2
    short = text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:half]} … {text[-half:]}"
    return short.encode(errors="backslashreplace").decode()
