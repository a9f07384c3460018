"""`check` of a GGUF file on a stand-in for the Hub."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from gguf_models import byte_metadata, write_gguf

COMMIT = "0" * 40


@pytest.fixture
def hub(byte_model, tmp_path):
    """The environment that points at it, and the sizes of the pieces that it has sent."""
    tensors = {"token_embd.weight": np.zeros((200, 2**13), np.float32)}
    data, sent = write_gguf(tmp_path / "q4.gguf", byte_metadata(byte_model), tensors).read_bytes(), []
    listing = [{"type": "file", "path": "q4.gguf", "size": len(data), "oid": COMMIT}]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if "/resolve/" in self.path:
                start, end = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
                status, body = 206, data[start : end + 1]
                sent.append(len(body))
            else:
                about = {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": "q4.gguf"}]}
                is_listing = "/tree/" in self.path or "/paths-info/" in self.path
                status, body = 200, json.dumps(listing if is_listing else about).encode()
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        (scratch := tmp_path / "scratch").mkdir()
        folders = {"HF_HUB_CACHE": str(tmp_path / "cache"), "TMPDIR": str(scratch)}
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0", **folders}, sent
        server.shutdown()


def check(*arguments, **environment):
    """In a process of its own, since the Hub's client reads its settings on import."""
    command = [sys.executable, "-c", "from tokenseam.cli import main; main()", "check", *arguments, "--json"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("name", ["a/b", "a/b:Q4"])
def test_its_header_alone_gives_the_report_of_the_whole_file(hub, command, tmp_path, name):
    environment, sent = hub
    done = check(name, **environment)
    assert done.stdout == command("check", tmp_path / "q4.gguf", "--json").out, done.stderr
    assert "vocab-size" in {each["code"] for each in json.loads(done.stdout)["findings"]}
    assert (sent, list((tmp_path / "scratch").iterdir())) == ([2**21], [])

    offline = check("a/b/q4.gguf", **environment | {"HF_HUB_OFFLINE": "1"})
    assert (offline.returncode, "cannot fetch the header of q4.gguf" in offline.stderr) == (2, True)
