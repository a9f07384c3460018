"""The local backends, a row each. Their libraries are imported on use, so the command line's help can read this."""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from tokenseam.errors import UnsupportedError, import_extra
from tokenseam.patching import restored_environment

if TYPE_CHECKING:
    from tokenseam.checkpoint.files import Checkpoint
    from tokenseam.runtimes.interface import Runtime

WEIGHTS, IR, GGUF = "a model in transformers' layout", "an OpenVINO IR", "a GGUF model"
TORCH_EXTRA = ("torch", "transformers", "accelerate")
_GPU_LIBRARY = re.compile(r"(lib)?ggml-(cann|cuda|hip|kompute|metal|musa|opencl|sycl|vulkan|webgpu)\.")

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
    """The packages that do its arithmetic. A resumed evaluation notices when one was upgraded."""
    import_loader: Callable[[str, LoadOptions], Loader]
    check_config: "Callable[[Checkpoint, int | None], None]" = lambda checkpoint, max_model_len: None
    """Refuses a model in transformers' layout from its config, before the slow import of the loader."""
    check_header: "Callable[[Checkpoint, int | None], None]" = lambda checkpoint, max_model_len: None
    """The same for a GGUF model."""
    reason_to_prefer: Callable[[], str | None] = lambda: None
    """Why `auto` tries it before the earlier rows on this machine, if it does."""
    token_cost: Callable[[str], float] = lambda dtype: 0.04 if dtype in ("bfloat16", "float16") else 0.12
    """What one more token adds to a step over one token, as a share of it, which decides how much is worth drafting.

    It is not timed, since a step's size can change its rounding, and a seeded run must repeat.
    """
    quantizes: bool = False
    batch_invariant: bool = False
    """Whether its results are the same bits in any batch, so that speculation cannot change an output."""
    uses_gpu: bool = False
    needs_extra: bool = False


def _native(kind: str, options: LoadOptions) -> Loader:
    from tokenseam.runtimes.native.loading import load, load_gguf

    return load_gguf if kind == GGUF else load


def _openvino(kind: str, options: LoadOptions) -> Loader:
    from tokenseam.runtimes.openvino.loading import load_ir, load_weights

    return load_ir if kind == IR else load_weights


@restored_environment()
def _torch(kind: str, options: LoadOptions) -> Loader:
    for module in TORCH_EXTRA:
        import_extra(module, "torch", "the torch backend")

    from tokenseam.runtimes.torch.loading import load

    return partial(load, trust_remote_code=options.trust_remote_code)


def _llamacpp(kind: str, options: LoadOptions) -> Loader:
    import_extra("llama_cpp", "llamacpp", "the llamacpp backend")

    from tokenseam.runtimes.llamacpp.loading import load

    return load


def _check_family(checkpoint: "Checkpoint", max_model_len: int | None) -> None:
    from tokenseam.model.architecture import read_architecture

    read_architecture(checkpoint, max_model_len)


def _check_plain_family(checkpoint: "Checkpoint", max_model_len: int | None) -> None:
    from tokenseam.model.architecture import read_architecture

    if not read_architecture(checkpoint, max_model_len).is_plain:
        raise UnsupportedError("it has layers other than ordinary attention and dense MLPs")


def _check_gguf_family(checkpoint: "Checkpoint", max_model_len: int | None) -> None:
    from tokenseam.checkpoint.gguf_header import read_gguf
    from tokenseam.checkpoint.gguf_metadata import require_gguf_file
    from tokenseam.model.gguf.architecture import read_gguf_architecture

    file = require_gguf_file(checkpoint)
    read_gguf_architecture(file, read_gguf(checkpoint, file), max_model_len)


def _native_token_cost(dtype: str) -> float:
    from tokenseam.runtimes.native.processor import token_cost

    return token_cost(dtype)


def _torch_has_cuda() -> bool:
    # Importing torch takes seconds, which a machine with no NVIDIA driver is spared.
    if not shutil.which("nvidia-smi") or not all(map(find_spec, TORCH_EXTRA)):
        return False
    import torch

    return torch.cuda.is_available()


def _llamacpp_has_gpu_library() -> bool:
    # The names of its libraries show this, which saves importing a build for the CPU.
    spec = find_spec("llama_cpp")
    if not spec or not spec.origin:
        return False
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(spec.origin).with_name("lib"))
    return any(_GPU_LIBRARY.match(file.name) for file in folder.glob("*ggml-*"))


# `auto` tries those that run a format in this order.
BACKENDS = {
    "native": Backend(
        (WEIGHTS, GGUF),
        ("llvmlite",),
        _native,
        _check_family,
        _check_gguf_family,
        token_cost=_native_token_cost,
        quantizes=True,
        batch_invariant=True,
    ),
    "openvino": Backend((WEIGHTS, IR), ("openvino",), _openvino, _check_plain_family, quantizes=True),
    "torch": Backend(
        (WEIGHTS,),
        ("torch", "transformers"),
        _torch,
        reason_to_prefer=lambda: "it has a GPU" if _torch_has_cuda() else None,
        uses_gpu=True,
        needs_extra=True,
    ),
    "llamacpp": Backend(
        (GGUF,),
        ("llama-cpp-python",),
        _llamacpp,
        reason_to_prefer=lambda: "it is built for a GPU" if _llamacpp_has_gpu_library() else None,
        needs_extra=True,
    ),
}
# An evaluation begun by the first release resumes with this order, or `auto` would not match its stored answers.
AUTO_BEFORE_NATIVE = "auto before native"
AUTOS = {"auto": tuple(BACKENDS), AUTO_BEFORE_NATIVE: ("openvino", "torch", "llamacpp")}


def backends_named(choice: str) -> list[str]:
    """The local backends that a value of `backend` allows. A URL or an unknown name allows none."""
    return [name for name in BACKENDS if name in AUTOS.get(choice, (choice,))]


def backends_for(kind: str, choice: str = "auto") -> list[str]:
    return [name for name in backends_named(choice) if kind in BACKENDS[name].formats]
