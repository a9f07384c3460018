"""Picks a runtime for a checkpoint, and sizes its window and its cache."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from numbers import Integral, Real

from tokenseam.checkpoint.architecture import read_architecture
from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_names import is_gguf
from tokenseam.checkpoint.ir import MODEL_XML
from tokenseam.checkpoint.lora import ADAPTER_CONFIG, check_base_is_whole
from tokenseam.checkpoint.weights import has_weights
from tokenseam.errors import TokenseamError, UnsupportedError, import_extra
from tokenseam.params import check_number
from tokenseam.runtimes.interface import Runtime

GIB = 2**30
# Unless it is given, the cache holds one full window, within these bounds.
MIN_DEFAULT_CACHE_GIB = 1
MAX_DEFAULT_CACHE_GIB = 4

_WEIGHTS, _IR, _GGUF = "a model in transformers' layout", "an OpenVINO IR", "a GGUF model"
_BACKENDS_FOR = {_WEIGHTS: ("openvino", "torch"), _IR: ("openvino",), _GGUF: ("llamacpp",)}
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
    if threads is not None:
        check_number("threads", threads, Integral, 1, 4096)
    if cache_size is not None:
        check_number("cache_size, in GiB,", cache_size, Real, 0, 4096)
    kind = _format(checkpoint, backend)
    options = _Options("float16" if dtype == "half" else dtype, max_model_len, threads, cache_size, trust_remote_code)
    if backend == "auto":
        return _load_fastest(checkpoint, kind, options)
    try:
        return _LOADERS[backend](checkpoint, options)
    except UnsupportedError as error:
        way_out = "try --backend torch" if backend == "openvino" else _SEE_DOCS
        raise TokenseamError(f"{error}: {way_out}") from error


def _format(checkpoint: Checkpoint, backend: str) -> str:
    """Which of the checkpoint's sets of weights runs. An export beside the original is used only if asked for."""
    present = {
        _WEIGHTS: has_weights(checkpoint),
        _IR: MODEL_XML in checkpoint.files,
        _GGUF: any(map(is_gguf, checkpoint.files)),
    }
    if ADAPTER_CONFIG in checkpoint.files:
        check_base_is_whole(checkpoint)
        present = {_WEIGHTS: True}
    found = [kind for kind in present if present[kind]]
    if not found and "openvino_language_model.xml" in checkpoint.files:
        raise TokenseamError(f"{checkpoint.name} is the IR of a model with an image encoder: name its source model")
    usable = [kind for kind in found or [_WEIGHTS] if backend in ("auto", *_BACKENDS_FOR[kind])]
    if not usable:
        kind = (found or [_WEIGHTS])[0]
        raise TokenseamError(
            f"{checkpoint.name} is {kind}, which {backend} does not run: use --backend {_BACKENDS_FOR[kind][0]}"
        )
    return usable[0]


def _load_fastest(checkpoint: Checkpoint, kind: str, options: _Options) -> LoadedRuntime:
    order: tuple[str, ...]
    if kind != _WEIGHTS:
        order, why = _BACKENDS_FOR[kind], f"it is {kind}"
    elif options.dtype == "int8":
        order, why = ("openvino",), "no other backend quantizes"
    elif _torch_has_cuda():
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
    is_ir = _format(checkpoint, "openvino") == _IR
    if not is_ir:
        # A model that is for another backend is told from its config, without the second that the import takes.
        read_architecture(checkpoint, options.max_model_len)

    from tokenseam.runtimes.openvino.loading import load_ir, load_weights

    return _run(load_ir if is_ir else load_weights, "openvino", checkpoint, options)


def _load_torch(checkpoint: Checkpoint, options: _Options) -> LoadedRuntime:
    _import_torch("the torch backend")

    from tokenseam.runtimes.torch.loading import load

    return _run(partial(load, trust_remote_code=options.trust_remote_code), "torch", checkpoint, options)


def _load_llamacpp(checkpoint: Checkpoint, options: _Options) -> LoadedRuntime:
    import_extra("llama_cpp", "llamacpp", "running a GGUF file")

    from tokenseam.runtimes.llamacpp.loading import load

    return _run(load, "llamacpp", checkpoint, options)


def _run(
    load: Callable[..., tuple[Runtime, str, int]], backend: str, checkpoint: Checkpoint, options: _Options
) -> LoadedRuntime:
    size_cache = partial(_capacity, checkpoint.name, options)
    runtime, dtype, window = load(checkpoint, options.dtype, options.max_model_len, options.threads, size_cache)
    return LoadedRuntime(runtime, backend, dtype, window)


def _import_torch(purpose: str) -> None:
    for module in _TORCH_EXTRA:
        import_extra(module, "torch", purpose)


_LOADERS = {"openvino": _load_openvino, "torch": _load_torch, "llamacpp": _load_llamacpp}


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
