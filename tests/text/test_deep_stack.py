import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tokenseam.text.deep_stack import with_stack


def test_two_callers_at_once_do_not_undo_each_others_size(monkeypatch):
    real, sizes, both = threading.stack_size, [], threading.Barrier(2)

    def stack_size(size):
        sizes.append(size)
        before = real(size)
        # Nothing but a lock keeps the other caller from getting here now.
        with suppress(threading.BrokenBarrierError):
            both.wait(0.2)
        return before

    monkeypatch.setattr(threading, "stack_size", stack_size)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda size: with_stack(size * 2**20, lambda: size), (8, 9))) == [8, 9]
    assert sizes[1::2] == [0, 0]
