"""Picks a runtime for a checkpoint, and sizes its window and its cache."""

import logging
import shutil
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from numbers import Integral, Real

from tokenseam.checkpoint.architecture import read_architecture
from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.weights import Weights
from tokenseam.errors import TokenseamError, UnsupportedError, import_extra
from tokenseam.params import check_number
from tokenseam.runtimes.interface import Runtime

GIB = 2**30
# Unless it is given, the cache holds one full window, within these bounds.
MIN_DEFAULT_CACHE_GIB = 1
MAX_DEFAULT_CACHE_GIB = 4

_SAFETENSORS = {"model.safetensors", "model.safetensors.index.json"}
_PICKLES = {"pytorch_model.bin", "pytorch_model.bin.index.json"}
_TORCH_EXTRA = ("torch", "transformers", "accelerate")
_SEE_DOCS = "docs/models.md lists the models that run"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedRuntime:
    runtime: Runtime
    backend: str
    dtype: str
    window: int


@dataclass(frozen=True)
class _Options:
    dtype: str
    max_model_len: int | None
    threads: int | None
    cache_size: float | None
    trust_remote_code: bool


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
    if backend not in ("auto", *_LOADERS):
        raise TokenseamError(f"there is no backend {backend!r}: use auto, {', '.join(_LOADERS)} or a server's URL")
    if dtype == "int8":
        raise TokenseamError("dtype 'int8' is not supported, as no backend quantizes: use auto, or a 16-bit dtype")
    if threads is not None:
        check_number("threads", threads, Integral, 1, 4096)
    if cache_size is not None:
        check_number("cache_size, in GiB,", cache_size, Real, 0, 4096)
    check_format(checkpoint)
    options = _Options(dtype, max_model_len, threads, cache_size, trust_remote_code)
    if backend == "auto":
        return _load_fastest(checkpoint, options)
    try:
        return _LOADERS[backend](checkpoint, options)
    except UnsupportedError as error:
        way_out = "try --backend torch" if backend == "openvino" else _SEE_DOCS
        raise TokenseamError(f"{error}: {way_out}") from error


def check_format(checkpoint: Checkpoint) -> None:
    """Refuse by name the kinds of checkpoint that no backend runs."""
    name, files = checkpoint.name, checkpoint.files
    if "adapter_config.json" in files:
        raise TokenseamError(f"{name} is a LoRA adapter, which is not supported: merge it into its base model first")
    if files & (_SAFETENSORS | _PICKLES):
        return
    if any(file.lower().endswith(".gguf") for file in files):
        raise TokenseamError(f"{name} is a GGUF model, which is not supported: name the model that it was made from")
    if any(file.startswith("openvino_") and file.endswith("model.xml") for file in files):
        raise TokenseamError(f"{name} is an OpenVINO IR, which is not supported: name the model that it was made from")


def _load_fastest(checkpoint: Checkpoint, options: _Options) -> LoadedRuntime:
    if _torch_has_cuda():
        order, why = ("torch", "openvino"), "it has a GPU"
    else:
        order, why = ("openvino", "torch"), "it is the fastest on a CPU"
    refusals: list[str] = []
    for backend in order:
        if backend == "torch" and refusals:
            _import_torch(f"{refusals[0]}, and the torch backend")
        try:
            loaded = _LOADERS[backend](checkpoint, options)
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
    if not shutil.which("nvidia-smi") or not all(map(find_spec, _TORCH_EXTRA)):
        return False
    import torch

    return torch.cuda.is_available()


def _load_openvino(checkpoint: Checkpoint, options: _Options) -> LoadedRuntime:
    shape = read_architecture(checkpoint, options.max_model_len)
    if checkpoint.files & _PICKLES and not checkpoint.files & _SAFETENSORS:
        raise UnsupportedError(f"the weights of {checkpoint.name} are pickled")

    from tokenseam.runtimes.openvino.runtime import OpenVinoRuntime, bytes_per_token, choose_dtype

    dtype = choose_dtype(options.dtype)
    capacity = _capacity(checkpoint.name, options, shape.window, bytes_per_token(shape, dtype))
    if capacity < shape.window:
        shape = read_architecture(checkpoint, capacity)
    runtime = OpenVinoRuntime(shape, Weights(checkpoint), dtype, options.threads, capacity)
    return LoadedRuntime(runtime, "openvino", dtype, shape.window)


def _load_torch(checkpoint: Checkpoint, options: _Options) -> LoadedRuntime:
    _import_torch("the torch backend")

    from tokenseam.runtimes.torch.loading import load

    size_cache = partial(_capacity, checkpoint.name, options)
    runtime, dtype, window = load(
        checkpoint, options.dtype, options.max_model_len, options.threads, options.trust_remote_code, size_cache
    )
    return LoadedRuntime(runtime, "torch", dtype, window)


def _import_torch(purpose: str) -> None:
    for module in _TORCH_EXTRA:
        import_extra(module, "torch", purpose)


_LOADERS = {"openvino": _load_openvino, "torch": _load_torch}


def _capacity(model: str, options: _Options, window: int, token_bytes: int) -> int:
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
