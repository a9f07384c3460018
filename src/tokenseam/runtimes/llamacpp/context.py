"""llama.cpp's context: numbered sequences whose tokens share one pool of cells, and the call that extends them."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.gguf_library import GgufModel, take_error
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.runtimes.interface import Logits

MAX_SEQUENCES = 256
BATCH_SIZE = 512
CACHE_TYPES = {"float32": 0, "float16": 1, "bfloat16": 30}
"""ggml's number for each."""
# llama.cpp rounds the cells up to a multiple of this, and aborts if a batch cannot hold a token of every sequence.
_CELL_STEP = 256
_NO_ROOM = 1


class BatchEntry(NamedTuple):
    sequence: int
    start: int
    ids: list[int]
    rows: Sequence[int] = ()
    """The indices of the ids whose logits are wanted."""


class LlamaContext:
    def __init__(self, model: GgufModel, cells: int, sequences: int, cache_type: str, threads: int) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = -(-cells // _CELL_STEP) * _CELL_STEP
        params.n_batch = params.n_ubatch = BATCH_SIZE
        params.n_seq_max = sequences
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = CACHE_TYPES[cache_type]
        # Otherwise each sequence has a pool of its own, and copying part of one aborts the process.
        params.kv_unified = params.swa_full = True
        if cache_type == "float32":
            # Flash attention rounds keys and values to 16 bits.
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        take_error()
        self._handle = llama_cpp.llama_init_from_model(model.handle, params)
        if not self._handle:
            raise TokenseamError(
                f"llama.cpp cannot make a cache of {cells} tokens ({take_error()}): lower cache_size or max_model_len"
            )
        weakref.finalize(self, _free, self._handle, model)
        self._memory = llama_cpp.llama_get_memory(self._handle)
        if not self._memory or llama_cpp.llama_pooling_type(self._handle) != llama_cpp.LLAMA_POOLING_TYPE_NONE:
            raise UnsupportedError("the GGUF file holds an embedding model, which does not predict the next token")
        self.sequences = sequences
        self.vocab_size = model.vocab_size
        self.batch_size: int = llama_cpp.llama_n_batch(self._handle)
        self.is_recurrent = is_recurrent(model)
        self.sliding_window: int = llama_cpp.llama_model_n_swa(model.handle)

    def decode(self, entries: Sequence[BatchEntry]) -> Logits | None:
        """The wanted rows, valid until the next call. If the cells are too few, nothing changes and it returns None."""
        ids = np.concatenate([entry.ids for entry in entries], dtype=np.int32)
        if not 0 < len(ids) <= self.batch_size:
            raise AssertionError(f"llama.cpp would abort on a batch of {len(ids)} ids")
        lengths = [len(entry.ids) for entry in entries]
        positions = np.concatenate([np.arange(len(entry.ids)) + entry.start for entry in entries], dtype=np.int32)
        wanted = np.zeros(len(ids), np.int8)
        for entry, offset in zip(entries, np.cumsum([0, *lengths]), strict=False):
            wanted[offset:][list(entry.rows)] = 1
        # Each token has a list of the sequences that it joins.
        owners = np.repeat(np.array([entry.sequence for entry in entries], np.int32), lengths)
        lists = np.arange(len(ids), dtype=np.uintp) * owners.itemsize + owners.ctypes.data
        arrays: dict[str, NDArray[Any]]
        arrays = {"token": ids, "pos": positions, "n_seq_id": np.ones_like(ids), "seq_id": lists, "logits": wanted}
        types = dict(llama_cpp.llama_batch._fields_)
        pointers = {name: ctypes.cast(array.ctypes.data, types[name]) for name, array in arrays.items()}
        take_error()
        status = llama_cpp.llama_decode(self._handle, llama_cpp.llama_batch(n_tokens=len(ids), **pointers))
        if status == _NO_ROOM:
            return None
        if status:
            raise TokenseamError(f"llama.cpp failed a step ({take_error()}): if memory is short, lower cache_size")
        shape = (int(wanted.sum()), self.vocab_size)
        if not shape[0]:
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._handle), shape)

    def copy(self, source: int, target: int, length: int | None) -> None:
        """Let an empty sequence share the start of another, or with no length all of it."""
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1 if length is None else length)

    def cut(self, sequence: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, length or -1, -1):
            raise AssertionError(f"llama.cpp cannot cut sequence {sequence} to {length} tokens")

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)

    def span(self, sequence: int) -> range:
        """The positions that every layer still holds. Those that have left a sliding window may be overwritten."""
        first = llama_cpp.llama_memory_seq_pos_min(self._memory, sequence)
        return range(max(first, 0), llama_cpp.llama_memory_seq_pos_max(self._memory, sequence) + 1)

    def bytes_of(self, sequence: int) -> int:
        return int(llama_cpp.llama_state_seq_get_size(self._handle, sequence))


def is_recurrent(model: GgufModel) -> bool:
    """Whether any layer folds the past into a state, which cannot be cut short."""
    return bool(llama_cpp.llama_model_is_recurrent(model.handle) or llama_cpp.llama_model_is_hybrid(model.handle))


def _free(handle: Any, _model: GgufModel) -> None:
    """The model must outlive its context."""
    llama_cpp.llama_free(handle)
