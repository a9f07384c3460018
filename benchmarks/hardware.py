"""Measures this machine's memory bandwidth and arithmetic peak, which no engine can pass."""

import time
from typing import NamedTuple

import harness  # noqa: F401  It turns usage reports off.
import numpy as np
import psutil

TRIALS = 5


class Limits(NamedTuple):
    bytes_a_second: float
    flops: float

    def __str__(self):
        return f"{self.bytes_a_second / 1e9:.1f} GB/s and {self.flops / 1e9:.0f} GFLOP/s"

    def least_seconds(self, shape, weight_bytes, cache_bytes, sequences, past, tokens):
        """For one step that adds tokens to each sequence: it reads every weight and cached value, and multiplies."""
        head = shape.hidden_size * shape.vocab_size
        attention = 2 * len(shape.layers) * shape.heads * shape.head_size * (past + tokens / 2)
        products = sequences * (tokens * (shape.parameters - head + attention) + head)
        read = shape.parameters * weight_bytes + cache_bytes
        return max(2 * products / self.flops, read / self.bytes_a_second)


def measure(threads, dtype):
    """The best of several trials and kernels, since a low figure would flatter every engine."""
    import torch

    torch.set_num_threads(threads)
    # NumPy asks for huge pages, and 1 GiB is far more than any processor caches.
    table = torch.from_numpy(np.random.default_rng(0).random((2**16, 2**12), np.float32))
    reading = _quickest(table.sum, lambda: table @ table[0])
    square = torch.ones((2048, 2048), dtype=getattr(torch, dtype))
    if dtype == "int8":
        return Limits(table.nbytes / reading, 2 * len(square) ** 3 / _quickest(lambda: torch._int_mm(square, square)))
    layer = torch.nn.Linear(2048, 2048, bias=False, dtype=square.dtype).requires_grad_(False)
    packed = torch.utils.mkldnn.to_mkldnn(layer, square.dtype) if _has_onednn() else layer
    multiplying = _quickest(lambda: square @ square, lambda: packed(square))
    return Limits(table.nbytes / reading, 2 * len(square) ** 3 / multiplying)


def _has_onednn():
    import torch.utils.mkldnn

    return torch.backends.mkldnn.is_available()


def _quickest(*kernels):
    times = []
    for kernel in kernels * TRIALS:
        start = time.perf_counter()
        kernel()
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    for dtype in ("float32", "bfloat16", "int8"):
        print(f"{dtype}: {measure(psutil.cpu_count(logical=False), dtype)}")
