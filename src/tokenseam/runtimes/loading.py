"""Picks a runtime for a checkpoint, and sizes its window and its cache."""

import logging
from dataclasses import dataclass
from numbers import Integral, Real

from tokenseam.checkpoint.architecture import read_architecture
from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.weights import Weights
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.params import check_number
from tokenseam.runtimes.interface import Runtime

GIB = 2**30
# Unless it is given, the cache holds one full window, within these bounds.
MIN_DEFAULT_CACHE_GIB = 1
MAX_DEFAULT_CACHE_GIB = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedRuntime:
    runtime: Runtime
    backend: str
    dtype: str
    window: int


def load_runtime(
    checkpoint: Checkpoint,
    backend: str = "auto",
    dtype: str = "auto",
    *,
    max_model_len: int | None = None,
    threads: int | None = None,
    cache_size: float | None = None,
    trust_remote_code: bool = False,
) -> LoadedRuntime:
    if backend not in ("auto", "openvino"):
        raise TokenseamError(f"there is no backend {backend!r}: use auto or openvino")
    if threads is not None:
        check_number("threads", threads, Integral, 1, 4096)
    if cache_size is not None:
        check_number("cache_size, in GiB,", cache_size, Real, 0, 4096)
    try:
        return _load_openvino(checkpoint, dtype, max_model_len, threads, cache_size)
    except UnsupportedError as error:
        raise TokenseamError(f"{error}: docs/models.md lists the models that run") from error


def _load_openvino(
    checkpoint: Checkpoint, dtype: str, max_model_len: int | None, threads: int | None, cache_size: float | None
) -> LoadedRuntime:
    shape = read_architecture(checkpoint, max_model_len)

    from tokenseam.runtimes.openvino.runtime import OpenVinoRuntime, bytes_per_token, choose_dtype

    dtype = choose_dtype(dtype)
    capacity = _capacity(checkpoint.name, shape.window, max_model_len, bytes_per_token(shape, dtype), cache_size)
    if capacity < shape.window:
        shape = read_architecture(checkpoint, capacity)
    runtime = OpenVinoRuntime(shape, Weights(checkpoint), dtype, threads, capacity)
    return LoadedRuntime(runtime, "openvino", dtype, shape.window)


def _capacity(model: str, window: int, max_model_len: int | None, token_bytes: int, cache_size: float | None) -> int:
    """The tokens that the cache holds. They are fewer than the window only where no window was asked for."""
    if cache_size is None:
        cache_size = max(window * token_bytes / GIB, MIN_DEFAULT_CACHE_GIB)
        if max_model_len is None:
            cache_size = min(cache_size, MAX_DEFAULT_CACHE_GIB)
    capacity = round(cache_size * GIB / token_bytes)
    if capacity < window:
        shortfall = f"a cache of {cache_size:.3g} GiB holds {capacity} tokens of {model}, not {window}"
        if max_model_len is not None or capacity < 2:
            raise TokenseamError(f"{shortfall}: raise the cache size or lower max_model_len")
        log.warning("%s, so that is the window. Raise the cache size for more.", shortfall)
    return capacity
