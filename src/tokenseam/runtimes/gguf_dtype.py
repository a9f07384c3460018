"""What `dtype` means for a GGUF file on any backend. Its weights run as they are, so it is the cache's precision."""

from tokenseam.checkpoint.gguf_file_type import file_type
from tokenseam.checkpoint.gguf_header import Header
from tokenseam.errors import TokenseamError

_CACHE_TYPES = ("float32", "float16", "bfloat16")


def choose_cache_type(dtype: str) -> str:
    if dtype not in ("auto", *_CACHE_TYPES):
        raise TokenseamError(
            f"a GGUF file's weights run as they are, and dtype {dtype!r} is no precision for its cache: "
            f"use auto, {', '.join(_CACHE_TYPES)}, or a file of the type that you want"
        )
    return "float16" if dtype == "auto" else dtype


def dtype_name(header: Header, dtype: str) -> str:
    """What `LLM.dtype` reports."""
    return file_type(header) + ("" if dtype == "auto" else f" with a {dtype} cache")
