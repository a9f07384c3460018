"""Memory that is in use moves to huge pages, and nothing else about it changes."""

import ctypes
import mmap
import re
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from tiny_model import write_tiny_llama

from tokenseam.runtimes.openvino import huge_pages

pytestmark = pytest.mark.skipif(not huge_pages.spans(), reason="this system has no transparent huge pages")


def huge_bytes(address):
    for mapping in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, end = (int(each, 16) for each in mapping.split()[0].split("-"))
        if start <= address < end:
            return int(re.search(r"AnonHugePages:\s*(\d+)", mapping)[1]) * 1024
    raise AssertionError("the address is not mapped")


@pytest.mark.parametrize(("touched_every", "expected"), [(1, huge_pages.SIZE), (8, 0)])
def test_only_memory_in_use_is_moved(touched_every, expected):
    if "[madvise]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        pytest.skip("this system gives huge pages unasked")
    memory = mmap.mmap(-1, 2 * huge_pages.SIZE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTFORK)  # So that it stays a mapping of its own.
    data = np.frombuffer(memory, np.uint8)
    data[:: touched_every * mmap.PAGESIZE] = 7
    address = -(-data.ctypes.data // huge_pages.SIZE) * huge_pages.SIZE
    assert address in huge_pages.spans()
    huge_pages.collapse_in_background({address}).join()
    moved = huge_bytes(address)
    if not moved and expected and ctypes.CDLL(None).madvise(ctypes.c_void_p(address), expected, 25):
        pytest.skip("this kernel cannot make a huge page now")
    assert moved == expected
    assert data.sum() == 7 * len(data) // (touched_every * mmap.PAGESIZE)


def test_the_system_setting_is_obeyed(tmp_path, monkeypatch):
    monkeypatch.setattr(huge_pages, "_SETTINGS", tmp_path)
    assert not huge_pages.spans()
    (tmp_path / "hpage_pmd_size").write_text(f"{huge_pages.SIZE}\n")
    for setting, allowed in (("always [madvise] never", True), ("always madvise [never]", False)):
        (tmp_path / "enabled").write_text(setting)
        assert bool(huge_pages.spans()) == allowed


MOVING = """
import sys
from architectures import load, our_logits
from tokenseam.runtimes.openvino import huge_pages, runtime

threads, collapse = [], huge_pages.collapse_in_background
huge_pages.collapse_in_background = lambda spans: threads.append(collapse(spans))
runtime.STEPS_BEFORE_HUGE_PAGES = 2
moving = our_logits(load(sys.argv[1], backend="openvino"))
assert threads
runtime.STEPS_BEFORE_HUGE_PAGES = 10**6
assert (moving == our_logits(load(sys.argv[1], backend="openvino"))).all()
"""


def test_logits_stay_the_same_while_the_weights_move(tmp_path):
    # In a new process, since this one may have freed enough memory to hold the weights without adding any.
    folder = write_tiny_llama(tmp_path, 80_000, hidden_size=256)
    subprocess.run([sys.executable, "-c", MOVING, folder], cwd=Path(__file__).parents[1], check=True)


def test_a_process_that_may_start_no_thread_keeps_its_small_pages(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("can't start new thread")))
    assert not huge_pages.collapse_in_background(huge_pages.spans()).is_alive()
