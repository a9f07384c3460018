"""The threads that run a model's stages. They run no Python, so they need not wait for the interpreter."""

import ctypes
import logging
import os
import time
import weakref
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_int, c_int64, c_ulong, c_void_p

import numpy as np
from numpy.typing import NDArray

from tokenseam.runtimes.native.compiler import Compiler, Kernel
from tokenseam.runtimes.native.kernels import thread_pool
from tokenseam.runtimes.native.kernels.ir import WORD
from tokenseam.runtimes.native.memory import address, zeros

_new_lock = PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = PYFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_start_thread = PYFUNCTYPE(c_ulong, c_void_p, c_void_p)(("PyThread_start_new_thread", ctypes.pythonapi))
_NO_THREAD = c_ulong(-1).value
_POOL = Kernel(thread_pool.emit_pool)

log = logging.getLogger(__name__)


class Threads:
    """The caller is one of them. The others start with the first run, and again in a child after a fork."""

    def __init__(self, compiler: Compiler, count: int, scratch_bytes: int) -> None:
        self.count = count
        self._run = CFUNCTYPE(None, c_int64, c_int64, c_int64, c_int64)(compiler.address(_POOL))
        self._stop = CFUNCTYPE(None, c_int64)(compiler.address(_POOL, "stop"))
        self._serve = compiler.address(_POOL, "serve")
        self._scratch = zeros((count, scratch_bytes + -scratch_bytes % 4096), np.uint8)
        self._process = self._state = 0

    def run(self, stages: NDArray[np.int64]) -> None:
        """Python hears of Ctrl-C only afterwards, so a run is never left half done."""
        if self._process != os.getpid():
            self._start()
        self._run(self._state, address(stages), len(stages), 0)

    def _start(self) -> None:
        settings_end = thread_pool.SETTINGS // WORD + len(thread_pool.Settings._fields)
        state = zeros(settings_end + self.count * len(thread_pool.Thread._fields), np.int64)
        records = state[settings_end:].reshape(self.count, -1)
        functions = (ctypes.cast(function, c_void_p).value for function in (_acquire, _release))
        state[thread_pool.SETTINGS // WORD : settings_end] = thread_pool.Settings(
            address(records), self.count, *functions
        )
        locks = [_new_lock() for _ in records]
        for record, lock, scratch in zip(records, locks, self._scratch, strict=True):
            _acquire(lock, 1)
            record[:] = thread_pool.Thread(0, lock, address(state), address(scratch))
        stop, process = self._stop, os.getpid()
        started: list[int] = []

        def end(locks_to_free: list[int]) -> None:
            if os.getpid() == process:
                stop(address(state))
                while state[thread_pool.ENDED // WORD] < sum(each != _NO_THREAD for each in started):
                    time.sleep(0.0005)
                for lock in locks_to_free:
                    _free_lock(lock)

        # At exit, a daemon thread may still be inside a run, and needs its lock.
        weakref.finalize(self, end, [])
        weakref.finalize(self, end, locks).atexit = False
        # One call that runs no Python, so that an interrupt cannot fall between a thread's start and its record.
        started.extend(map(_start_thread, [self._serve] * (self.count - 1), [address(each) for each in records[1:]]))
        if _NO_THREAD in started:
            log.warning(
                "The system let only %d of %d threads start.", self.count - started.count(_NO_THREAD), self.count
            )
        self._state, self._process = address(state), process
