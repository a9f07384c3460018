"""Finding a model on the Hub, in its cache, or not at all."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tokenseam import TokenseamError
from tokenseam.checkpoint.files import find_checkpoint


def load_codec(model, revision=None, **environment):
    """In a process of its own, since the Hub's client reads its settings on import."""
    code = f"import tokenseam; print(tokenseam.Codec.load({model!r}, revision={revision!r}).encode('Hi'))"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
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


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "is gated: accept its terms"),
        (401, "RepoNotFound", "neither a folder nor a model on the Hub"),
        (404, "RevisionNotFound", "no such revision"),
    ],
)
def test_the_hubs_refusals_are_explained(tmp_path, status, code, message):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Refusing) as hub:
        threading.Thread(target=hub.serve_forever).start()
        try:
            line = load_codec("a/b", HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HUB_CACHE=str(tmp_path))
        finally:
            hub.shutdown()
    assert "TokenseamError" in line
    assert message in line


@pytest.mark.parametrize("model", ["", "./missing", "/missing", "a/b/c"])
def test_a_missing_folder_is_not_looked_for_on_the_hub(model):
    with pytest.raises(TokenseamError, match="no model at"):
        find_checkpoint(model)


def test_a_folder_has_no_revision(tmp_path):
    with pytest.raises(TokenseamError, match="Hub ids only"):
        find_checkpoint(tmp_path, "main")
