"""Spreads tasks over the servers, and hands each response to its task on the caller's thread."""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from tokenseam.engine.generation import Generation
from tokenseam.engine.interface import Engine, Load, Stats
from tokenseam.engine.requests import Request
from tokenseam.engine.sampling import Sampling
from tokenseam.engine.scoring import Scoring
from tokenseam.errors import TokenseamError
from tokenseam.params import SamplingParams
from tokenseam.remote.generation import ListLimits, OutputTask
from tokenseam.remote.tasks import PromptTask, ScoreTask, Task
from tokenseam.remote.transport import ATTEMPTS, Event, Transport, pause_after
from tokenseam.remote.wire import COMPLETIONS, RefusedError, ResponseReader, ServerError, TransientError

# How long a step waits for a response, and so how long its caller may take to add or cancel a request.
_WAIT_SECONDS = 0.01
_AVOID_SECONDS = 10


@dataclass(eq=False)
class Server:
    url: str
    model: str
    window: int
    is_tokenseam: bool
    bias_fault: str | None = None
    """Why it takes no logit_bias, if it takes none."""
    logprobs_fault: str | None = None
    """Why its log-probabilities cannot be used, if they cannot."""
    failed_at: float = -math.inf


@dataclass(eq=False)
class _OpenCall:
    task: Task
    server: Server
    reader: ResponseReader
    future: Future[None] = field(init=False)


