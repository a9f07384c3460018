"""Answers one generation request in any protocol, streamed or whole, and cancels it if the client disconnects."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tokenseam.job import Job, join_results
from tokenseam.results import Result
from tokenseam.server.errors import ApiError, as_api_error
from tokenseam.server.json_text import in_parts, json_in_steps, to_json
from tokenseam.server.schema import GenerationRequest, Object
from tokenseam.server.service import Service
from tokenseam.server.worker import Submission, log

# Proxies and clients give up on a stream that is silent for long, as it is during a long prefill.
KEEP_ALIVE_SECONDS = 5.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

Event = Object | str
"""The data of a server-sent event, or its whole text."""


@dataclass
class Usage:
    """Counts of tokens. The cached ones are among the prompt's, and those of reasoning among the outputs'."""

    prompt: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0


class GenerationResponse(Response, ABC):
    """The base of each protocol's adapter, which says how to make its jobs and how to write their results."""

    names_events: ClassVar[bool] = False
    """Whether a stream gives each event's type on a line of its own."""

    def __init__(self, service: Service, request: GenerationRequest, sequences: int = 1) -> None:
        super().__init__()
        self.service, self.model, self.usage = service, service.model_name(request.model), Usage()
        self._streams, self._sequences = request.stream, sequences
        self._arrived_at = time.monotonic()
        self._counted_prompts: set[int] = set()

    @abstractmethod
    def prepare(self) -> list[Job]:
        """Encode and check the request. Runs off the event loop."""

    @abstractmethod
    def whole(self, results: Sequence[Result]) -> Object:
        """The body of a reply that is not streamed."""

    def opening(self) -> Iterable[Event]:
        """The events that are sent before the prompt has run."""
        return ()

    @abstractmethod
    def events(self, result: Result) -> Iterable[Event]: ...

    @abstractmethod
    def closing(self) -> Iterable[Event]: ...

    @abstractmethod
    def failing(self, error: ApiError) -> Iterable[Event]:
        """The events that end a stream in place of `closing`."""

    def keep_alive(self) -> Event:
        return ": keep-alive\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(send))
        # The body has been read, so the next message says that the client has left.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
        await asyncio.wait([answering])
        if answering.cancelled():
            self.service.metrics.disconnects += 1
        else:
            answering.result()

    async def _answer(self, send: Send) -> None:
        with self.service.admitted(self._sequences):
            jobs = await asyncio.to_thread(self.prepare)
            self.usage.prompt = sum(len(job.request.prompt) for job in jobs)
            with self.service.worker.running(jobs, self._streams) as submission:
                await (self._stream if self._streams else self._send_whole)(submission, send)
        metrics = self.service.metrics
        metrics.latency.observe(time.monotonic() - self._arrived_at)
        if submission.first_result_at:
            metrics.time_to_first_token.observe(submission.first_result_at - self._arrived_at)

    async def _send_whole(self, submission: Submission, send: Send) -> None:
        parts = await asyncio.to_thread(self._whole_body, await submission.next_results() or [])
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts)))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_parts(parts, send, is_end=True)

    def _whole_body(self, pieces: list[Result]) -> list[bytes]:
        for piece in pieces:
            self._count(piece)
        return in_parts(json_in_steps(self.whole(join_results(pieces))))

    async def _stream(self, submission: Submission, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        clock, begun = asyncio.get_running_loop().time, set[tuple[int, int]]()
        parts, sent_at = self._written(self.opening()), clock()
        try:
            while True:
                if parts:
                    await _send_parts(parts, send)
                    sent_at = clock()
                # Yield to other requests, since nothing here waits while results are queued.
                await asyncio.sleep(0)
                try:
                    async with asyncio.timeout_at(sent_at + KEEP_ALIVE_SECONDS) as silence:
                        results = await submission.next_results()
                except TimeoutError:
                    if not silence.expired():
                        raise
                    parts = self._written([self.keep_alive()])
                    continue
                if results is None:
                    break
                events = self._events(results)
                # An output's first result may echo the prompt and so be large, so it is written off the event loop.
                if new := {(each.prompt_index, output.index) for each in results for output in each.outputs} - begun:
                    begun |= new
                    parts = await asyncio.to_thread(self._written, events, may_be_large=True)
                else:
                    parts = self._written(events)
            parts = self._written(self.closing())
        except Exception as error:
            # The status 200 has been sent, so the error goes in an event, on which clients raise.
            failure = as_api_error(error)
            if failure.status_code >= 500:
                log.exception("A stream failed.")
            parts = self._written(self.failing(failure))
        await _send_parts(parts, send, is_end=True)

    def _events(self, results: list[Result]) -> Iterator[Event]:
        for result in results:
            self._count(result)
            yield from self.events(result)

    def _written(self, events: Iterable[Event], may_be_large: bool = False) -> list[bytes]:
        def texts(event: Event) -> Iterable[str]:
            if isinstance(event, str):
                return [event]
            name = f"event: {event['type']}\n" if self.names_events else ""
            return [name, "data: ", *(json_in_steps(event) if may_be_large else [to_json(event)]), "\n\n"]

        return in_parts(text for event in events for text in texts(event))

    def _count(self, result: Result) -> None:
        if result.prompt_index not in self._counted_prompts:
            self._counted_prompts.add(result.prompt_index)
            self.usage.cached += result.num_cached_tokens
        self.usage.output += sum(len(output.token_ids) for output in result.outputs)


async def _send_parts(parts: list[bytes], send: Send, is_end: bool = False) -> None:
    for number, part in enumerate(parts, 1):
        await send({"type": "http.response.body", "body": part, "more_body": not is_end or number < len(parts)})
