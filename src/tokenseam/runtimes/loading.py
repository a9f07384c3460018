"""Picks a runtime for a checkpoint, and sizes its window and its cache."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_header import read_gguf
from tokenseam.checkpoint.gguf_metadata import require_gguf_file
from tokenseam.checkpoint.gguf_names import is_gguf
from tokenseam.checkpoint.ir import MODEL_XML
from tokenseam.checkpoint.lora import ADAPTER_CONFIG, check_base_is_whole
from tokenseam.checkpoint.weights import has_weights
from tokenseam.checkpoint.zero_tail import check_gguf_tails
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.params import check_number
from tokenseam.runtimes.backends import AUTOS, BACKENDS, GGUF, IR, WEIGHTS, LoadOptions, backends_for, backends_named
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
    if backend in AUTOS:
        return _load_fastest(backend, checkpoint, kind, options)
    try:
        return _load(backend, checkpoint, kind, options)
    except UnsupportedError as error:
        raise TokenseamError(f"{error}: {_advice(backend, checkpoint, kind, options)}") from error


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
    if not backends_named(backend):
        raise TokenseamError(f"there is no backend {backend!r}: use auto, {', '.join(BACKENDS)} or a server's URL")
    found = formats_in(checkpoint)
    if not found and "openvino_language_model.xml" in checkpoint.files:
        raise TokenseamError(f"{checkpoint.name} is the IR of a model with an image encoder: name its source model")
    usable = [kind for kind in found or [WEIGHTS] if backends_for(kind, backend)]
    if not usable:
        kind = (found or [WEIGHTS])[0]
        raise TokenseamError(
            f"{checkpoint.name} is {kind}, which {backend} does not run: use --backend {backends_for(kind)[0]}"
        )
    return usable[0]


def _load_fastest(auto: str, checkpoint: Checkpoint, kind: str, options: LoadOptions) -> LoadedRuntime:
    order = _capable_backends(auto, kind, options)
    why = "it is the fastest on a CPU" if kind == WEIGHTS or len(order) > 1 else f"it is {kind}"
    for name in order[1:]:
        if reason := BACKENDS[name].reason_to_prefer():
            order, why = [name, *(other for other in order if other != name)], reason
    refusals: dict[str, list[str]] = {}
    for name in order:
        try:
            loaded = _load(name, checkpoint, kind, options, _refused(refusals))
        except UnsupportedError as error:
            refusals.setdefault(str(error), []).append(name)
            continue
        # The choice is worth a message only after a refusal, or if the backend is an extra.
        level = logging.INFO if refusals or BACKENDS[name].needs_extra else logging.DEBUG
        log.log(
            level, "%s runs on %s in %s, because %s.", checkpoint.name, name, loaded.dtype, _refused(refusals) or why
        )
        return loaded
    raise TokenseamError(f"{_refused(refusals)}: {_SEE_DOCS}")


def _capable_backends(auto: str, kind: str, options: LoadOptions) -> list[str]:
    """Only plain weights need a backend that quantizes. An export's own loader checks the dtype."""
    must_quantize = kind == WEIGHTS and options.dtype == "int8"
    return [name for name in backends_for(kind, auto) if BACKENDS[name].quantizes or not must_quantize]


def _refused(refusals: dict[str, list[str]]) -> str:
    """Each reason once, after the backends that gave it."""
    return ", and ".join(f"{' and '.join(names)} cannot run the model ({why})" for why, names in refusals.items())


def _advice(backend: str, checkpoint: Checkpoint, kind: str, options: LoadOptions) -> str:
    """Suggest the later backends that accept the config, since they run more models than the earlier ones."""
    names, candidates = list(BACKENDS), []
    for name in _capable_backends("auto", kind, options):
        if names.index(name) > names.index(backend):
            with suppress(UnsupportedError):
                BACKENDS[name].check_config(checkpoint, options.max_model_len)
                candidates.append(f"--backend {name}")
    return f"try {' or '.join(candidates)}" if candidates else _SEE_DOCS


def _load(name: str, checkpoint: Checkpoint, kind: str, options: LoadOptions, refused: str = "") -> LoadedRuntime:
    """`refused` says why the backends before it did not run, which is why a missing extra is needed."""
    backend = BACKENDS[name]
    if kind == WEIGHTS:
        backend.check_config(checkpoint, options.max_model_len)
    elif kind == GGUF:
        backend.check_header(checkpoint, options.max_model_len)
        check_gguf_tails(read_gguf(checkpoint, require_gguf_file(checkpoint)))
    try:
        load = backend.import_loader(kind, options)
    except TokenseamError as error:
        if not refused:
            raise
        raise TokenseamError(f"{refused}, and {error}") from error
    size_cache = partial(_capacity, checkpoint.name, options)
    runtime, dtype, window = load(checkpoint, options.dtype, options.max_model_len, options.threads, size_cache)
    return LoadedRuntime(runtime, name, dtype, window)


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
