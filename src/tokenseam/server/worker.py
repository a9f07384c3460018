"""The one thread that touches the engine. The event loop hands it jobs and gets their results back, step by step."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from queue import SimpleQueue

from tokenseam.engine.interface import Engine
from tokenseam.engine.requests import Request
from tokenseam.job import Job
from tokenseam.results import Result
from tokenseam.server.request_log import EngineWork, current_work

# uvicorn's logger is used because ours prints each record on one line, which would flatten a traceback.
log = logging.getLogger("uvicorn.error")

Update = list[Result] | Exception | None
"""Results, a failure, or the end."""


@dataclass(eq=False)
class Submission:
    """One HTTP request's jobs. Its queue has no bound, so a client that reads slowly never holds up the engine."""

    jobs: Sequence[Job]
    streams: bool
    work: EngineWork
    queue: asyncio.Queue[Update] = field(default_factory=asyncio.Queue)
    unsent: list[Result] = field(default_factory=list)
    finished_jobs: int = 0

    @property
    def first_result_at(self) -> float | None:
        return self.work.first_result_at

    async def next_results(self) -> list[Result] | None:
        update = await self.queue.get()
        if isinstance(update, Exception):
            self.work.has_failed = True
            raise update
        return update


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._open: dict[Request, tuple[Job, Submission]] = {}
        self._outbox: list[tuple[Submission, Update]] = []
        self._thread = threading.Thread(target=self._run, name="tokenseam engine", daemon=True)
        self._publish()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    @contextmanager
    def running(self, jobs: Sequence[Job], streams: bool) -> Iterator[Submission]:
        """Submit the jobs. Leaving the block cancels what is left of them before the engine's next step."""
        if not self.alive:
            raise RuntimeError("the engine's thread has ended")
        submission = Submission(jobs, streams, work := current_work.get(EngineWork()))
        work.prompt_tokens = sum(job.request.prompt_tokens for job in jobs)
        self._commands.put(lambda: self._add(submission))
        try:
            yield submission
        finally:
            work.cached_tokens = sum(job.request.prompt_seq.num_cached_tokens or 0 for job in jobs)
            self._commands.put(lambda: self._cancel(submission))

    def _run(self) -> None:
        while True:
            try:
                if not self._run_once():
                    return
            except Exception as error:
                log.exception("The engine failed, so its open requests and its prefix cache are dropped.")
                # A RuntimeError becomes a 500, where a TokenseamError would blame the clients with a 400.
                failure = RuntimeError(f"the engine failed: {error!r}")
                self._outbox += [
                    (submission, failure) for submission in {submission for _, submission in self._open.values()}
                ]
                self._open.clear()
                self._engine.reset()
            finally:
                self._publish()

    def _run_once(self) -> bool:
        """Run the queued commands, or wait for one if the engine is idle, and then one step. False means stop."""
        for _ in range(self._commands.qsize() or (0 if self._engine.busy else 1)):
            command = self._commands.get()
            if command is None:
                return False
            command()
        if self._engine.busy:
            self._collect(self._engine.step())
        return True

    def _add(self, submission: Submission) -> None:
        self._open |= {job.request: (job, submission) for job in submission.jobs}
        caller = object()
        for job in submission.jobs:
            job.request.caller = caller
            self._engine.add(job.request)
        self._collect([job.request for job in submission.jobs if job.request.done])

    def _cancel(self, submission: Submission) -> None:
        for job in submission.jobs:
            if self._open.pop(job.request, None):
                self._engine.cancel(job.request)

    def _collect(self, requests: Iterable[Request]) -> None:
        updated: dict[Submission, None] = {}
        for request in requests:
            if request not in self._open:
                continue
            job, submission = self._open[request]
            try:
                result = job.take()
            except Exception as error:
                self._cancel(submission)
                self._outbox.append((submission, error))
                continue
            if result:
                submission.unsent.append(result)
                submission.work.first_result_at = submission.first_result_at or time.monotonic()
                submission.work.output_tokens += sum(len(output.token_ids) for output in result.outputs)
            if job.done:
                del self._open[request]
                submission.finished_jobs += 1
            updated[submission] = None
        for submission in updated:
            is_over = submission.finished_jobs == len(submission.jobs)
            if submission.unsent and (submission.streams or is_over):
                self._outbox.append((submission, submission.unsent))
                submission.unsent = []
            if is_over:
                self._outbox.append((submission, None))

    def _publish(self) -> None:
        """Copy the engine's statistics for other threads, and hand a step's updates to the event loop together."""
        self.stats, self.load = replace(self._engine.stats), self._engine.load()
        if self._outbox:
            self._loop.call_soon_threadsafe(_deliver, self._outbox)
            self._outbox = []


def _deliver(outbox: list[tuple[Submission, Update]]) -> None:
    for submission, update in outbox:
        submission.queue.put_nowait(update)
