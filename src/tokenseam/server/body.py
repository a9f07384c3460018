"""Reads a request's JSON within the limits on size and nesting."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json

from tokenseam.server.errors import ApiError
from tokenseam.server.limits import MAX_BODY_BYTES, MAX_NESTING


class BoundedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handle(_BoundedRequest(request.scope, request.receive))

        return handle_bounded


class _BoundedRequest(Request):
    async def body(self) -> bytes:
        # Only JSON is accepted, since a browser lets any web page post other types here without a CORS check.
        if self.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("the body must be JSON: send the header Content-Type: application/json", status=415)
        _check_size(int(self.headers.get("content-length", 0)))
        data = bytearray()
        async for chunk in self.stream():
            data += chunk
            _check_size(len(data))
        self._body = bytes(data)
        return self._body

    async def json(self) -> Any:
        return await asyncio.to_thread(_parse, self._body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"the body is larger than {MAX_BODY_BYTES:,} bytes: split the request", status=413)


def _parse(data: bytes) -> Any:
    too_deep = f"the body nests more than {MAX_NESTING} levels deep: flatten it"
    try:
        # Unlike the standard library's parser, this one refuses half a surrogate pair, which no tokenizer can take.
        value = from_json(data.removeprefix(BOM_UTF8), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        message = too_deep if "recursion limit" in str(error) else f"the body is not valid JSON in UTF-8: {error}"
        raise ApiError(message) from error
    if not isinstance(value, dict):
        raise ApiError("the body must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return value
    raise ApiError(too_deep)
