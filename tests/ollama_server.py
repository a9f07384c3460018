"""A real Ollama on a free loopback port, with its cloud features off and its files in a folder of the test's."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import closing, contextmanager

import httpx
import pytest

DEFAULT_CONTEXT = 256


class RunningOllama:
    def __init__(self, folder, port):
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "OLLAMA_MODELS": str(folder / "models"),
            "OLLAMA_HOST": self.url,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_CONTEXT_LENGTH": str(DEFAULT_CONTEXT),
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }

    def create(self, name, modelfile, text):
        modelfile.write_text(f"{text}\nPARAMETER num_thread 1\n", encoding="utf-8")
        command = ["ollama", "create", name, "-f", modelfile]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def rendered(self, name, messages):
        """The prompt, or the error."""
        body = {"model": name, "messages": messages, "stream": False, "_debug_render_only": True}
        answer = self.http.post("/api/chat", json=body).json()
        return answer.get("error") or answer["_debug_info"]["rendered_template"]

    def is_up(self):
        try:
            return self.http.get("/api/version").is_success
        except httpx.ConnectError:
            return False


@contextmanager
def running_ollama(folder):
    if not shutil.which("ollama"):
        pytest.skip("needs ollama on PATH")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        ollama = RunningOllama(folder, free.getsockname()[1])
    log = folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(["ollama", "serve"], env=ollama.environment, stdout=output, stderr=output) as process,
        closing(ollama.http),
    ):
        try:
            while not ollama.is_up():
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield ollama
        finally:
            process.terminate()
