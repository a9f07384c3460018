"""Starts the real server on a free loopback port, and scripts a model for it."""

import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import httpx
import numpy as np
from fakes import FakeRuntime

from tokenseam.engine.local import LocalEngine
from tokenseam.pipeline import Pipeline
from tokenseam.server.listening import bind, create_server, url_of
from tokenseam.server.service import ServerSettings

PATIENCE_SECONDS = 120


@dataclass
class Served:
    url: str
    http: httpx.Client
    process: subprocess.Popen | None = None
    log: Path | None = None

    @cached_property
    def openai(self):
        from openai import DefaultHttpxClient, OpenAI

        transport = DefaultHttpxClient(trust_env=False)
        return OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, http_client=transport)

    @cached_property
    def anthropic(self):
        from anthropic import Anthropic, DefaultHttpxClient

        transport = DefaultHttpxClient(trust_env=False)
        return Anthropic(base_url=self.url, api_key="unused", max_retries=0, http_client=transport)

    def metrics(self):
        """Each sample by its name, without the common prefix."""
        lines = self.http.get("/metrics").raise_for_status().text.splitlines()
        samples = (line.removeprefix("tokenseam_").rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    def wait_until_idle(self):
        names = ("open_sequences", "running_sequences", "waiting_sequences")
        wait_for(lambda: not any(map(self.metrics().get, names)))


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def _client(url):
    return httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False)


@contextmanager
def serve_pipeline(pipeline, **settings):
    """In a thread of this process. Afterwards, the engine must hold no work and have lost no block."""
    server = create_server(pipeline, ServerSettings(**settings))
    with bind("127.0.0.1", 0) as listener, _client(url_of(listener)) as http:
        listener.listen()
        served = Served(url_of(listener), http)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield served
        finally:
            server.should_exit = True
            thread.join(PATIENCE_SECONDS)
    assert not thread.is_alive()
    assert not pipeline.engine.busy
    pipeline.engine.check_integrity()


@contextmanager
def serve_model(*arguments):
    """`tokenseam serve` with these arguments, in a process of its own."""
    command = [sys.executable, "-m", "tokenseam", "serve", *map(str, arguments), "--port", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:

        def announced_url():
            said = Path(log.name).read_text()
            assert process.poll() is None, said
            return next((line.split()[-1] for line in said.splitlines() if line.startswith("tokenseam: serving")), None)

        try:
            url = wait_for(announced_url)
            with _client(url) as http:
                yield Served(url, http, process, Path(log.name))
        finally:
            process.kill()
            print(Path(log.name).read_text(), end="", file=sys.stderr)


def fake_pipeline(codec, logits_of, window=2048, vocab_size=None):
    runtime = FakeRuntime(logits_of, vocab_size or len(codec.table.token_bytes))
    return Pipeline("fake", codec, LocalEngine(runtime), window, "fake", "float32")


class Script:
    """A model that writes `text` after the last `cue` in its context, and then ends its turn."""

    def __init__(self, codec, text="", cue="<|assistant|>"):
        self.codec, self.text, self.cue = codec, text, cue

    def __call__(self, ids):
        table = self.codec.table
        written = b"".join(map(table.bytes_of, ids)).rpartition(self.cue.encode())[2]
        logits = np.zeros(len(table.token_bytes), np.float32)
        if self.text.encode().startswith(written) and (rest := self.text.encode()[len(written) :]):
            fitting = (token for token, data in enumerate(table.token_bytes) if data and rest.startswith(data))
            logits[max(fitting, key=lambda token: len(table.token_bytes[token]))] = 30
        else:
            logits[min(self.codec.stop_token_ids)] = 30
        return logits
