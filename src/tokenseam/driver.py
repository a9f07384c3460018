"""Runs an engine for callers in Python, on a thread of its own.

Ctrl-C can raise an exception between any two lines of the main thread. So no caller touches the engine or holds a
lock: it puts a task in a queue and waits on another, and each of those is one call that cannot be left half done.
"""

import os
import sys
import threading
import weakref
from _thread import start_new_thread
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from tokenseam.engine.interface import Engine
from tokenseam.engine.requests import Request

Reply = list[Any] | BaseException

# On Windows, Ctrl-C is heard only when a wait ends.
_WAIT_SECONDS = 0.1
# The garbage collector may close a stream on a thread that holds a lock which the engine needs, such as logging's.
_CANCEL_SECONDS = 5


class _TaskThread:
    """Runs tasks in order, in the process that made it. Between tasks it sleeps, and keeps no model alive."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._claim = threading.Lock()
        self._process, self._ident = os.getpid(), 0

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._ident

    @property
    def has_started(self) -> bool:
        return self._process == os.getpid() and self._claim.locked()

    def submit(self, task: Callable[[], None]) -> None:
        if not self.has_started:
            # `Thread.start` takes locks that an interrupt could leave held. If two threads start, only one serves.
            start_new_thread(self._serve, ())
        self._tasks.put(task)

    def stop(self) -> None:
        self._tasks.put(None)

    def _serve(self) -> None:
        if self._claim.acquire(blocking=False):
            self._ident = threading.get_ident()
            while task := self._tasks.get():
                task()
                del task


@dataclass(eq=False)
class _Caller:
    """One caller's requests. Only the engine's thread changes it."""

    replies: "weakref.ref[SimpleQueue[Reply]]"
    """Weak, so that a caller that is gone without a word is noticed."""
    read: Callable[[Any], Any]
    streams: bool
    open: dict[Request, None] = field(default_factory=dict)
    news: dict[Request, None] = field(default_factory=dict)
    """The requests that have advanced since they were read."""


class Driver:
    """The engine steps while some caller waits, and once more after it has handed a stream a piece.

    So it works while the caller reads that piece, and a stream that nobody reads costs only that one step.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._threads: dict[int, _TaskThread] = {}
        self._process = os.getpid()
        self._calls: dict[_Caller, None] = {}
        self._call_of: dict[Request, _Caller] = {}
        self._waiting: dict[_Caller, None] = {}
        self._outbox: list[tuple[SimpleQueue[Reply] | None, Reply]] = []
        self._is_in_task = self._is_step_queued = self._runs_ahead = False

    def run(
        self, requests: Iterable[Request], read: Callable[[Any], Any], streams: bool, at_once: int | None = None
    ) -> Generator[Any, None, None]:
        """Yield `read(request)` as each request ends and, with `streams`, as it advances. Closing cancels the rest."""
        unsent, replies = iter(requests), SimpleQueue[Reply]()
        call = _Caller(weakref.ref(replies), read, streams)
        try:
            while (added := list(islice(unsent, at_once and at_once - len(call.open)))) or call.open:
                self._submit(partial(self._wait, call, added))
                yield from _received(replies)
        except BaseException:
            if not sys.is_finalizing():
                cancelled = self._execute(partial(self._cancel, call))
                with suppress(Empty):
                    cancelled.get(timeout=0 if self._thread().is_current else _CANCEL_SECONDS)
            raise

    def reset_prefix_cache(self) -> None:
        _received(self._execute(self._engine.reset_prefix_cache))

    def _execute(self, action: Callable[[], None]) -> SimpleQueue[Reply]:
        """Have the engine's thread run the action, whose error is the caller's alone. The queue says when it has."""
        replies = SimpleQueue[Reply]()

        def task() -> None:
            try:
                action()
                self._outbox.append((replies, []))
            except BaseException as error:
                self._outbox.append((replies, error))

        self._submit(task)
        return replies

    def _thread(self) -> _TaskThread:
        """This process's own, since a fork copies no thread."""
        if (process := os.getpid()) not in self._threads:
            thread = _TaskThread()
            weakref.finalize(self, self._finalize, weakref.ref(self), thread)
            self._threads.setdefault(process, thread)
        return self._threads[process]

    @staticmethod
    def _finalize(reference: "weakref.ref[Driver]", thread: _TaskThread) -> None:
        if (driver := reference()) is None:
            thread.stop()
        elif thread.has_started:
            # Some libraries abort the process if it exits while they compute, so the step under way is awaited.
            _received(driver._execute(driver._stop_stepping))

    def _submit(self, task: Callable[[], None]) -> None:
        self._thread().submit(partial(self._run_task, task))

    # All that follows runs on the engine's thread.

    def _run_task(self, task: Callable[[], None]) -> None:
        try:
            if self._process != os.getpid():
                self._take_over_from_parent()
            self._is_in_task = True
            for call in [each for each in self._calls if each.replies() is None]:
                self._cancel(call)
            task()
            for call in [each for each in self._waiting if each.news or not self._engine.busy]:
                self._answer(call)
        except BaseException as error:
            self._outbox += [(call.replies(), error) for call in self._waiting]
            self._stop_stepping()
            self._note_ended()
        if (self._waiting or self._runs_ahead) and not self._is_step_queued:
            self._is_step_queued = True
            self._submit(self._step)
        # Replies go last, so that a caller that forks on getting one finds no task under way.
        outbox, self._outbox, self._is_in_task = self._outbox, [], False
        for replies, reply in outbox:
            if replies is not None:
                replies.put(reply)

    def _take_over_from_parent(self) -> None:
        """After a fork, the callers that waited are gone, and a task that was under way is never finished."""
        self._process, self._is_step_queued = os.getpid(), False
        self._threads = {self._process: self._thread()}
        if self._is_in_task:
            self._engine.reset()
            self._note_ended()
        for call in list(self._waiting):
            self._cancel(call)

    def _wait(self, call: _Caller, added: list[Request]) -> None:
        self._calls[call] = self._waiting[call] = None
        for request in added:
            call.open[request], self._call_of[request] = None, call
            try:
                self._engine.add(request)
            except Exception as error:
                request.abort(error)
        self._note(request for request in added if request.done)

    def _step(self) -> None:
        is_wanted = self._waiting or self._runs_ahead
        self._is_step_queued = self._runs_ahead = False
        if is_wanted and self._engine.busy:
            self._note(self._engine.step())

    def _note(self, advanced: Iterable[Request]) -> None:
        for request in advanced:
            if (call := self._call_of.get(request)) and (call.streams or request.done or request.error):
                call.news[request] = None

    def _note_ended(self) -> None:
        """A reset ends requests without returning them from a step."""
        self._note(request for request in self._call_of if request.done)

    def _answer(self, call: _Caller) -> None:
        """With no news the engine is idle, which means that a reset has ended the call's requests."""
        advanced, call.news = list(call.news or call.open), {}
        reply: Reply
        try:
            reply = [call.read(request) for request in advanced]
            for request in advanced:
                if request.error:
                    raise request.error
                if request.done:
                    del call.open[request], self._call_of[request]
        except Exception as error:
            reply = error
        del self._waiting[call]
        if not call.open:
            del self._calls[call]
        elif call.streams and isinstance(reply, list):
            self._runs_ahead = True
        self._outbox.append((call.replies(), reply))

    def _stop_stepping(self) -> None:
        self._waiting.clear()
        self._runs_ahead = False

    def _cancel(self, call: _Caller) -> None:
        self._calls.pop(call, None)
        self._waiting.pop(call, None)
        while call.open:
            request, _ = call.open.popitem()
            self._call_of.pop(request, None)
            self._engine.cancel(request)


def _received(replies: SimpleQueue[Reply]) -> list[Any]:
    while True:
        try:
            reply = replies.get(timeout=_WAIT_SECONDS)
        except Empty:
            continue
        if isinstance(reply, BaseException):
            raise reply
        return reply
