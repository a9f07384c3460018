"""Loads a checkpoint on torch."""

import logging

import torch

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.errors import UnsupportedError
from tokenseam.patching import restored_environment
from tokenseam.runtimes.interface import Runtime, SizeCache
from tokenseam.runtimes.openmp import end_idle_threads
from tokenseam.runtimes.torch.detect_method import choose_method
from tokenseam.runtimes.torch.model import (
    Model,
    choose_device,
    choose_dtype,
    no_hub_kernels,
    quiet,
    read_config,
    read_window,
)

log = logging.getLogger(__name__)


@restored_environment()
def load(
    checkpoint: Checkpoint,
    dtype: str,
    max_model_len: int | None,
    threads: int | None,
    size_cache: SizeCache,
    trust_remote_code: bool,
) -> tuple[Runtime, str, int]:
    """The runtime, its dtype and its window."""
    device = choose_device()
    dtype = choose_dtype(dtype, device)
    if threads:
        torch.set_num_threads(threads)
    with quiet(), no_hub_kernels():
        config = read_config(checkpoint, trust_remote_code)
        window = read_window(config, max_model_len)
        model = Model(checkpoint, config, dtype, device, trust_remote_code)
        method = choose_method(model, dtype)
        capacity = size_cache(window, method.bytes_per_token)
        window = min(window, capacity)
        model.settle_rope(window)
        try:
            runtime = method.build(capacity)
        except torch.OutOfMemoryError as error:
            raise UnsupportedError(f"the {device.type} device has no room for a cache of {capacity} tokens") from error
    if method.obstacle:
        log.info("%s runs one sequence at a time: %s.", checkpoint.name, method.obstacle)
    end_idle_threads(torch._C.__file__)
    return runtime, dtype, window
