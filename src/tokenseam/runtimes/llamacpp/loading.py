"""Loads a GGUF model in llama.cpp."""

import os
from pathlib import Path

import llama_cpp

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_header import Header, read_gguf
from tokenseam.checkpoint.gguf_library import GgufModel
from tokenseam.checkpoint.gguf_metadata import require_gguf_file
from tokenseam.checkpoint.window import asked_window, cut_window
from tokenseam.errors import UnsupportedError
from tokenseam.runtimes.gguf_dtype import choose_cache_type, dtype_name
from tokenseam.runtimes.interface import Runtime, SizeCache
from tokenseam.runtimes.llamacpp.context import MAX_SEQUENCES, BatchEntry, LlamaContext, is_recurrent
from tokenseam.runtimes.llamacpp.runtime import LlamaCppRuntime
from tokenseam.runtimes.openmp import end_idle_threads

# A recurrent state has its full size from the first token. The cache holds one for this many tokens of its capacity.
TOKENS_PER_STATE = 1024
MIN_STATES = 4
# A lower bound, which covers the ids and the bookkeeping.
_MIN_BYTES_PER_TOKEN = 64


def load(
    checkpoint: Checkpoint, dtype: str, max_model_len: int | None, threads: int | None, size_cache: SizeCache
) -> tuple[Runtime, str, int]:
    cache_type, threads = choose_cache_type(dtype), threads or _count_cores()
    file = require_gguf_file(checkpoint)
    header = read_gguf(checkpoint, file)
    model = _open_causal(checkpoint.name, checkpoint.path(file), header)
    window = _window(checkpoint.name, model, header, max_model_len)

    capacity = size_cache(window, _bytes_per_token(model, cache_type, threads))
    window = min(window, capacity)
    states = max(capacity // TOKENS_PER_STATE, MIN_STATES) if is_recurrent(model) else MAX_SEQUENCES
    sequences = min(states, MAX_SEQUENCES)
    capacity = min(capacity, sequences * window)
    # llama.cpp picks LongRoPE's factors by the size of its cache, and it is the window that must decide.
    if (short_window := _short_rope_window(header)) and window <= short_window:
        capacity = min(capacity, short_window)
    context = LlamaContext(model, capacity, sequences, cache_type, threads)
    runtime = LlamaCppRuntime(context, capacity, llama_cpp.llama_model_n_params(model.handle))
    end_idle_threads(llama_cpp.llama_cpp._lib._name)
    return runtime, dtype_name(header, dtype), window


def _open_causal(name: str, path: Path, header: Header) -> GgufModel:
    metadata = header.metadata
    if metadata.get("general.type") == "adapter":
        raise UnsupportedError(f"{name} is a LoRA adapter in GGUF, which runs only once it is merged into its base")
    model = GgufModel(path)
    if (
        not metadata.get(f"{metadata['general.architecture']}.attention.causal", True)
        or llama_cpp.llama_model_has_encoder(model.handle)
        or llama_cpp.llama_model_is_diffusion(model.handle)
    ):
        raise UnsupportedError(f"{name} is not a causal language model")
    return model


def _window(name: str, model: GgufModel, header: Header, max_model_len: int | None) -> int:
    trained: int = llama_cpp.llama_model_n_ctx_train(model.handle)
    window = asked_window(max_model_len, trained) or trained
    if llama_cpp.llama_model_n_swa(model.handle):
        return window
    sliding = header.metadata.get(f"{header.metadata['general.architecture']}.attention.sliding_window")
    return cut_window(name, window, max_model_len is not None, sliding, "llama.cpp ignores its sliding window")


def _bytes_per_token(model: GgufModel, cache_type: str, threads: int) -> int:
    """The size of a cached token. It is measured, since what a cache holds differs between architectures."""
    probe, sizes = LlamaContext(model, 2, 1, cache_type, threads), []
    for position in range(2):
        probe.decode([BatchEntry(0, position, [0])])
        sizes.append(probe.bytes_of(0))
    state = sizes[0] // TOKENS_PER_STATE if probe.is_recurrent else 0
    return max(sizes[1] - sizes[0] + state, _MIN_BYTES_PER_TOKEN)


def _short_rope_window(header: Header) -> int | None:
    if "rope_factors_long.weight" not in header.tensors:
        return None
    metadata = header.metadata
    family = metadata["general.architecture"]
    return int(metadata.get(f"{family}.rope.scaling.original_context_length", metadata[f"{family}.context_length"]))


def _count_cores() -> int:
    """llama.cpp's threads wait for one another by spinning, so two on one core are slower than one."""
    if not hasattr(os, "sched_getaffinity"):
        return max((os.cpu_count() or 1) // 2, 1)
    siblings = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings") for cpu in os.sched_getaffinity(0)]
    return len({file.read_text() if file.exists() else file for file in siblings})
