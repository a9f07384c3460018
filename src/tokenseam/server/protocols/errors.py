"""Puts an error in the envelope of the protocol that its request spoke."""

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Scope

from tokenseam.server.errors import ApiError, as_api_error
from tokenseam.server.schema import Object

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_OPENAI_TYPES = _TYPES | dict.fromkeys((500, 502, 503), "server_error")
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_TYPES |= dict.fromkeys((500, 502, 503), "api_error")


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


def openai_error(error: ApiError) -> Object:
    kind = _OPENAI_TYPES.get(error.status_code, "invalid_request_error")
    return {"error": {"message": error.detail, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError) -> Object:
    """Anthropic's type and message. The parameter and the code, which it has no field for, stand beside them."""
    kind = _ANTHROPIC_TYPES.get(error.status_code, "invalid_request_error")
    return {"type": "error", "error": openai_error(error)["error"] | {"type": kind}}


def error_response(error: ApiError, scope: Scope) -> Response:
    is_anthropic = scope["path"].removeprefix("/v1").startswith("/messages")
    return JSONResponse((anthropic_error if is_anthropic else openai_error)(error), error.status_code, error.headers)


async def answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and not isinstance(error, ApiError):
        message = f"{request.method} {request.scope['path']}: {error.detail}. /openapi.json lists the routes"
        error = ApiError(message, status=error.status_code, headers=error.headers)
    return error_response(as_api_error(error), request.scope)
