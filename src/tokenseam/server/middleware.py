"""Checks each request's API key, and counts the responses by status."""

from collections.abc import Collection, Sequence
from secrets import compare_digest

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenseam.server.errors import ApiError
from tokenseam.server.metrics import Metrics
from tokenseam.server.protocols.errors import error_response


class AuthMiddleware:
    def __init__(self, app: ASGIApp, api_keys: Sequence[str], open_paths: Collection[str], metrics: Metrics) -> None:
        self._app, self._open_paths, self._metrics = app, open_paths, metrics
        self._keys = [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses[message["status"]] += 1
            await send(message)

        app = self._app if scope["type"] == "lifespan" or self._admits(scope) else _refusal(scope)
        try:
            await app(scope, receive, counting)
        except Exception:
            # Starlette's outermost middleware sends the 500, so `counting` never sees it.
            self._metrics.responses[500] += 1
            raise

    def _admits(self, scope: Scope) -> bool:
        if not self._keys or scope["path"] in self._open_paths:
            return True
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        return any(compare_digest(given.strip(), key) for given in offered for key in self._keys)


def _refusal(scope: Scope) -> ASGIApp:
    message = "the API key is missing or wrong: send the header Authorization: Bearer KEY, or x-api-key: KEY"
    error = ApiError(message, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
    return error_response(error, scope)
