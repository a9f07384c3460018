"""Finding a model on the Hub, in its cache, or not at all."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from byte_model import BOS, write_byte_model
from gguf_models import write_gguf_model

from tokenseam.checkpoint.files import find_checkpoint


def load_codec(model, revision=None, **environment):
    """In a process of its own, since the Hub's client reads its settings on import."""
    code = f"import tokenseam; print(tokenseam.Codec.load({model!r}, revision={revision!r}).encode('Hi'))"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    return (done.stdout or done.stderr).splitlines()[-1]


def test_only_the_needed_files_are_fetched_and_then_serve_offline(tmp_path, smollm):
    cache = {"HF_HUB_CACHE": str(tmp_path)}
    assert "not in the cache" in load_codec(smollm, HF_HUB_OFFLINE="1", **cache)
    assert load_codec(smollm, **cache) == "[26843]"
    fetched = {path.name for path in tmp_path.glob("*/snapshots/*/*")}
    assert "tokenizer.json" in fetched
    assert not any(name.endswith(".safetensors") for name in fetched)
    assert load_codec(smollm, HF_HUB_OFFLINE="1", **cache) == "[26843]"
    assert load_codec(smollm, find_checkpoint(smollm).commit, HF_HUB_OFFLINE="1", **cache) == "[26843]"


@contextmanager
def hub_that_answers(status, code=""):
    """With a web page, or with no status, never."""
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if status is None:
                closing.wait()
                return
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()
            self.wfile.write(b"<html>")

    with HTTPServer(("127.0.0.1", 0), Handler) as hub:
        threading.Thread(target=hub.serve_forever).start()
        try:
            yield {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_ETAG_TIMEOUT": "5" if status else "1"}
        finally:
            closing.set()
            hub.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "is gated: accept its terms"),
        (401, "RepoNotFound", "neither a folder nor a model on the Hub"),
        (404, "RevisionNotFound", "no such revision"),
        (403, "", "answered 403: check the name"),
        (429, "", "answered 429: try again later"),
        (200, "", "not in the cache, and the Hub cannot be reached"),
    ],
)
def test_the_hubs_refusals_are_explained(tmp_path, status, code, message):
    with hub_that_answers(status, code) as hub:
        line = load_codec("a/b", HF_HUB_CACHE=str(tmp_path), **hub)
    assert "TokenseamError" in line
    assert message in line


@pytest.mark.parametrize("status", [429, 503, 403, 200, None])
def test_the_cache_serves_when_the_hub_fails(tmp_path, status):
    cached, commit = tmp_path / "models--a--b", "0" * 40
    write_byte_model(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    with hub_that_answers(status) as hub:
        assert load_codec("a/b", HF_HUB_CACHE=str(tmp_path), **hub) == str([BOS, *b"Hi"])


def test_one_of_several_gguf_files_is_named_after_the_id(tmp_path):
    cached, commit = tmp_path / "models--a--b", "0" * 40
    (folder := cached / "snapshots" / commit / "f32").mkdir(parents=True)
    (folder.parent / "other.gguf").touch()
    write_gguf_model(write_byte_model(tmp_path / "source"), folder / "b.gguf", split_max_tensors=12)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    offline, named = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}, "a/b/f32/b-00001-of-00002.gguf"
    assert f"name one, such as {named}" in load_codec("a/b", **offline)
    assert load_codec(named, **offline) == str([BOS, *b"Hi"])
    assert "a/b has no c.gguf: name one of f32/b-00001-of-00002.gguf, other.gguf" in load_codec("a/b/c.gguf", **offline)


def test_a_tag_names_a_gguf_file(tmp_path):
    cached, commit = tmp_path / "models--a--b", "0" * 40
    (folder := cached / "snapshots" / commit).mkdir(parents=True)
    for name in ("dflash-b-Q4_K_M", "b-Q8_0", "c-Q8_0"):
        (folder / f"{name}.gguf").touch()
    write_gguf_model(write_byte_model(tmp_path / "source"), folder / "b-Q4_K_M.gguf", split_max_tensors=12)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    offline = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert load_codec("a/b", **offline).endswith("holds 3 GGUF files: name one, such as a/b:Q4_K_M")
    assert load_codec("a/b:q4_k_m", **offline) == str([BOS, *b"Hi"])
    assert "has 2 files for Q8_0: name one of b-Q8_0.gguf, c-Q8_0.gguf," in load_codec("a/b:Q8_0", **offline)
    assert "has no file for Q2_K: name one of b-Q4_K_M-00001-of-00002.gguf," in load_codec("a/b:Q2_K", **offline)
