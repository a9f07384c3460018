"""Starts tokenseam's server and llama-server on one GGUF file, and calls them."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from engines import EXPORTS

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from serving import serve_model, wait_for

from tokenseam.server.listening import bind

LLAMA_SERVER = "llama.cpp's server program, by default the one on PATH"
GREEDY = {"temperature": 0, "ignore_eos": True}


def parse_options(description, **sizes):
    """`sizes` are the benchmark's own whole numbers, with their defaults."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--gguf", type=Path, metavar="FILE")
    source.add_argument("--exports", type=Path, metavar="DIR", help=f"{EXPORTS}; its q8_0.gguf is used")
    parser.add_argument("--llama-server", default="llama-server", metavar="PATH", help=LLAMA_SERVER)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False), help="for both servers")
    parser.add_argument("--speculate", action="store_true", help="let both servers draft from the text so far")
    for name, default in sizes.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, help=f"{default} by default")
    options = parser.parse_args()
    options.gguf = options.gguf or options.exports / "q8_0.gguf"
    if not options.gguf.is_file():
        parser.error(f"there is no {options.gguf}")
    if not shutil.which(options.llama_server):
        parser.error(f"there is no program {options.llama_server}: give its path as --llama-server")
    print(f"{options.gguf}, {options.threads} threads, {'with' if options.speculate else 'no'} speculation", flush=True)
    return options


@contextmanager
def tokenseam_server(options):
    lookup = "--prompt-lookup" if options.speculate else "--no-prompt-lookup"
    flags = ["--backend", "native", "--threads", options.threads, lookup, "--log-level", "warning"]
    with serve_model(options.gguf, *flags) as served:
        yield served.url


@contextmanager
def llama_server(options, slots, window, *flags):
    """`window` is each slot's."""
    with bind("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [options.llama_server, "--model", options.gguf, "--host", "127.0.0.1", "--port", port, "--offline"]
    command += ["--threads", options.threads, "--threads-batch", options.threads]
    command += ["--parallel", slots, "--ctx-size", slots * window, *flags]
    command += ["--spec-default"] if options.speculate else []
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
    ):

        def is_ready():
            assert process.poll() is None, Path(log.name).read_text()[-2000:]
            with suppress(ConnectionError), closing(HTTPConnection(urlsplit(url).netloc)) as http:
                http.request("GET", "/health")
                return http.getresponse().status == 200

        try:
            wait_for(is_ready)
            yield url
        finally:
            process.kill()


def post(url, route, body):
    """The client shares the model's cores, so it is the standard library's, which costs least."""
    with closing(HTTPConnection(urlsplit(url).netloc)) as http:
        http.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        response = http.getresponse()
        assert response.status == 200, response.read()
        return json.load(response)
