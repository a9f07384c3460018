"""Loads a checkpoint on the native runtime."""

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_header import read_gguf
from tokenseam.checkpoint.gguf_metadata import require_gguf_file
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.architecture import read_architecture
from tokenseam.model.gguf_parts import open_gguf_parts
from tokenseam.model.parts import open_parts
from tokenseam.runtimes.gguf_dtype import choose_cache_type, dtype_name
from tokenseam.runtimes.interface import Runtime, SizeCache
from tokenseam.runtimes.native.compiler import Compiler
from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.processor import default_threads, host_target
from tokenseam.runtimes.native.runtime import CACHE_FORMATS, NativeRuntime

GGUF_MATRIX_TYPES = frozenset(("F32", "F16", "BF16"))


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


def load_gguf(
    checkpoint: Checkpoint, dtype: str, max_model_len: int | None, threads: int | None, size_cache: SizeCache
) -> tuple[Runtime, str, int]:
    choose_cache_type(dtype)
    file = require_gguf_file(checkpoint)
    header = read_gguf(checkpoint, file)
    parts = open_gguf_parts(file, header, max_model_len, GGUF_MATRIX_TYPES)
    capacity = size_cache(parts.shape.window, parts.shape.cached_values * CACHE_FORMATS["float32"].size)
    if capacity < parts.shape.window:
        parts = open_gguf_parts(file, header, capacity, GGUF_MATRIX_TYPES)
    compiler = Compiler(host_target())
    runtime = NativeRuntime(parts.shape, parts, "float32", compiler, threads or default_threads(), capacity)
    return runtime, dtype_name(header, dtype), parts.shape.window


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
