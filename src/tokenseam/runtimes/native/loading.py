"""Loads a checkpoint on the native runtime."""

from collections.abc import Callable
from functools import partial
from typing import cast

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_header import read_gguf
from tokenseam.checkpoint.gguf_metadata import require_gguf_file
from tokenseam.checkpoint.weights import FLOATS
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.architecture import read_architecture
from tokenseam.model.gguf.parts import open_gguf_parts
from tokenseam.model.parts import Parts, open_parts
from tokenseam.runtimes.gguf_dtype import choose_cache_type, dtype_name
from tokenseam.runtimes.interface import Runtime, SizeCache
from tokenseam.runtimes.native.cache_layout import token_bytes
from tokenseam.runtimes.native.compiler import Compiler
from tokenseam.runtimes.native.kernels.block_types import BLOCK_TYPES
from tokenseam.runtimes.native.kernels.floats import FloatName, FloatWeights, bfloat16_products
from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.matrices import Arithmetic
from tokenseam.runtimes.native.processor import default_threads, host_target
from tokenseam.runtimes.native.runtime import NativeRuntime

GGUF_MATRIX_TYPES = frozenset((*FLOATS, *BLOCK_TYPES))
_CACHE_TYPES: dict[str, FloatName] = {"float32": "float32", "bfloat16": "bfloat16", "int8": "float16"}


def load(
    checkpoint: Checkpoint, dtype: str, max_model_len: int | None, threads: int | None, size_cache: SizeCache
) -> tuple[Runtime, str, int]:
    dtype = choose_dtype(dtype, host_target())

    def open_model(window: int | None) -> Parts:
        return open_parts(checkpoint, read_architecture(checkpoint, window), dtype == "bfloat16")

    runtime, window = _load(
        open_model, cast(Arithmetic, dtype), _CACHE_TYPES[dtype], max_model_len, threads, size_cache
    )
    return runtime, dtype, window


def load_gguf(
    checkpoint: Checkpoint, dtype: str, max_model_len: int | None, threads: int | None, size_cache: SizeCache
) -> tuple[Runtime, str, int]:
    cache_type, file = cast(FloatName, choose_cache_type(dtype)), require_gguf_file(checkpoint)
    header = read_gguf(checkpoint, file)
    open_model = partial(open_gguf_parts, file, header, matrix_types=GGUF_MATRIX_TYPES)
    # Whoever names float32 compares machines, and the products of bfloat16 are each processor's own.
    with_bfloat16 = host_target().has_bfloat16 and dtype != "float32"
    arithmetic: Arithmetic = "as stored, with bfloat16" if with_bfloat16 else "as stored"
    runtime, window = _load(open_model, arithmetic, cache_type, max_model_len, threads, size_cache)
    return runtime, dtype_name(header, dtype), window


def _load(
    open_model: Callable[[int | None], Parts],
    arithmetic: Arithmetic,
    cache_type: FloatName,
    max_model_len: int | None,
    threads: int | None,
    size_cache: SizeCache,
) -> tuple[Runtime, int]:
    parts, target = open_model(max_model_len), host_target()
    has_products = cache_type == "bfloat16" and target.has_bfloat16
    cached = bfloat16_products(target) if has_products else FloatWeights(cache_type)
    capacity = size_cache(parts.architecture.window, token_bytes(parts.architecture, cached))
    if capacity < parts.architecture.window:
        parts = open_model(capacity)
    runtime = NativeRuntime(parts, arithmetic, cached, Compiler(target), threads or default_threads(), capacity)
    return runtime, parts.architecture.window


def choose_dtype(dtype: str, target: Target) -> str:
    usable = ["float32", *["bfloat16"] * target.has_bfloat16]
    if dtype == "auto":
        return usable[-1]
    if dtype == "float16":
        raise UnsupportedError("it has no float16 arithmetic")
    if dtype not in (*usable, "int8"):
        problem = "does not run on this processor" if dtype in _CACHE_TYPES else "is unknown"
        raise TokenseamError(f"dtype {dtype!r} {problem}: use {', '.join(['auto', *usable])} or int8")
    return dtype
