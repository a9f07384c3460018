"""Loading leaves no OpenMP threads behind, since those would slow the steps that another thread runs."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from byte_model import write_byte_model
from gguf_models import write_gguf_model
from serving import wait_for

from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.runtimes.loading import load_runtime


def running_threads():
    return set(Path("/proc/self/task").iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("backend", ["torch", "llamacpp"])
def test_loading_leaves_no_threads(tmp_path, backend):
    model, usual = write_byte_model(tmp_path), torch.get_num_threads()
    if backend == "llamacpp":
        pytest.importorskip("llama_cpp")
        model = write_gguf_model(model, model / "model.gguf")

    def load(threads):
        return load_runtime(find_checkpoint(model), backend, threads=threads, cache_size=0.001)

    try:
        # The first load starts the threads that libraries keep for other ends.
        load(1)
        with ThreadPoolExecutor(1) as loader:
            before = loader.submit(running_threads).result()
            loader.submit(load, 2).result()
            wait_for(lambda: running_threads() <= before)
    finally:
        torch.set_num_threads(usual)
