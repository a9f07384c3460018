"""Runs native code on a thread with a large stack, since recursing on a big input could crash the process."""

import threading
from _thread import start_new_thread
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeVar

_Result = TypeVar("_Result")

# The size of a new thread's stack is one setting for the whole process.
_lock = threading.Lock()


def with_stack(size: int, call: Callable[[], _Result]) -> _Result:
    """Run `call` with a stack of `size` bytes, of which only the used part takes memory."""
    outcome: SimpleQueue[tuple[_Result] | BaseException] = SimpleQueue()

    def run() -> None:
        try:
            outcome.put((call(),))
        except BaseException as error:
            outcome.put(error)

    def start() -> None:
        with _lock:
            usual = threading.stack_size(size)
            try:
                start_new_thread(run, ())
            except RuntimeError as error:
                outcome.put(error)
            finally:
                threading.stack_size(usual)

    # Ctrl-C reaches only the main thread, so on another the setting is always put back. Executors and futures are
    # avoided, as an interrupt can leave their locks held.
    start_new_thread(start, ())
    if isinstance(result := outcome.get(), BaseException):
        raise result
    return result[0]
