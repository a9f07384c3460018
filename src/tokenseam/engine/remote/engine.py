"""Shares tasks among the servers, and hands each answer to its task on the caller's thread."""

import math
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from tokenseam.engine.engine import Load
from tokenseam.engine.remote.generation import OutputTask, RemoteGeneration
from tokenseam.engine.remote.tasks import PromptTask, ScoreTask, Task
from tokenseam.engine.remote.transport import ATTEMPTS, News, Transport, pause_after
from tokenseam.engine.remote.wire import COMPLETIONS, PassingError, Reader, Refusal, ServerError
from tokenseam.engine.requests import Request, Stats
from tokenseam.engine.scoring import Scoring
from tokenseam.errors import TokenseamError

# How long a step waits for news, and so how long its caller may take to add or cancel a request.
_WAIT_SECONDS = 0.01
_SHUN_SECONDS = 10


@dataclass(eq=False)
class Server:
    url: str
    model: str
    window: int
    logprobs_fault: str | None = None
    """Why its log-probabilities are of no use."""
    open_calls: int = 0
    failed_at: float = -math.inf


@dataclass(eq=False)
class _Call:
    task: Task
    server: Server
    reader: Reader
    future: Future[None] = field(init=False)


class RemoteEngine:
    """Not thread-safe: one thread adds, cancels and steps."""

    def __init__(self, transport: Transport, servers: Sequence[Server], vocab_size: int, max_calls: int) -> None:
        self.servers = servers
        self.vocab_size = vocab_size
        self.stats = Stats()
        self._transport, self._max_calls = transport, max_calls
        self._tasks: dict[Request, set[Task]] = {}
        self._waiting: OrderedDict[Task, None] = OrderedDict()
        self._calls: dict[Task, _Call] = {}
        self._news: SimpleQueue[tuple[_Call, News]] = SimpleQueue()
        self._moved: dict[Request, None] = {}

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def add(self, request: Request) -> None:
        tasks, needs_logprobs = self._split(request)
        faults = [server.logprobs_fault for server in self.servers if server.logprobs_fault]
        if needs_logprobs and faults:
            request.error = TokenseamError(f"scores and log-probabilities are not to be had, since {faults[0]}")
        if request.error or not tasks:
            request.done = True
            return
        self._tasks[request] = set(tasks)
        self._waiting.update(dict.fromkeys(tasks))

    def cancel(self, request: Request) -> None:
        request.done = True
        for task in self._tasks.pop(request, ()):
            self._waiting.pop(task, None)
            if task in self._calls:
                self._hang_up(self._calls[task])

    def step(self) -> list[Request]:
        """Send what there is room for, wait a moment for answers, and return the requests that have news."""
        try:
            self._moved = {}
            self._send_waiting()
            with suppress(Empty):
                for _ in range(max(self._news.qsize(), bool(self._calls))):
                    self._hear(*self._news.get(timeout=_WAIT_SECONDS))
            self._send_waiting()
            self.stats.steps += bool(self._moved)
            return list(self._moved)
        except BaseException as error:
            # An interrupt can strike between any two lines, so no bookkeeping is trusted after one.
            self.reset(error if isinstance(error, Exception) else None)
            raise

    def reset(self, cause: Exception | None = None) -> None:
        """Drop all work. The servers keep their prefix caches."""
        for request in self._tasks:
            request.done = True
            request.error = cause or TokenseamError("the engine was interrupted or reset: send the request again")
        for call in self._calls.values():
            call.future.cancel()
        for server in self.servers:
            server.open_calls = 0
        self._tasks, self._waiting, self._calls = {}, OrderedDict(), {}

    def forget_prefixes(self) -> None:
        raise TokenseamError("a remote backend's prefix cache is the server's: reset it there")

    def load(self) -> Load:
        return Load(len(self._calls), len(self._waiting), 0, 0)

    def check_integrity(self) -> None:
        tasks = [task for each in self._tasks.values() for task in each]
        if len(tasks) != len(self._calls) + len(self._waiting) or set(tasks) != {*self._calls, *self._waiting}:
            raise AssertionError("a task is lost, or is both waiting and running")
        if sum(server.open_calls for server in self.servers) != len(self._calls):
            raise AssertionError("a server's count of open calls is wrong")

    def _split(self, request: Request) -> tuple[list[Task], bool]:
        """A request's tasks, and whether they need log-probabilities."""
        if isinstance(request, Scoring):
            self.stats.prompt_tokens += sum(len(item.ids) for item in request.items)
            # In this order, those that share a prefix reach a server's cache together.
            items = sorted((item for item in request.items if item.start < len(item.ids)), key=lambda item: item.ids)
            return [ScoreTask(request, item) for item in items], True
        assert isinstance(request, RemoteGeneration)
        self.stats.prompt_tokens += len(request.prompt)
        tasks: list[Task] = [PromptTask(request.prompt_track)] if request.prompt_track.targets else []
        needs_logprobs = bool(tasks) or request.top is not None
        if request.max_tokens:
            tasks += [OutputTask(request, each, self.vocab_size, self.stats) for each in request.completions]
        return tasks, needs_logprobs

    def _send_waiting(self) -> None:
        while self._waiting and (server := self._free_server()):
            task, _ = self._waiting.popitem(last=False)
            with self._failing_alone(task, server):
                self._send(task, server)

    def _free_server(self) -> Server | None:
        """The least busy of those that have not just failed. If all have, the one that failed longest ago."""
        sound = [server for server in self.servers if server.failed_at < time.monotonic() - _SHUN_SECONDS]
        candidates = sound or [min(self.servers, key=lambda server: server.failed_at)]
        server = min(candidates, key=lambda server: server.open_calls)
        return server if server.open_calls < self._max_calls else None

    def _send(self, task: Task, server: Server) -> None:
        body = task.body()
        if body is None:
            self._finish(task)
            return
        call, news = _Call(task, server, Reader(body, self.vocab_size)), self._news
        call.future = self._transport.send(
            server.url, COMPLETIONS, body | {"model": server.model}, lambda each: news.put((call, each)), task.pause
        )
        self._calls[task] = call
        server.open_calls += 1

    def _hear(self, call: _Call, news: News) -> None:
        task, server = call.task, call.server
        if self._calls.get(task) is not call:
            return
        with self._failing_alone(task, server):
            try:
                if not isinstance(news, dict):
                    raise news or PassingError("ended its answer before the output had ended: see its log")
                piece = call.reader.read(news)
            except PassingError as error:
                self._retry(call, error)
                return
            if not piece.ids and not piece.is_last:
                return
            task.failures, task.pause, server.failed_at = 0, 0.0, -math.inf
            self._moved[task.request] = None
            if task.read(piece) and not piece.is_last:
                return
            # A complete answer is left to close by itself, which keeps its connection for the next request.
            self._hang_up(call, interrupt=not piece.is_last)
            if task.finished:
                self._finish(task)
            else:
                # To the same server, whose cache holds the output so far.
                self._send(task, server)

    def _retry(self, call: _Call, error: PassingError) -> None:
        task = call.task
        task.failures += 1
        call.server.failed_at = time.monotonic()
        if task.failures == ATTEMPTS:
            raise ServerError(f"failed {ATTEMPTS} times in a row, and at last {error}")
        task.pause = pause_after(task.failures, error)
        self._hang_up(call)
        self._waiting[task] = None
        self._waiting.move_to_end(task, last=False)

    def _hang_up(self, call: _Call, interrupt: bool = True) -> None:
        del self._calls[call.task]
        call.server.open_calls -= 1
        if interrupt:
            call.future.cancel()

    def _finish(self, task: Task) -> None:
        request = task.request
        self._moved[request] = None
        self._tasks[request].remove(task)
        if not self._tasks[request]:
            self.cancel(request)

    @contextmanager
    def _failing_alone(self, task: Task, server: Server) -> Iterator[None]:
        """An error ends the task's request and no other. Only a refusal is put down to the caller."""
        try:
            yield
        except Exception as error:
            task.request.error = error
            if isinstance(error, ServerError):
                kind = TokenseamError if isinstance(error, Refusal) else ConnectionError
                task.request.error = kind(f"{server.url} {error}")
            self._moved[task.request] = None
            self.cancel(task.request)
