"""Names in a header the parts of a request's schemas that are not enforced, since a client never sees the log."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenseam.text.schemas.unenforced import collecting_warnings

HEADER = "X-Schema-Warning"
# By default, nginx refuses a response whose headers take more than 4 KB.
_MAX_BYTES = 2000


class SchemaWarnings:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def adding_header(message: Message) -> None:
            if warnings and message["type"] == "http.response.start":
                header = (HEADER.lower().encode(), _header_value(warnings))
                message = {**message, "headers": [*message.get("headers", ()), header]}
            await send(message)

        with collecting_warnings() as warnings:
            await self._app(scope, receive, adding_header)


def _header_value(warnings: list[str]) -> bytes:
    """The warnings quote a client's names with `repr`, so they hold no control characters."""
    text = " ".join(dict.fromkeys(warnings)).encode("ascii", "backslashreplace")
    return text if len(text) <= _MAX_BYTES else text[: _MAX_BYTES - 3] + b"..."
