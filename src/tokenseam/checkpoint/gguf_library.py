"""Opens a GGUF file in llama.cpp, whose log goes to ours at debug level and whose errors go into our messages."""

import logging
import os
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from tokenseam.checkpoint.gguf_header import read_header
from tokenseam.checkpoint.gguf_metadata import check_tokens_differ
from tokenseam.errors import TokenseamError, import_extra

_ERROR_LEVEL = 4
_reported = threading.local()

log = logging.getLogger(__name__)


class GgufModel:
    """llama.cpp's model, which is freed with this object."""

    def __init__(self, path: Path, vocab_only: bool = False, overrides: Mapping[str, bool | int | str] = {}) -> None:
        self.library: Any = import_extra("llama_cpp", "llamacpp", f"using {path.name}")
        library = self.library
        _take_over_log(library)
        check_tokens_differ(str(path), read_header(path).metadata.get("tokenizer.ggml.tokens"))
        params = library.llama_model_default_params()
        params.vocab_only = vocab_only
        params.kv_overrides = _overrides(library, overrides)
        if vocab_only:
            params.n_gpu_layers = 0
        # On the main thread, Ctrl-C would be raised inside the log's callback, which swallows it.
        with ThreadPoolExecutor(1) as pool:
            self.handle = pool.submit(library.llama_model_load_from_file, os.fsencode(path), params).result()
            reason = pool.submit(take_error).result()
        if not self.handle:
            raise TokenseamError(
                f"llama.cpp cannot load {path} ({reason}): download it again, or upgrade llama-cpp-python"
            )
        weakref.finalize(self, library.llama_model_free, self.handle)
        self.vocab = library.llama_model_get_vocab(self.handle)
        self.vocab_size: int = library.llama_vocab_n_tokens(self.vocab)


def take_error() -> str:
    """The first error that llama.cpp has logged on this thread since the last call. Later ones only follow from it."""
    error: str = vars(_reported).pop("error", "it gives no reason")
    return error.strip().partition("\n")[0].split(": ", 1)[-1].removeprefix("error loading model: ")[:300]


@cache
def _take_over_log(library: Any) -> object:
    """The cache keeps the callback alive."""

    def receive(level: int, data: bytes, _: object) -> None:
        text = data.decode(errors="replace")
        if level == _ERROR_LEVEL:
            vars(_reported).setdefault("error", text)
        log.debug("%s", text.rstrip())

    callback = library.llama_log_callback(receive)
    library.llama_log_set(callback, None)
    library.llama_backend_init()
    return callback


def _overrides(library: Any, values: Mapping[str, bool | int | str]) -> Any:
    kinds = {
        bool: (library.LLAMA_KV_OVERRIDE_TYPE_BOOL, "val_bool"),
        int: (library.LLAMA_KV_OVERRIDE_TYPE_INT, "val_i64"),
        str: (library.LLAMA_KV_OVERRIDE_TYPE_STR, "val_str"),
    }
    # An entry with no key ends the array.
    array = (library.llama_model_kv_override * (len(values) + 1))()
    for entry, (key, value) in zip(array, values.items(), strict=False):
        entry.key, (entry.tag, field) = key.encode(), kinds[type(value)]
        setattr(entry.value, field, value.encode() if isinstance(value, str) else value)
    return array
