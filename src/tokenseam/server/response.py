"""Answers one generation request, streamed or whole, and cancels it if the client disconnects."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tokenseam.job import Job, join_results
from tokenseam.results import Output, Result
from tokenseam.server.errors import as_api_error
from tokenseam.server.schema import GenerationRequest, Object
from tokenseam.server.service import Service
from tokenseam.server.worker import Submission, log

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationResponse(Response, ABC):
    """The base of completions and chats, which each say how to make their jobs and how to format their results."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, request: GenerationRequest, prompt_count: int) -> None:
        super().__init__()
        self._service, self._options, self._prompt_count = service, request, prompt_count
        self._arrived_at = time.monotonic()
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.model_name(request.model),
        }
        self._begun: set[int] = set()
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    @abstractmethod
    def prepare(self) -> list[Job]:
        """Encode and check the request. Runs off the event loop."""

    @abstractmethod
    def whole(self, results: Sequence[Result]) -> Object:
        """The fields of a whole response that are particular to this route, such as its choices."""

    @abstractmethod
    def chunks(self, result: Result) -> Iterable[Object]:
        """The same fields for each chunk that one streamed result makes."""

    def ending(self, output: Output) -> Object:
        """The fields that both kinds of choice end with."""
        fields: Object = {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        return fields | {"token_ids": output.token_ids} if self._options.return_token_ids else fields

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        # The body has been read, so the next message says that the client has left.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        await asyncio.wait([answering])
        if answering.cancelled():
            self._service.metrics.disconnects += 1
        else:
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admitted(self._prompt_count * self._options.width):
            jobs = await asyncio.to_thread(self.prepare)
            with self._service.worker.running(jobs, self._options.stream) as submission:
                if self._options.stream:
                    await self._stream(submission, send)
                else:
                    body = await asyncio.to_thread(self._whole_body, await submission.next_results() or [])
                    await Response(body, media_type="application/json")(scope, receive, send)
        metrics = self._service.metrics
        metrics.latency.observe(time.monotonic() - self._arrived_at)
        if submission.first_result_at:
            metrics.time_to_first_token.observe(submission.first_result_at - self._arrived_at)

    def _whole_body(self, pieces: list[Result]) -> str:
        for piece in pieces:
            self._count(piece)
        return _json(self._head | self.whole(join_results(pieces)) | {"usage": self._usage()})

    async def _stream(self, submission: Submission, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = ""
        try:
            while results := await submission.next_results():
                # A prompt's first result may echo the prompt and so be large, so it is formatted off the event loop.
                is_large = any(result.prompt_index not in self._begun for result in results)
                events = await asyncio.to_thread(self._events, results) if is_large else self._events(results)
                await send({"type": "http.response.body", "body": events, "more_body": True})
                # Yield to other requests, since neither call above waits while results are queued.
                await asyncio.sleep(0)
            if self._options.stream_options.include_usage:
                ending = _event(self._head | {"choices": [], "usage": self._usage()})
        except Exception as error:
            # The status 200 has been sent, so the error goes in an event, on which OpenAI's clients raise.
            failure = as_api_error(error)
            if failure.status_code >= 500:
                log.exception("A stream failed.")
            ending = _event(failure.body())
        await send({"type": "http.response.body", "body": f"{ending}data: [DONE]\n\n".encode()})

    def _events(self, results: list[Result]) -> bytes:
        options, events = self._options.stream_options, []
        for result in results:
            self._count(result)
            usage = self._usage() if options.continuous_usage_stats else None
            tail = {"usage": usage} if usage or options.include_usage else {}
            events += [_event(self._head | chunk | tail) for chunk in self.chunks(result)]
        return "".join(events).encode()

    def _count(self, result: Result) -> None:
        if result.prompt_index not in self._begun:
            self._begun.add(result.prompt_index)
            self._prompt_tokens += len(result.prompt_token_ids)
            self._cached_tokens += result.num_cached_tokens
        self._completion_tokens += sum(len(output.token_ids) for output in result.outputs)

    def _usage(self) -> Object:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def _event(value: Any) -> str:
    return f"data: {_json(value)}\n\n"


def _json(value: Any) -> str:
    # ASCII, because some clients also break a stream's lines at U+2028 and U+0085.
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
