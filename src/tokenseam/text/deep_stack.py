"""Runs native code on a thread with a large stack, since recursing on a big input could crash the process."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")

# The size of a new thread's stack is one setting for the whole process.
_lock = threading.Lock()


def with_stack(size: int, call: Callable[[], _Result]) -> _Result:
    """Run `call` with a stack of `size` bytes, of which only the used part takes memory."""
    with ThreadPoolExecutor(1) as pool:
        with _lock:
            usual = threading.stack_size(size)
            try:
                result = pool.submit(call)
            finally:
                threading.stack_size(usual)
        return result.result()
