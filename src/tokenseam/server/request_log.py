"""Gives each request an id, and logs one line when it ends. No line holds a prompt, a reply, a query or a key."""

import logging
import re
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

# nginx's status for a client that left before its reply was complete.
_CLIENT_LEFT = 499
# Monitors call these every few seconds.
_POLLED_PATHS = {"/health", "/metrics"}
_MAX_PATH_LENGTH = 200
# A client's id goes into the log as it is, so it must not be able to pass for other fields.
_USABLE_ID = re.compile(rb"[\w.:/+@-]{1,128}")

log = logging.getLogger(__name__)


@dataclass
class EngineWork:
    """What the engine did for one request."""

    prompt_tokens: int | None = None
    """None where the request never reached the engine."""
    cached_tokens: int = 0
    output_tokens: int = 0
    first_result_at: float | None = None
    has_failed: bool = False


current_work: ContextVar[EngineWork] = ContextVar("current_work")


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = dict(scope["headers"]).get(b"x-request-id", b"")
        request_id = given if _USABLE_ID.fullmatch(given) else secrets.token_hex(16).encode()
        arrived_at, work = time.monotonic(), EngineWork()
        status = outcome = _CLIENT_LEFT

        async def noting(message: Message) -> None:
            nonlocal status, outcome
            if message["type"] == "http.response.start":
                status = message["status"]
                message = {**message, "headers": [*message.get("headers", ()), (b"x-request-id", request_id)]}
            elif not message.get("more_body"):
                # A stream that fails has already sent the status 200.
                outcome = 500 if work.has_failed and status == 200 else status
            await send(message)

        token = current_work.set(work)
        try:
            await self._app(scope, receive, noting)
        except Exception:
            outcome = max(outcome, 500)
            raise
        finally:
            current_work.reset(token)
            level = logging.DEBUG if outcome == 200 and scope["path"] in _POLLED_PATHS else logging.INFO
            level = logging.ERROR if outcome >= 500 else level
            if log.isEnabledFor(level):
                log.log(level, "%s", _line(scope, request_id.decode(), outcome, work, arrived_at))


def _line(scope: Scope, request_id: str, status: int, work: EngineWork, arrived_at: float) -> str:
    fields = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "id": request_id,
        "method": quote(scope["method"][:20]),
        "path": quote(scope["path"][:_MAX_PATH_LENGTH], errors="replace"),
        "status": status,
    }
    if work.prompt_tokens is not None:
        fields |= {name: getattr(work, name) for name in ("prompt_tokens", "cached_tokens", "output_tokens")}
    if work.first_result_at:
        fields["first_token_seconds"] = f"{work.first_result_at - arrived_at:.3f}"
    fields["seconds"] = f"{time.monotonic() - arrived_at:.3f}"
    return " ".join(f"{name}={value}" for name, value in fields.items())
