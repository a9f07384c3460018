"""OpenVINO makes kernels for each size of step, and a server meets every size."""

import subprocess
import sys

import pytest
from tiny_model import write_tiny_llama

from tokenseam.runtimes.openvino.precision import choose_precision

EVERY_SIZE = """
import sys, psutil
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.loading import load_runtime

runtime = load_runtime(find_checkpoint(sys.argv[1]), "openvino", cache_size=0.01).runtime
cache = runtime.new_cache()
for size in range(512, 0, -1):
    runtime.truncate(cache, 0)
    assert runtime.reserve(cache, size)
    runtime.forward([Chunk(cache, [5] * size, 1)])
    print(psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(choose_precision("auto").name == "float32", reason="this processor has no bfloat16")
def test_kernels_for_old_sizes_are_let_go(tmp_path):
    folder = write_tiny_llama(tmp_path, 97, max_position_embeddings=512)
    memory = [int(line) for line in subprocess.check_output([sys.executable, "-c", EVERY_SIZE, folder]).split()]
    assert len(memory) == 512
    assert memory[-1] - memory[255] < 50 * 2**20