class RemoteEngine(Engine):
    def __init__(self, transport: Transport, servers: Sequence[Server], vocab_size: int, max_calls: int) -> None:
        self.servers = servers
        self.vocab_size = vocab_size
        self.stats = Stats()
        self._transport, self._max_calls = transport, max_calls
        bias_fault = next(filter(None, (server.bias_fault for server in servers)), None)
        self._limits = ListLimits(not all(server.is_tokenseam for server in servers), bias_fault)
        self._tasks: dict[Request, set[Task]] = {}
        self._waiting: dict[Hashable, OrderedDict[Task, None]] = {}
        """By caller, each of which has at least one."""
        self._calls: dict[Task, _OpenCall] = {}
        self._events: SimpleQueue[tuple[_OpenCall, Event]] = SimpleQueue()
        self._updated: dict[Request, None] = {}

    def check_options(self, params: SamplingParams, sampling: Sampling) -> None:
        if params.num_beams > 1:
            raise TokenseamError("num_beams cannot work with a remote backend, which gives no logits: drop one of them")
        if params.logprob_token_ids:
            raise TokenseamError("logprob_token_ids cannot work with a remote backend: drop one of them")
        self._limits.check_bias(sampling)
        restarting = {
            "so long a list of allowed_token_ids": self._limits.is_too_long(sampling),
            "bad_words": params.bad_words,
            "structured_outputs": params.structured_outputs,
            "min_tokens": params.min_tokens,
            "token_healing": params.token_healing,
            "no_repeat_ngram_size": sampling.no_repeat_ngram_size,
        }
        if (penalty := sampling.output_penalty) and (rule := next(filter(restarting.get, restarting), None)):
            raise TokenseamError(
                f"{rule} cannot work with {penalty} on a remote backend, which would lose count whenever the output "
                "is taken up again: drop one, or use repetition_penalty"
            )

    def add(self, request: Request) -> None:
        self.stats.prompt_tokens += request.prompt_tokens
        tasks, needs_logprobs = self._split(request)
        faults = [server.logprobs_fault for server in self.servers if server.logprobs_fault]
        if needs_logprobs and faults:
            request.error = TokenseamError(f"scores and log-probabilities are not to be had, since {faults[0]}")
        if request.error or not tasks:
            request.done = True
            return
        self._tasks[request] = set(tasks)
        self._waiting.setdefault(request.caller, OrderedDict()).update(dict.fromkeys(tasks))

    def cancel(self, request: Request) -> None:
        request.done = True
        for task in self._tasks.pop(request, ()):
            self._stop_waiting(task)
            if task in self._calls:
                self._close_call(self._calls[task])

    def reset(self, cause: Exception | None = None) -> None:
        for request in self._tasks:
            request.abort(cause)
        for call in self._calls.values():
            call.future.cancel()
        self._tasks, self._waiting, self._calls = {}, {}, {}

    def reset_prefix_cache(self) -> None:
        raise TokenseamError("a remote backend's prefix cache is the server's: reset it there")

    def load(self) -> Load:
        return Load(len(self._calls), sum(map(len, self._waiting.values())))

    def check_integrity(self) -> None:
        tasks = [task for each in self._tasks.values() for task in each]
        waiting = [task for each in self._waiting.values() for task in each]
        if len(tasks) != len(self._calls) + len(waiting) or set(tasks) != {*self._calls, *waiting}:
            raise AssertionError("a task is lost, or is both waiting and running")

    def _step(self) -> list[Request]:
        """Send as many calls as there is room for, and wait a moment for responses."""
        self._updated = {}
        self._send_waiting()
        with suppress(Empty):
            for _ in range(max(self._events.qsize(), bool(self._calls))):
                self._receive(*self._events.get(timeout=_WAIT_SECONDS))
        self._send_waiting()
        self.stats.steps += bool(self._updated)
        return list(self._updated)

    def _split(self, request: Request) -> tuple[list[Task], bool]:
        """A request's tasks, and whether they need log-probabilities."""
        if isinstance(request, Scoring):
            # In this order, items that share a prefix reach a server's cache together.
            return [ScoreTask(request, item) for item in request.by_prefix], True
        assert isinstance(request, Generation)
        tasks: list[Task] = [PromptTask(request.prompt_seq)] if request.prompt_seq.targets else []
        needs_logprobs = bool(tasks) or request.top is not None
        if request.max_tokens:
            tasks += [
                OutputTask(request, each, self.vocab_size, self.stats, self._limits) for each in request.completions
            ]
        return tasks, needs_logprobs

    def _send_waiting(self) -> None:
        while self._waiting and (server := self._free_server()):
            task = next(iter(self._waiting[self._next_caller()]))
            self._stop_waiting(task)
            with self._isolating_errors(task, server):
                self._send(task, server)

    def _next_caller(self) -> Hashable:
        """The waiting caller with the fewest open calls. Among equals, the one that has waited longest."""
        open_calls = Counter(task.request.caller for task in (self._calls if len(self._waiting) > 1 else ()))
        return min(self._waiting, key=lambda caller: open_calls[caller])

    def _stop_waiting(self, task: Task) -> None:
        if task in (tasks := self._waiting.get(task.request.caller, OrderedDict())):
            del tasks[task], self._waiting[task.request.caller]
            if tasks:
                # The caller goes to the back of the line.
                self._waiting[task.request.caller] = tasks

    def _free_server(self) -> Server | None:
        """The least busy server that has not just failed. If all have, the one that failed longest ago."""
        healthy = [server for server in self.servers if server.failed_at < time.monotonic() - _AVOID_SECONDS]
        candidates = healthy or [min(self.servers, key=lambda server: server.failed_at)]
        open_calls = Counter(call.server for call in self._calls.values())
        server = min(candidates, key=lambda server: open_calls[server])
        return server if open_calls[server] < self._max_calls else None

    def _send(self, task: Task, server: Server) -> None:
        body = task.body()
        if body is None:
            self._finish(task)
            return
        if task.request.cache_salt is not None:
            body["cache_salt"] = task.request.cache_salt
        call, events = _OpenCall(task, server, ResponseReader(body, self.vocab_size)), self._events
        call.future = self._transport.send(
            server.url, COMPLETIONS, body | {"model": server.model}, lambda each: events.put((call, each)), task.pause
        )
        self._calls[task] = call

    def _receive(self, call: _OpenCall, event: Event) -> None:
        task, server = call.task, call.server
        if self._calls.get(task) is not call:
            return
        with self._isolating_errors(task, server):
            try:
                if not isinstance(event, dict):
                    raise event or TransientError("ended its answer before the output had ended: see its log")
                chunk = call.reader.read(event)
            except TransientError as error:
                self._retry(call, error)
                return
            if not chunk.ids and not chunk.is_last:
                return
            task.failures, task.pause, server.failed_at = 0, 0.0, -math.inf
            self._updated[task.request] = None
            if task.read(chunk) and not chunk.is_last:
                return
            # A complete answer is left to close by itself, which keeps its connection for the next request.
            self._close_call(call, interrupt=not chunk.is_last)
            if task.finished:
                self._finish(task)
            else:
                # The next call goes to the same server, whose cache holds the output so far.
                self._send(task, server)

    def _retry(self, call: _OpenCall, error: TransientError) -> None:
        task = call.task
        task.failures += 1
        call.server.failed_at = time.monotonic()
        if task.failures == ATTEMPTS:
            raise ServerError(f"failed {ATTEMPTS} times in a row, and at last {error}")
        task.pause = pause_after(task.failures, error)
        self._close_call(call)
        tasks = self._waiting.setdefault(task.request.caller, OrderedDict())
        tasks[task] = None
        tasks.move_to_end(task, last=False)

    def _close_call(self, call: _OpenCall, interrupt: bool = True) -> None:
        del self._calls[call.task]
        if interrupt:
            call.future.cancel()

    def _finish(self, task: Task) -> None:
        request = task.request
        self._updated[request] = None
        self._tasks[request].remove(task)
        if not self._tasks[request]:
            self.cancel(request)

    @contextmanager
    def _isolating_errors(self, task: Task, server: Server) -> Iterator[None]:
        """An error ends only the task's own request. It counts as the caller's only if the server refused it."""
        try:
            yield
        except Exception as error:
            task.request.error = error
            if isinstance(error, ServerError):
                kind = TokenseamError if isinstance(error, RefusedError) else ConnectionError
                task.request.error = kind(f"{server.url} {error}")
            self._updated[task.request] = None
            self.cancel(task.request)
