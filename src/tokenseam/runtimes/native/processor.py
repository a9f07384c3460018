"""What this machine's processor can do, and how much of it this process may use."""

import ctypes
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from tokenseam.runtimes.native.kernels.byte_products import has_byte_dot
from tokenseam.runtimes.native.kernels.target import Target

# Linux's and LLVM's names for the features of ARM that the kernels use, and that LLVM does not detect.
_ARM_FEATURES = {"asimddp": "dotprod", "bf16": "bf16"}

log = logging.getLogger(__name__)


@cache
def host_target() -> Target:
    from llvmlite import binding

    try:
        features = {name for name, present in binding.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot list them on every system. The processor's name then implies them.
        features = set()
    target = Target(binding.get_process_triple(), binding.get_host_cpu_name(), frozenset(features))
    if target.has_amx and not _may_use_amx():
        log.warning("The system does not let this process use AMX, so bfloat16 is slower and rounds differently.")
        return replace(target, features=frozenset(name for name in features if not name.startswith("amx")))
    return with_arm_features(target) if target.is_arm else target


def _may_use_amx() -> bool:
    """Linux ends a process that uses AMX without asking first. The permission covers all threads and forks."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data)


def with_arm_features(target: Target, root: Path = Path("/")) -> Target:
    """Every 64-bit ARM has NEON, and every one of Apple's in a Mac has dot products of bytes."""
    listed = {_ARM_FEATURES[word] for word in _words(root / "proc/cpuinfo") if word in _ARM_FEATURES}
    implied = {"neon", "dotprod"} if "-apple-" in target.triple else {"neon"}
    return replace(target, features=target.features | listed | implied)


def token_cost(dtype: str) -> float:
    """A quarter of a step with AVX2, and half for GGUF's quantized types. Wider vectors and dot products lower it."""
    target, name = host_target(), dtype.split()[0]
    gain = 1
    if name in ("bfloat16", "BF16") and target.has_bfloat16:
        gain = 4 if target.has_amx else 2
    elif name not in ("float32", "bfloat16", "F32", "F16", "BF16") and has_byte_dot(target):
        gain = 2
    with_avx2 = 0.5 if "Q" in name or "MXFP4" in name else 0.25
    # ARM's cores make up for their narrow vectors by having more units.
    return with_avx2 * 8 / max(target.lanes, 8) / gain


def default_threads(root: Path = Path("/")) -> int:
    """One for each core that the process may run on, within its container's quota."""
    processors = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    # Two threads of one core share its arithmetic units, so the second adds little.
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_words(root / topology.format(number)) or number for number in processors}
    return max(min([len(cores), *_quotas(root)]), 1)


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quotas, in whole cores, of this process's control groups (either version) and of those above them."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            own = Path(group.lstrip("/"))
            for each in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / controllers / each
                names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
                words = [word for name in names for word in _words(folder / name)]
                if len(words) == 2 and all(map(str.isdecimal, words)):
                    yield int(words[0]) // int(words[1])


def _words(path: Path) -> tuple[str, ...]:
    with suppress(OSError):
        return tuple(path.read_text(errors="replace").split())
    return ()
