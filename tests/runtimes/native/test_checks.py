"""A step that would make a kernel read outside its arrays is refused, and leaves the runtime as it was."""

import numpy as np
import pytest
from tiny_model import write_tiny_llama

from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.loading import load_runtime

IDS, ROWS = "needs ids, and all from 0 to 99", "rows that it does not have, or wants them out of order"


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    folder = write_tiny_llama(tmp_path_factory.mktemp("model"), 100)
    return load_runtime(find_checkpoint(folder), "native", "float32", cache_size=0.01).runtime


@pytest.mark.parametrize(
    ("ids", "logit_rows", "targets", "message"),
    [
        ([], 0, [], IDS),
        ([1, -1], 1, [], IDS),
        ([100, 1], 1, [], IDS),
        ([2**32], 1, [], IDS),
        ([1, 2], 0, [(0, -1)], IDS),
        ([1, 2], 0, [(0, 100)], IDS),
        ([1, 2], 0, [(-1, 5)], ROWS),
        ([1, 2], 0, [(2, 5)], ROWS),
        ([1, 2], 0, [(1, 5), (0, 5)], ROWS),
        ([1, 2], 3, [], ROWS),
        ([1, 2], -1, [], ROWS),
        ([1] * 511, 1, [], "at most 512 tokens"),
        ([1] * 40, 1, [], "do not fit"),
    ],
)
def test_a_bad_chunk_is_refused_and_the_one_beside_it_can_run_afterwards(runtime, ids, logit_rows, targets, message):
    runtime.release_all()
    first, second, bad = (runtime.new_cache() for _ in range(3))
    assert all(runtime.reserve(cache, 2) for cache in (first, second, bad))

    def at_the_limits(cache):
        return Chunk(cache, [0, 99], 2, [(0, 0), (1, 99)])

    (before,) = runtime.forward([at_the_limits(first)])
    expected = before.logits.copy()
    with pytest.raises(ValueError, match=message):
        runtime.forward([at_the_limits(second), Chunk(bad, ids, logit_rows, targets)])
    assert (second.length, bad.length) == (0, 0)
    (after,) = runtime.forward([at_the_limits(second)])
    assert np.array_equal(after.logits, expected)
    assert after.logprobs == before.logprobs
