"""A model that changes on the Hub between two runs."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
from byte_model import write_byte_model
from huggingface_hub import constants

from tokenseam.checkpoint.files import find_checkpoint

OLD, NEW, OTHER = "1" * 40, "2" * 40, "3" * 40
SCRIPT = """
import sys
from huggingface_hub import constants
from tokenseam import LLM, Codec

LLM("a/b", cache_size=0.01)
print("loaded", flush=True)
input()
print(Codec.load("a/b").files.model.commit)
constants.HF_HUB_OFFLINE = True
print(LLM("a/b", cache_size=0.01).codec.files.model.commit)
"""


class Hub(BaseHTTPRequestHandler):
    """The routes by which one repository is listed and downloaded. Every commit holds the same files."""

    def do_GET(self):
        path, files, commit = urlparse(self.path).path, self.server.files, self.server.commit
        if "/resolve/" in path:
            commit, name = path.split("/")[-2:]
            body = files[name]
        elif "/tree/" in path and not self.server.has_trees:
            self.send_error(404)
            return
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "0" * 40} for name, data in files.items()]
            body = json.dumps(tree).encode()
        else:
            body = json.dumps(
                {"id": "a/b", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            ).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def hub_with_a_model(tmp_path, has_trees=True):
    """The server, and the environment of a process that uses it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.commit, hub.has_trees = OLD, has_trees
        hub.files = {file.name: file.read_bytes() for file in write_byte_model(tmp_path / "m").iterdir()}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        yield hub, os.environ | settings | {"HF_HUB_OFFLINE": "0"}
        hub.shutdown()


def test_a_mirror_without_trees_serves_the_weights_after_only_the_tokenizer_was_cached(tmp_path):
    script = "from tokenseam import LLM, Codec; Codec.load('a/b'); print(LLM('a/b', cache_size=0.01).backend)"
    with hub_with_a_model(tmp_path, has_trees=False) as (_, environment):
        assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "native\n"


def test_reading_a_newer_tokenizer_does_not_lose_the_cached_weights(tmp_path):
    with hub_with_a_model(tmp_path) as (hub, environment):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, text=True, **pipes) as process:
            process.stdout.readline()
            hub.commit = NEW
            out, err = process.communicate("\n", timeout=300)
    assert out.split() == [NEW, OLD], err
    assert f"not cached for its commit {NEW[:12]}, so the last whole snapshot, {OLD[:12]}, is used" in err


WHOLE, TEXT = ["config.json", "model.safetensors"], ["config.json", "tokenizer.json"]
SHARDS = ["config.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.mark.parametrize(
    ("snapshots", "name", "revision", "expected"),
    [
        ({OLD: WHOLE, NEW: WHOLE}, "a/b", None, NEW),
        ({OLD: SHARDS, NEW: SHARDS[:2]}, "a/b", "main", OLD),
        ({OLD: SHARDS[:2], NEW: TEXT}, "a/b", None, NEW),
        ({"0" * 40: WHOLE, OLD: WHOLE, NEW: TEXT}, "a/b", None, OLD),
        ({OLD: WHOLE}, "a/b", None, OLD),
        ({OLD: WHOLE, NEW: TEXT}, "a/b", NEW, NEW),
        ({OTHER: WHOLE, NEW: TEXT}, "a/b", None, NEW),
        ({OLD: WHOLE, OTHER: TEXT, NEW: TEXT}, "a/b", "step1", OTHER),
        ({OLD: ["b-Q8_0.gguf"], NEW: ["b-Q4_0.gguf"]}, "a/b:Q8_0", None, OLD),
        ({OLD: ["b-Q8_0.gguf"], NEW: ["b-Q4_0.gguf"]}, "a/b/b-Q4_0.gguf", None, NEW),
    ],
)
def test_which_snapshot_serves_offline(tmp_path, monkeypatch, caplog, snapshots, name, revision, expected):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (refs := tmp_path / "models--a--b" / "refs").mkdir(parents=True)
    (refs / "main").write_text(NEW)
    (refs / "step1").write_text(OTHER)
    for age, (commit, files) in enumerate(snapshots.items()):
        (folder := refs.parent / "snapshots" / commit).mkdir(parents=True)
        for file in files:
            (folder / file).touch()
        os.utime(folder, (age, age))
    assert find_checkpoint(name, revision).commit == expected
    assert ("last whole snapshot" in caplog.text) == (expected == OLD)
