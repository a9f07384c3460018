"""The local backends, a row each. Their libraries are imported on use, so the command line's help can read this."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from tokenseam.errors import import_extra

if TYPE_CHECKING:
    from tokenseam.checkpoint.files import Checkpoint
    from tokenseam.runtimes.interface import Runtime

WEIGHTS, IR, GGUF = "a model in transformers' layout", "an OpenVINO IR", "a GGUF model"
TORCH_EXTRA = ("torch", "transformers", "accelerate")

Loader: TypeAlias = "Callable[..., tuple[Runtime, str, int]]"
"""From (checkpoint, dtype, max_model_len, threads, size_cache) to the runtime, its dtype and its window."""


@dataclass(frozen=True)
class LoadOptions:
    dtype: str
    max_model_len: int | None
    threads: int | None
    cache_size: float | None
    trust_remote_code: bool


@dataclass(frozen=True)
class Backend:
    formats: tuple[str, ...]
    packages: tuple[str, ...]
    """Those that compute. A resumed evaluation notices an upgrade of them."""
    import_loader: "Callable[[Checkpoint, str, LoadOptions], Loader]"


def _openvino(checkpoint: "Checkpoint", kind: str, options: LoadOptions) -> Loader:
    from tokenseam.model.architecture import read_architecture

    if kind == WEIGHTS:
        # A model that is for another backend is told from its config, without the second that the import takes.
        read_architecture(checkpoint, options.max_model_len)

    from tokenseam.runtimes.openvino.loading import load_ir, load_weights

    return load_ir if kind == IR else load_weights


def _torch(checkpoint: "Checkpoint", kind: str, options: LoadOptions) -> Loader:
    import_torch("the torch backend")

    from tokenseam.runtimes.torch.loading import load

    return partial(load, trust_remote_code=options.trust_remote_code)


def _llamacpp(checkpoint: "Checkpoint", kind: str, options: LoadOptions) -> Loader:
    import_extra("llama_cpp", "llamacpp", "running a GGUF file")

    from tokenseam.runtimes.llamacpp.loading import load

    return load


def import_torch(purpose: str) -> None:
    for module in TORCH_EXTRA:
        import_extra(module, "torch", purpose)


# `auto` tries those that run a format in this order.
BACKENDS = {
    "openvino": Backend((WEIGHTS, IR), ("openvino",), _openvino),
    "torch": Backend((WEIGHTS,), ("torch", "transformers"), _torch),
    "llamacpp": Backend((GGUF,), ("llama-cpp-python",), _llamacpp),
}


def backends_for(kind: str) -> list[str]:
    return [name for name, backend in BACKENDS.items() if kind in backend.formats]
