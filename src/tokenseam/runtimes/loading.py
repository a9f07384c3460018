"""Picks a runtime for a checkpoint, and sizes its window and its cache."""

import logging
import shutil
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from numbers import Integral, Real

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_names import is_gguf
from tokenseam.checkpoint.ir import MODEL_XML
from tokenseam.checkpoint.lora import ADAPTER_CONFIG, check_base_is_whole
from tokenseam.checkpoint.weights import has_weights
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.params import check_number
from tokenseam.runtimes.backends import (
    BACKENDS,
    GGUF,
    IR,
    TORCH_EXTRA,
    WEIGHTS,
    LoadOptions,
    backends_for,
    import_torch,
)
from tokenseam.runtimes.interface import Runtime

GIB = 2**30
# Unless it is given, the cache holds one full window, within these bounds.
MIN_DEFAULT_CACHE_GIB = 1
MAX_DEFAULT_CACHE_GIB = 4

_SEE_DOCS = "docs/models.md lists the models that run"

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
    if threads is not None:
        check_number("threads", threads, Integral, 1, 4096)
    if cache_size is not None:
        check_number("cache_size, in GiB,", cache_size, Real, 0, 4096)
    kind = choose_format(checkpoint, backend)
    options = LoadOptions(
        "float16" if dtype == "half" else dtype, max_model_len, threads, cache_size, trust_remote_code
    )
    if backend == "auto":
        return _load_fastest(checkpoint, kind, options)
    try:
        return _load(backend, checkpoint, kind, options)
    except UnsupportedError as error:
        way_out = "try --backend torch" if backend == "openvino" else _SEE_DOCS
        raise TokenseamError(f"{error}: {way_out}") from error


def formats_in(checkpoint: Checkpoint) -> list[str]:
    if ADAPTER_CONFIG in checkpoint.files:
        check_base_is_whole(checkpoint)
        return [WEIGHTS] if has_weights(checkpoint) else []
    present = {
        WEIGHTS: has_weights(checkpoint),
        IR: MODEL_XML in checkpoint.files,
        GGUF: any(map(is_gguf, checkpoint.files)),
    }
    return [kind for kind in present if present[kind]]


def choose_format(checkpoint: Checkpoint, backend: str) -> str:
    """Which of the checkpoint's sets of weights runs. An export beside the original is used only if asked for."""
    if backend not in ("auto", *BACKENDS):
        raise TokenseamError(f"there is no backend {backend!r}: use auto, {', '.join(BACKENDS)} or a server's URL")
    found = formats_in(checkpoint)
    if not found and "openvino_language_model.xml" in checkpoint.files:
        raise TokenseamError(f"{checkpoint.name} is the IR of a model with an image encoder: name its source model")
    usable = [kind for kind in found or [WEIGHTS] if backend in ("auto", *backends_for(kind))]
    if not usable:
        kind = (found or [WEIGHTS])[0]
        raise TokenseamError(
            f"{checkpoint.name} is {kind}, which {backend} does not run: use --backend {backends_for(kind)[0]}"
        )
    return usable[0]


def _load_fastest(checkpoint: Checkpoint, kind: str, options: LoadOptions) -> LoadedRuntime:
    order = backends_for(kind)
    if kind != WEIGHTS:
        why = f"it is {kind}"
    elif options.dtype == "int8":
        order, why = ["openvino"], "no other backend quantizes"
    elif _torch_has_cuda():
        order, why = sorted(order, key=lambda name: name != "torch"), "it has a GPU"
    else:
        why = "it is the fastest on a CPU"
    refusals: list[str] = []
    for backend in order:
        if backend == "torch" and refusals:
            import_torch(f"{refusals[0]}, and the torch backend")
        try:
            loaded = _load(backend, checkpoint, kind, options)
        except UnsupportedError as error:
            refusals.append(f"{backend} cannot run the model ({error})")
            continue
        # The default runtime as the first choice is no news.
        level = logging.INFO if refusals or backend != "openvino" else logging.DEBUG
        because = refusals[0] if refusals else why
        log.log(level, "%s runs on %s in %s, because %s.", checkpoint.name, backend, loaded.dtype, because)
        return loaded
    raise TokenseamError(f"{', and '.join(refusals)}: {_SEE_DOCS}")


def _torch_has_cuda() -> bool:
    # Importing torch takes seconds, which a machine with no NVIDIA driver is spared.
    if not shutil.which("nvidia-smi") or not all(map(find_spec, TORCH_EXTRA)):
        return False
    import torch

    return torch.cuda.is_available()


def _load(backend: str, checkpoint: Checkpoint, kind: str, options: LoadOptions) -> LoadedRuntime:
    load = BACKENDS[backend].import_loader(checkpoint, kind, options)
    size_cache = partial(_capacity, checkpoint.name, options)
    runtime, dtype, window = load(checkpoint, options.dtype, options.max_model_len, options.threads, size_cache)
    return LoadedRuntime(runtime, backend, dtype, window)


def _capacity(model: str, options: LoadOptions, window: int, token_bytes: int) -> int:
    """The tokens that the cache holds. They are fewer than the window only where no window was asked for."""
    max_model_len, cache_size = options.max_model_len, options.cache_size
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
