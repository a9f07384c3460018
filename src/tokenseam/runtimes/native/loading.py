"""Loads a checkpoint on the native runtime."""

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.architecture import read_architecture
from tokenseam.model.parts import open_parts
from tokenseam.runtimes.interface import Runtime, SizeCache
from tokenseam.runtimes.native.compiler import Compiler
from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.processor import default_threads, host_target
from tokenseam.runtimes.native.runtime import CACHE_FORMATS, NativeRuntime


def load(
    checkpoint: Checkpoint, dtype: str, max_model_len: int | None, threads: int | None, size_cache: SizeCache
) -> tuple[Runtime, str, int]:
    shape, target = read_architecture(checkpoint, max_model_len), host_target()
    dtype = choose_dtype(dtype, target)
    # Sized by the values alone, so that a cache size holds as many tokens as on the other backends.
    capacity = size_cache(shape.window, shape.cached_values * CACHE_FORMATS[dtype].size)
    if capacity < shape.window:
        shape = read_architecture(checkpoint, capacity)
    parts = open_parts(checkpoint, shape, dtype == "bfloat16")
    runtime = NativeRuntime(parts.shape, parts, dtype, Compiler(target), threads or default_threads(), capacity)
    return runtime, dtype, shape.window


def choose_dtype(dtype: str, target: Target) -> str:
    usable = ["float32", *["bfloat16"] * target.has_bfloat16]
    if dtype == "auto":
        return usable[-1]
    if dtype == "float16":
        raise UnsupportedError("it has no float16 arithmetic")
    if dtype not in (*usable, "int8"):
        problem = "does not run on this processor" if dtype in CACHE_FORMATS else "is unknown"
        raise TokenseamError(f"dtype {dtype!r} {problem}: use {', '.join(['auto', *usable])} or int8")
    return dtype
