"""The threads sleep when idle, end with their model, and survive a fork and Ctrl-C."""

import gc
import os
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from byte_model import write_byte_model
from serving import wait_for

from tokenseam import LLM, SamplingParams
from tokenseam.runtimes.native import threads
from tokenseam.runtimes.native.processor import default_threads

PARAMS = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=0)
PRELUDE = """
import os, signal, sys, threading, time
from tokenseam import LLM, SamplingParams
llm = LLM(sys.argv[1], "native", threads=4, cache_size=0.01)
def answer():
    llm.reset_prefix_cache()
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=0)
    return llm.generate(list(range(200)), params)[0].outputs[0].logprobs
expected = answer()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("model"))


def run(folder, script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def thread_times():
    return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}


def test_idle_threads_use_no_processor_and_end_with_their_model(folder):
    LLM(folder, "native", threads=1).generate("Start the other libraries' threads.", PARAMS)
    gc.collect()
    before = thread_times()
    llm = LLM(folder, "native", threads=5)
    llm.generate("Hi", PARAMS)
    ours = thread_times().keys() - before.keys()
    assert len(ours) == 5
    time.sleep(0.3)
    idle = thread_times()
    time.sleep(0.5)
    assert all(thread_times()[thread] == idle[thread] for thread in ours)
    del llm
    gc.collect()
    wait_for(lambda: not ours & thread_times().keys())


def test_threads_that_cannot_start_are_reported_and_not_needed(folder, monkeypatch, caplog):
    expected = LLM(folder, "native").generate("Hi", PARAMS)[0].outputs
    monkeypatch.setattr(threads, "_start_thread", lambda function, argument: threads._NO_THREAD)
    assert LLM(folder, "native", threads=3).generate("Hi", PARAMS)[0].outputs == expected
    assert "only 1 of 3 threads" in caplog.text


def test_64_threads_give_the_same_answer(folder):
    first, second = (LLM(folder, "native", threads=count).generate("lo" * 200, PARAMS) for count in (1, 64))
    assert first[0].outputs == second[0].outputs


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_and_its_parent_both_go_on(folder):
    script = """
        import psutil
        for uses_model in (True, False):
            if not (child := os.fork()):
                if uses_model:
                    print(answer() == expected, psutil.Process().num_threads() >= 4)
                sys.exit()
            print(os.waitpid(child, 0)[1], answer() == expected, flush=True)
    """
    assert run(folder, script) == ["True", "True", "0", "True", "0", "True"]


def test_ctrl_c_during_a_step_leaves_the_runtime_sound(folder):
    script = """
        from tokenseam.runtimes.interface import Chunk
        # A shell's background job starts with Ctrl-C ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        runtime = llm._pipeline.engine.runtime
        for delay in range(1, 100):
            try:
                threading.Timer(delay / 20_000, os.kill, [os.getpid(), signal.SIGINT]).start()
                while True:
                    runtime.release_all()
                    runtime.reserve(cache := runtime.new_cache(), 200)
                    runtime.forward([Chunk(cache, [delay] * 200, 1)])
            except KeyboardInterrupt:
                llm._pipeline.engine.reset()
            assert answer() == expected
        print("sound")
    """
    assert run(folder, script) == ["sound"]


def test_the_process_ends_quietly_while_a_daemon_thread_generates(folder):
    assert (
        run(folder, "threading.Thread(target=lambda: all(iter(answer, 0)), daemon=True).start(); time.sleep(0.1)") == []
    )


def test_another_librarys_rounding_mode_changes_nothing_and_is_kept(folder):
    script = """
        import ctypes, ctypes.util, platform
        from tokenseam.runtimes.interface import Chunk
        libm, runtime = ctypes.CDLL(ctypes.util.find_library("m")), llm._pipeline.engine.runtime
        runtime.reserve(cache := runtime.new_cache(), 50)
        before = runtime.forward([Chunk(cache, [1] * 50, 50)])[0].logits
        kept, one, small = before.copy(), 1.0, 1e-30
        libm.fesetround(0x800 if platform.machine() == "x86_64" else 0x400000)
        before[:] = 0
        for part, tensor in runtime._recorder.embeddings.items():
            tensor.values[:50] = runtime._embeddings[part].rows([1] * 50, None)
        runtime._program.run()
        print((before == kept).all(), one + small > one)
    """
    assert run(folder, script) == ["True", "True"]


SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
V2 = {"proc/self/cgroup": "0::/pod/box\n"}
V1 = {"proc/self/cgroup": "5:memory:/\n4:cpu,cpuacct:/box\n", "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 6),
        ({SIBLINGS.format(number): f"{number % 4},{number % 4 + 4}\n" for number in range(8)}, 4),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "max 100000\n"}, 6),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "500000 100000\n", "sys/fs/cgroup/pod/cpu.max": "250000 100000\n"}, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "20000 100000\n"}, 1),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000\n"}, 3),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 6),
    ],
)
def test_the_default_respects_affinity_cores_and_quotas(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(6)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_threads(tmp_path) == expected
