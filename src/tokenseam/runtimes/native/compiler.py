"""Compiles kernels for a processor, and keeps their machine code in the cache folder."""

import hashlib
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding

from tokenseam.checkpoint.cache import cache_folder, replacing
from tokenseam.errors import first_line
from tokenseam.runtimes.native import kernels
from tokenseam.runtimes.native.kernels.ir import Function, Module
from tokenseam.runtimes.native.kernels.target import Target

_CHECKSUM_BYTES = 32

log = logging.getLogger(__name__)
_lock = threading.Lock()
# Threads may be inside this code until the process ends, so it is never freed.
_loaded: dict[tuple[Target, "Kernel"], Any] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Kernel(NamedTuple):
    emit: Callable[..., None]
    """It fills in a function of (arguments, first unit, end unit, scratch memory), and may add others to its module."""
    options: tuple[Any, ...] = ()


class Compiler:
    """One for each load of a model, which says at most once that it compiles."""

    def __init__(self, target: Target) -> None:
        self.target = target
        identity = [target.triple, target.cpu, sorted(target.features), target.emulates_dot_products]
        self._folder = cache_folder() / "kernels" / f"{target.cpu}-{_digest(identity, _version())}"
        self._addresses: dict[tuple[Kernel, str], int] = {}
        self._has_compiled = self._has_failed_to_keep = False

    def address(self, kernel: Kernel, name: str = "kernel") -> int:
        if (kernel, name) not in self._addresses:
            with _lock:
                key = (self.target, kernel)
                if key not in _loaded:
                    _loaded[key] = _load(self.target, self._machine_code(kernel))
                self._addresses[kernel, name] = int(_loaded[key].get_function_address(name))
        return self._addresses[kernel, name]

    def _machine_code(self, kernel: Kernel) -> bytes:
        path = self._folder / f"{kernel.emit.__name__}-{_digest(kernel.options)}"
        with suppress(OSError):
            kept = path.read_bytes()
            if kept[:_CHECKSUM_BYTES] == _checksum(path, kept[_CHECKSUM_BYTES:]):
                return kept[_CHECKSUM_BYTES:]
        if not self._has_compiled:
            self._has_compiled = True
            log.info("Compiling kernels for this processor, once. They are kept in %s.", self._folder.parent)
        code = bytes(target_machine(self.target).emit_object(optimized_module(self.target, kernel)))
        try:
            with replacing(path) as partial:
                partial.write_bytes(_checksum(path, code) + code)
        except OSError as error:
            if not self._has_failed_to_keep:
                self._has_failed_to_keep = True
                log.warning(
                    "Cannot keep kernels in %s (%s), so each start compiles them.", path.parent, first_line(error)
                )
        return code


def target_machine(target: Target) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # A processor's name implies features that a hypervisor may hide, so the name only tunes where they are listed.
    cpu = (
        target.cpu if not target.features else "x86-64" if target.is_x86 else "generic" if target.is_arm else target.cpu
    )
    features = ",".join(f"+{name}" for name in sorted(target.features))
    return binding.Target.from_triple(target.triple).create_target_machine(cpu, features, opt=2, jit=True)


def optimized_module(target: Target, kernel: Kernel) -> Any:
    source = Module(target)
    kernel.emit(Function(source, "kernel", 4), *kernel.options)
    machine, module = target_machine(target), binding.parse_assembly(str(source))
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The kernels are vectorized and unrolled as they are written.
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    builder = binding.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module


def _load(target: Target, code: bytes) -> Any:
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(target))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


@cache
def _version() -> str:
    """Changes with LLVM, with any kernel, and with how they are compiled."""
    sources = [*files(kernels).iterdir(), files(__package__) / "compiler.py"]
    texts = sorted(source.read_bytes() for source in sources if source.is_file())
    return hashlib.sha256(b"".join([llvmlite.__version__.encode(), *texts])).hexdigest()


def _checksum(path: Path, code: bytes) -> bytes:
    """It covers the name, so that a sound file in the wrong place does not count."""
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + code).digest()


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
