"""Ctrl-C lands as a call into OpenVINO returns, and a chat then goes on with the same runtime."""

import numpy as np
import pytest
from architectures import load
from tiny_model import write_tiny_llama

from tokenseam.runtimes.interface import Chunk


class Interrupting:
    """An inference request that is interrupted once, just after one of its methods has done its work."""

    def __init__(self, request, method):
        self._request, self._method = request, method

    def __getattr__(self, name):
        call = getattr(self._request, name)
        if name != self._method:
            return call

        def interrupted(*arguments):
            self._method = None
            call(*arguments)
            raise KeyboardInterrupt

        return interrupted


def logits(runtime, ids):
    runtime.release_all()
    cache = runtime.new_cache()
    assert runtime.reserve(cache, len(ids))
    return runtime.forward([Chunk(cache, ids, 1)])[0].logits.copy()


@pytest.mark.parametrize("method", ["set_tensor", "start_async"])
def test_the_next_step_is_right(tmp_path, method):
    runtime = load(write_tiny_llama(tmp_path, 100), backend="openvino")
    expected = logits(runtime, [1, 2, 3])
    runtime._request = Interrupting(runtime._request, method)
    with pytest.raises(KeyboardInterrupt):
        logits(runtime, list(range(60)))
    assert np.array_equal(logits(runtime, [1, 2, 3]), expected)
