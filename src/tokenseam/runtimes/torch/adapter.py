"""Merges a LoRA adapter into a model that transformers has loaded."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tokenseam.checkpoint.adapter import Adapter
from tokenseam.checkpoint.weights import as_float32
from tokenseam.errors import TokenseamError, UnsupportedError


def merge_adapter(model: Any, adapter: Adapter) -> None:
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    if getattr(model.config, "tie_word_embeddings", False):
        adapter.tie_token_rows(next(path for path, module in model.named_modules() if module is tables[0]))
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if not adapter.changes(name):
            continue
        if weight.dtype.itemsize < 2:
            raise UnsupportedError("its adapter changes weights that transformers keeps quantized on this device")
        adapter.mark_used(name)
        path, _, field = name.rpartition(".")
        module, shape = model.get_submodule(path), list(weight.shape)
        if module in tables:
            shape[0] = adapter.vocab_size or shape[0]
        whole = adapter.replacement(name, *shape)
        values = weight.detach().float().cpu().numpy() if whole is None else as_float32(whole)
        values = adapter.with_token_rows(name, values.copy())
        is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        matrices = values if values.ndim == 3 else [values] if values.ndim == 2 else []
        for expert, stored in enumerate(matrices):
            matrix = stored.T if is_transposed else stored
            if update := adapter.update(name, matrix, slice(None), len(matrix), expert, len(matrices)):
                matrix[:] = update.merged_into(matrix)
        # A new parameter, since a tied one may change as the embedding and not as the head.
        setattr(module, field, torch.nn.Parameter(torch.from_numpy(values).to(weight), requires_grad=False))
    adapter.check_all_used()
    if len(tables[0].weight) < (adapter.vocab_size or 0):
        raise TokenseamError(f"the adapter {adapter.name} adds tokens to the head alone: save its embedding too")
