"""Finds the fastest way to run a model that gives the model's own logits, by trying each on a few tokens."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from tokenseam.errors import UnsupportedError, first_line
from tokenseam.runtimes.interface import Chunk, Logits, Runtime
from tokenseam.runtimes.torch import attention
from tokenseam.runtimes.torch.model import Model, reason
from tokenseam.runtimes.torch.packed import PackedRuntime
from tokenseam.runtimes.torch.single import BLOCK_SIZE, Pace, SingleRuntime

# In a real vocabulary these are common words, past the bytes and the reserved ids.
_IDS = (1510, 1203, 2318, 1117, 1862, 2940, 1444, 2075)
# Where they are cut: a prompt, more of it, and a decoding step.
_CUTS = (3, 7, 8)
_CAPACITY = 4 * BLOCK_SIZE
# The gap that rounding explains, as a share of the logits' spread.
_TOLERANCES = {"float32": 0.001, "float16": 0.03, "bfloat16": 0.1}

Build = Callable[[int], PackedRuntime | SingleRuntime]
"""Makes a runtime whose cache holds that many tokens."""


class Method(NamedTuple):
    build: Build
    bytes_per_token: int
    obstacle: str | None
    """Why sequences run singly, if they do."""


def choose_method(model: Model, dtype: str) -> Method:
    try:
        ids = [token % model.module.get_input_embeddings().num_embeddings for token in _IDS]
        with torch.inference_mode():
            expected = model.run(ids, list(range(len(ids))), use_cache=False)[0].cpu().numpy()
    except Exception as error:  # A model's code may raise anything.
        raise UnsupportedError(f"{model.name} fails in transformers ({reason(error)})") from error
    if np.isnan(expected).any():
        raise UnsupportedError(f"{model.name} computes NaN in {dtype}, which float32 may avoid")

    def attempt(build: Build, obstacle: str | None) -> Method:
        runtime = build(_CAPACITY)
        if not _gap(_logits_in_pieces(runtime, ids), expected) <= _TOLERANCES[dtype]:
            raise UnsupportedError("its logits change when a sequence runs in pieces")
        return Method(build, runtime.bytes_per_token, obstacle)

    try:
        model.module.set_attn_implementation(attention.NAME)
        return attempt(partial(PackedRuntime, model), None)
    except Exception as error:
        model.module.set_attn_implementation("eager")
        obstacle = str(error) if isinstance(error, UnsupportedError) else "it needs transformers' own cache or masks"

    for pace in Pace:
        try:
            note = ", and each step runs the whole sequence" if pace is Pace.WHOLE else ""
            return attempt(partial(SingleRuntime, model, pace=pace), obstacle + note)
        except Exception as error:
            failure = error
    raise UnsupportedError(f"{model.name} is not a causal model: {first_line(failure)}") from failure


def _logits_in_pieces(runtime: Runtime, ids: list[int]) -> Logits:
    """Each piece runs on a fork, and after a piece of another sequence."""
    cache, other = runtime.new_cache(), runtime.new_cache()
    pieces = []
    for start, end in zip((0, *_CUTS), _CUTS, strict=False):
        cache = runtime.fork(cache, start)
        runtime.reserve(cache, end)
        runtime.reserve(other, end)
        chunks = [Chunk(other, ids[::-1][start:end]), Chunk(cache, ids[start:end], logit_rows=end - start)]
        pieces.append(runtime.forward(chunks)[1].logits)
    return np.concatenate(pieces)


def _gap(ours: Logits, expected: Logits) -> float:
    """The mean distance between rows, apart from a shift of a whole row, which changes no probability."""
    # Some models rule ids out with the lowest number there is.
    usable = (np.abs(expected) < 1e4).all(0)
    gaps = (ours[:, usable] - expected[:, usable]).std(1) / (expected[:, usable].std(1) + 1e-6)
    return float(gaps.mean())
