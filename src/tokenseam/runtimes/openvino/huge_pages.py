"""Moves the weights that OpenVINO has repacked into Linux's huge pages, which a step reads faster.

OpenVINO neither asks for them nor says where its copies lie, so these are found as the memory that a step has added.
"""

import ctypes
import mmap
import re
import threading
from contextlib import suppress
from pathlib import Path

SIZE = 2**21
_MADV_COLLAPSE = 25
_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_ANONYMOUS = re.compile(rb"^(\w+)-(\w+) rw-p \w+ 00:00 0 +(?:\[heap\])?$", re.MULTILINE)


def spans() -> set[int]:
    """The address of each stretch of the process's own memory that could be one huge page, where they are on."""
    with suppress(OSError):
        allowed = "[never]" not in (_SETTINGS / "enabled").read_text()
        if allowed and int((_SETTINGS / "hpage_pmd_size").read_text()) == SIZE:
            return {
                index * SIZE
                for start, end in _ANONYMOUS.findall(Path("/proc/self/maps").read_bytes())
                for index in range(-(-int(start, 16) // SIZE), int(end, 16) // SIZE)
            }
    return set()


def collapse_in_background(addresses: set[int]) -> threading.Thread:
    """Contents and addresses stay as they are, so steps go on meanwhile."""
    thread = threading.Thread(target=_collapse, args=(sorted(addresses),), name="tokenseam-huge-pages", daemon=True)
    with suppress(RuntimeError):  # The process is at its limit of threads, or ending. No step should fail for that.
        thread.start()
    return thread


def _collapse(addresses: list[int]) -> None:
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(SIZE)
    resident = ctypes.create_string_buffer(SIZE // mmap.PAGESIZE)
    for address in map(ctypes.c_void_p, addresses):
        # A stretch that is partly untouched, such as a thread's stack, would take more memory than it does now.
        if not libc.mincore(address, size, resident) and resident.raw.count(0) < len(resident) / 10:
            # It fails before Linux 6.1 and where memory is fragmented, and the small pages then stay.
            libc.madvise(address, size, _MADV_COLLAPSE)
