"""Spreads an evaluation over Ray workers, each with its own copy of the model. All use of Ray is here."""

import importlib
import logging
import math
import os
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tokenseam.checkpoint.lora import open_model
from tokenseam.engine.prefix_tree import shared_length
from tokenseam.errors import TokenseamError, first_line, import_extra
from tokenseam.evaluation.execution.work import Answer, EncodedRequest, EvaluatedModel, codec_facts, local_model
from tokenseam.llm import LLM
from tokenseam.model_options import ModelOptions
from tokenseam.params import check_number
from tokenseam.patching import patched_attributes, patched_environment, restored_environment
from tokenseam.pipeline import load_codec
from tokenseam.runtimes.backends import BACKENDS, backends_named

MAX_SHARD = 256
SHARDS_PER_WORKER = 4
# With a second shard running, a worker's batches stay full while the first one ends.
SHARDS_AT_ONCE = 2
# The run fails after this many lost workers for each one asked for, unless a shard finishes in between.
MAX_LOSSES = 3
CONNECT_SECONDS = 15
_MAY_BE_PATHS = ("model", "base", "chat_template", "tokenizer")

log = logging.getLogger(__name__)


def split_by_prefix(work: Sequence[EncodedRequest], most: int) -> Iterator[range]:
    """Cut the sorted work into shards, each ending where neighbours share the shortest prefix."""
    start = 0
    while len(work) - start > most:
        ends = range(start + most, start + most // 2, -1)
        end = min(ends, key=lambda at: shared_length(work[at - 1].context, work[at].context))
        yield range(start, end)
        start = end
    if work:
        yield range(start, len(work))


@contextmanager
def ray_model(options: ModelOptions, count: int | None, address: str | None) -> Iterator[EvaluatedModel]:
    """The model on `count` workers. With no address, Ray is started here and stopped afterwards."""
    if count is not None:
        check_number("workers", count, Integral, 1, 4096)
    checkpoint = open_model(options.model, options.revision, options.base)
    codec = load_codec(checkpoint, options)
    # Paths are made absolute and the commit is pinned, so that every worker loads the same files.
    paths = {name: Path(given).expanduser() for name in _MAY_BE_PATHS if (given := getattr(options, name))}
    absolute: dict[str, Any] = {name: str(path.absolute()) for name, path in paths.items() if path.exists()}
    options = replace(options, revision=checkpoint.commit, **absolute)
    with _connected(address, (count or 1) * (options.threads or 1)) as ray:
        count, resources = _plan(ray, count, options)
        options = replace(options, threads=resources["num_cpus"])
        remote = ray.remote(max_concurrency=SHARDS_AT_ONCE, **resources)(_Worker)
        pool = _Pool(ray, remote, options, codec_facts(codec), count)
        facts = {name: value for name, value in pool.facts.items() if name != "config.json"}
        yield EvaluatedModel(codec, facts, pool.answer, len(codec.table.token_bytes))


class _Worker:
    def load(self, options: ModelOptions) -> dict[str, Any]:
        llm = LLM(**vars(options))
        self._model = local_model(llm)
        # config.json is a cheap check that each machine's copy of a folder holds the same model.
        return self._model.facts | {"config.json": llm.codec.files.model.config("config.json")}

    def answer(self, work: Sequence[EncodedRequest]) -> list[tuple[int, Answer]]:
        return list(self._model.answer(work, lambda _: None))


class _Pool:
    """Hands each shard to a free worker. A lost worker is replaced, and its shards are run again."""

    def __init__(self, ray: Any, remote: Any, options: ModelOptions, facts: dict[str, Any], count: int) -> None:
        self.facts = facts
        self._ray, self._remote, self._options, self._count = ray, remote, options, count
        self._loading: dict[Any, Any] = {}
        self._alive: set[Any] = set()
        self._free: deque[Any] = deque()
        self._losses = 0
        for _ in range(count):
            self._start()
        while self._loading:
            self._finish_loading(ray.wait(list(self._loading))[0][0])
        self._free = deque([*self._alive] * SHARDS_AT_ONCE)

    def answer(
        self, work: Sequence[EncodedRequest], on_progress: Callable[[int], object]
    ) -> Iterator[tuple[int, Answer]]:
        shards = deque(split_by_prefix(work, min(math.ceil(len(work) / self._count / SHARDS_PER_WORKER), MAX_SHARD)))
        running: dict[Any, tuple[Any, range]] = {}
        while shards or running:
            while shards and self._free:
                worker, shard = self._free.popleft(), shards.popleft()
                running[worker.answer.remote(work[shard.start : shard.stop])] = worker, shard
            (call,), _ = self._ray.wait([*self._loading, *running])
            if call in self._loading:
                self._finish_loading(call)
                continue
            worker, shard = running.pop(call)
            if (answers := self._result(call, worker)) is None:
                shards.appendleft(shard)
                continue
            self._losses = 0
            if worker in self._alive:
                self._free.append(worker)
            on_progress(sum(work[index].size for index in shard))
            yield from ((shard[position], answer) for position, answer in answers)

    def _start(self) -> None:
        worker = self._remote.remote()
        self._alive.add(worker)
        self._loading[worker.load.remote(self._options)] = worker

    def _finish_loading(self, call: Any) -> None:
        worker = self._loading.pop(call)
        for name, value in (facts := self._result(call, worker) or {}).items():
            if self.facts.setdefault(name, value) != value:
                raise TokenseamError(
                    f"a worker's {name} is {str(value)[:70]}, not {str(self.facts[name])[:70]}: set --backend and "
                    "--dtype, and give every machine the same model and packages"
                )
        if facts:
            self._free += [worker] * SHARDS_AT_ONCE

    def _result(self, call: Any, worker: Any) -> Any:
        """A call's result, or None if its worker is lost."""
        try:
            return self._ray.get(call)
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except self._ray.exceptions.RayError as error:
            if worker in self._alive:
                self._replace(worker, first_line(error))
            return None

    def _replace(self, worker: Any, cause: str) -> None:
        self._ray.kill(worker)
        self._alive.remove(worker)
        self._free = deque(each for each in self._free if each in self._alive)
        self._losses += 1
        if self._losses >= MAX_LOSSES * self._count:
            raise TokenseamError(
                f"{self._losses} workers in a row were lost ({cause}): if memory ran out, lower --workers or "
                "--cache-size"
            )
        log.warning("a worker was lost (%s). Its work is run again, and another is started.", cause)
        self._start()


@contextmanager
def _connected(address: str | None, cores: int) -> Iterator[Any]:
    # DISABLE_MULTIPROC keeps lm-eval from forking to resample, which is unsafe with Ray's threads and signal handlers.
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "DISABLE_MULTIPROC": "1"}
    if address is None:
        # Despite its name, this is what keeps Ray's servers on the loopback interface, on Linux too.
        settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with restored_environment(), patched_environment(settings):
        ray = import_extra("ray", "ray", "running on workers")
        with ExitStack() as local:
            options: dict[str, Any] = {}
            if address is None:
                node = importlib.import_module("ray._private.node")
                local.enter_context(patched_attributes(ray._private.ray_constants, ENABLE_RAY_CLUSTER=False))
                # The API server is never started, since it queries cloud metadata servers even with no dashboard.
                local.enter_context(patched_attributes(node.Node, start_api_server=lambda *_, **__: None))
                options = {"include_dashboard": False, "num_cpus": max(cores, os.cpu_count() or 1)}
            try:
                if address not in (None, "auto"):
                    _check_reachable(str(address))
                ray.init(address or "local", logging_level=logging.ERROR, **options)
            except (OSError, ValueError) as error:
                raise TokenseamError(
                    f"cannot reach Ray at {address or 'this machine'} ({first_line(error)}): check that it runs, "
                    "and give --ray-address its head's HOST:PORT"
                ) from error
        try:
            yield ray
        finally:
            ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fail early on a dead address, which Ray itself would retry for many minutes without heeding Ctrl-C."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError("it names no host and port")
    socket.create_connection((parts.hostname, parts.port), timeout=CONNECT_SECONDS).close()


def _plan(ray: Any, count: int | None, options: ModelOptions) -> tuple[int, dict[str, int]]:
    """How many workers, and what each holds: a GPU if the backend can use one, and an equal part of the cores."""
    machines = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    uses_gpu = any(BACKENDS[name].uses_gpu for name in backends_named(options.backend))
    on_gpus = uses_gpu and any(each.get("GPU") for each in machines)
    gpus = int(sum(each.get("GPU", 0) for each in machines))
    count = count or (gpus if on_gpus else len(machines)) or 1

    def room(cores: int) -> int:
        return sum(int(min(each["CPU"] // cores, each.get("GPU", 0) if on_gpus else count)) for each in machines)

    most = int(max((each["CPU"] for each in machines), default=1))
    tried = [options.threads] if options.threads else range(most, 0, -1)
    if not (cores := next((cores for cores in tried if room(cores) >= count), None)):
        each = "a GPU" if on_gpus else f"{tried[-1]} of its cores"
        raise TokenseamError(
            f"Ray has room for {room(tried[-1])} workers with {each} each, not {count}: lower --workers"
        )
    return count, {"num_cpus": cores, "num_gpus": int(on_gpus)}
