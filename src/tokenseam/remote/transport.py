"""HTTP, on a thread of its own, so that one caller can keep many requests open and drop any of them at once."""

import asyncio
import json
import os
import random
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import httpx

from tokenseam.errors import TokenseamError, first_line
from tokenseam.remote.wire import JsonObject, RefusedError, ServerError, TransientError, expecting

KEY_VARIABLE = "TOKENSEAM_BACKEND_API_KEY"
ATTEMPTS = 7
FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60
_CONNECT_SECONDS = 10
_QUOTED_CHARACTERS = 300

Event = JsonObject | Exception | None
"""A response or one event of its stream, a failure, or None at the end."""


class UnreachableError(TransientError):
    pass


def pause_after(failures: int, error: TransientError) -> float:
    """A pause that doubles with each failure, with jitter so that failed requests do not retry together."""
    doubled = FIRST_PAUSE_SECONDS * 2.0 ** (failures - 1) * random.uniform(0.75, 1.25)
    return min(max(doubled, error.retry_after), _LONGEST_PAUSE_SECONDS)


class Transport:
    def __init__(self, timeout: float) -> None:
        self._session = session = _Session(timeout)
        self._loop = loop = asyncio.new_event_loop()
        closed = asyncio.Event()

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(session.close_when(closed))

        threading.Thread(target=run, name="tokenseam HTTP", daemon=True).start()
        self.close = weakref.finalize(self, loop.call_soon_threadsafe, closed.set)
        self.close.atexit = False

    def send(
        self, url: str, path: str, body: JsonObject | None, deliver: Callable[[Event], object], pause: float = 0.0
    ) -> Future[None]:
        """`deliver` is called on the other thread. Cancelling closes the connection, at which a server stops work."""
        return asyncio.run_coroutine_threadsafe(self._session.exchange(url, path, body, deliver, pause), self._loop)

    def fetch(self, url: str, path: str, body: JsonObject | None = None) -> list[JsonObject]:
        """Wait for a whole answer. A busy server is asked again, but an address where none listens is not."""
        failures = 0
        while True:
            received: list[Any] = []
            self.send(url, path, body, received.append).result()
            *events, error = received
            if error is None:
                return events
            failures += 1
            if not isinstance(error, TransientError) or isinstance(error, UnreachableError) or failures == ATTEMPTS:
                raise error
            time.sleep(pause_after(failures, error))


class _Session:
    """The HTTP clients, which only the transport's thread uses."""

    def __init__(self, timeout: float) -> None:
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise TokenseamError(f"{KEY_VARIABLE} holds a character that no header can carry: set it to the key alone")
        self._timeout = timeout
        self._tls = httpx.create_ssl_context()
        # A client for each connection: httpx's pool takes time in the square of its size for every request.
        self._idle: defaultdict[str, list[httpx.AsyncClient]] = defaultdict(list)

    async def close_when(self, closed: asyncio.Event) -> None:
        await closed.wait()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        for clients in self._idle.values():
            for client in clients:
                await client.aclose()

    async def exchange(
        self, url: str, path: str, body: JsonObject | None, deliver: Callable[[Event], object], pause: float
    ) -> None:
        await asyncio.sleep(pause)
        client = self._idle[url].pop() if self._idle[url] else self._new_client()
        try:
            async with client.stream("GET" if body is None else "POST", url + path, json=body) as response:
                if not response.is_success:
                    raise self._status_error(path, response, await response.aread())
                if body and body.get("stream"):
                    async for data in _events(response):
                        deliver(self._parsed(path, data))
                else:
                    deliver(self._parsed(path, await response.aread()))
            deliver(None)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            deliver(
                UnreachableError(f"cannot be reached ({first_line(error)}): check the URL, and that it has started")
            )
        except httpx.TimeoutException:
            deliver(TransientError(f"was silent for {self._timeout:g} s: check its load, or raise backend_timeout"))
        except httpx.HTTPError as error:
            deliver(TransientError(f"broke off its answer ({self._quoted(first_line(error))}): see its log"))
        except Exception as error:
            deliver(error)
        except asyncio.CancelledError:
            # A connection that was interrupted while it opened can stay in its pool, neither usable nor closed.
            await client.aclose()
            raise
        self._idle[url].append(client)

    def _new_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=httpx.Timeout(self._timeout, connect=min(self._timeout, _CONNECT_SECONDS)),
            verify=self._tls,
            # Prompts and the key go to the named server alone, through no proxy.
            trust_env=False,
        )

    def _parsed(self, path: str, data: bytes) -> JsonObject:
        with expecting(f"JSON at {path}"):
            event: JsonObject = json.loads(data.decode(errors="replace"))
            if not (error := event.get("error")):
                return event
        # A stream has sent its status before it can fail.
        if isinstance(error, dict) and (error.get("code") == 400 or error.get("type") == "invalid_request_error"):
            raise RefusedError(f"refused the request: {self._cause(data)}")
        raise TransientError(f"failed ({self._cause(data)}): see its log")

    def _status_error(self, path: str, response: httpx.Response, data: bytes) -> ServerError:
        status = response.status_code
        if status in (401, 403):
            return ServerError(f"{'refused the' if self._key else 'wants an'} API key: set {KEY_VARIABLE} to its key")
        if status in (400, 413, 422):
            return RefusedError(f"refused the request: {self._cause(data)}")
        answered = f"answered {status} at {path} ({self._cause(data)})"
        if status in (408, 429) or (status >= 500 and status != 501):
            wait = response.headers.get("retry-after", "")
            way_out = "lower max_num_seqs" if status == 429 else "see its log"
            return TransientError(f"{answered}: {way_out}", float(wait) if wait.isdecimal() else 0.0)
        return ServerError(f"{answered}: give the URL of vLLM or tokenseam, as in http://host:8000")

    def _cause(self, data: bytes) -> str:
        said: Any = data.decode(errors="replace")
        with suppress(ValueError):
            said = json.loads(said)
        for name in ("error", "message", "detail"):
            if isinstance(said, dict) and name in said:
                said = said[name]
        return self._quoted(str(said)) or "no reason given"

    def _quoted(self, text: str) -> str:
        """The text on one line, and without the API key, which a server may echo."""
        if self._key:
            text = text.replace(self._key, "[key]")
        return " ".join(text.split())[:_QUOTED_CHARACTERS]


async def _events(response: httpx.Response) -> AsyncIterator[bytes]:
    """Each event's data. httpx's own lines also end at U+2028 and U+0085, which vLLM writes unescaped."""
    rest = b""
    async for received in response.aiter_bytes():
        *lines, rest = (rest + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                yield data
