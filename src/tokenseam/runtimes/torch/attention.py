"""The attention and mask functions that transformers calls in place of a model's own. They use our paged cache."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from tokenseam.errors import UnsupportedError
from tokenseam.runtimes.torch.layout import AttentionBatch, Layout

NAME = "tokenseam"
# What models pass along and their eager attention does not read either. The mask carries the sliding window.
_NO_EFFECT = {"position_ids", "use_cache", "return_dict", "is_causal", "sliding_window", "logits_to_keep"}


@dataclass
class Step:
    layout: Layout
    storage: list[tuple[Tensor, Tensor]]
    """Keys and values as [slots, heads, size], for each call of the attention in a pass. The first pass fills it."""
    slots: int
    calls: int = 0


# Not every model hands its keyword arguments down to its attention.
current_step: ContextVar[Step] = ContextVar("current_step")


@dataclass(frozen=True)
class _Mask:
    """No tensor, so that a model which edits its mask fails and is not run with the edit lost."""

    batches: list[AttentionBatch]
    places: Tensor


def _mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> _Mask:
    """The model's own rule for what a layer sees, whether all, a sliding window or a chunk, at the true positions."""
    if use_vmap:
        raise UnsupportedError("its attention has a mask of its own")
    layout = current_step.get().layout
    return _Mask(*layout.batches(lambda queries, keys: mask_function(0, 0, queries, keys), local_size))


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, size] to [1, tokens, heads, size]. `s_aux` is each head's sink."""
    step = current_step.get()
    for name, option in options.items():
        if name not in _NO_EFFECT and (isinstance(option, Tensor) or option):
            raise UnsupportedError(f"its attention takes {name}")
    if not isinstance(attention_mask, _Mask):
        raise UnsupportedError("its attention has a mask of its own")
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    if step.calls == len(step.storage):
        step.storage.append((key.new_empty(step.slots, *key.shape[1:]), value.new_empty(step.slots, *value.shape[1:])))
    keys, values = step.storage[step.calls]
    step.calls += 1
    keys.index_copy_(0, step.layout.new_slots, key)
    values.index_copy_(0, step.layout.new_slots, value)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    mixed = [_attend(batch, query, keys, values, scale, softcap, s_aux) for batch in attention_mask.batches]
    return torch.cat(mixed).index_select(0, attention_mask.places)[None], None


def _attend(
    batch: AttentionBatch,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    spans, count = batch.rows.shape
    heads, kv_heads = query.shape[1], keys.shape[1]
    sharing = heads // kv_heads
    # Heads that share their keys count as more queries of one head, so that no key is repeated.
    query = _gather(query, batch.rows).reshape(spans, kv_heads, sharing * count, -1)
    keys, values = _gather(keys, batch.slots), _gather(values, batch.slots)
    visible = batch.visible[:, None].expand(-1, sharing, -1, -1).reshape(spans, 1, sharing * count, -1)
    if cap is None and sinks is None:
        mixed = torch.nn.functional.scaled_dot_product_attention(query, keys, values, visible, scale=scale)
    else:
        scores = (query @ keys.transpose(2, 3)).float() * scale
        if cap is not None:
            scores = (scores / cap).tanh_() * cap
        normalizer = scores.masked_fill_(~visible, -torch.inf).logsumexp(3, keepdim=True)
        if sinks is not None:
            normalizer = normalizer.logaddexp(sinks.float().repeat_interleave(count).view(kv_heads, -1, 1))
        mixed = (scores - normalizer).exp_().to(values.dtype) @ values
    return mixed.reshape(spans, heads, count, -1).transpose(1, 2).flatten(0, 1)


def _gather(states: Tensor, indices: Tensor) -> Tensor:
    """From [tokens, heads, size] to [spans, heads, tokens, size]."""
    return states.index_select(0, indices.flatten()).view(*indices.shape, *states.shape[1:]).transpose(1, 2)


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, _mask)
