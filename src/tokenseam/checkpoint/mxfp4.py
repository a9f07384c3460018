"""Matrices that safetensors hold in MXFP4, as gpt-oss's experts: 4-bit floats in one tensor, exponents in another."""

from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.gguf_types import MXFP4_IN_PAIRS, block_dtype
from tokenseam.checkpoint.weights import MappedWeights, Weights
from tokenseam.errors import TokenseamError

_BYTES = {"U8": np.uint8}


def is_mxfp4(weights: MappedWeights, stem: str) -> TypeGuard[Weights]:
    return isinstance(weights, Weights) and f"{stem}_blocks" in weights.names


def read_mxfp4(
    weights: Weights, stem: str, shape: tuple[int, ...], index: tuple[Any, ...]
) -> tuple[NDArray[Any], set[str]]:
    """The indexed rows as blocks, and the names of the tensors that they come from."""
    blocks, rest = divmod(shape[-1], MXFP4_IN_PAIRS.block_values)
    if rest:
        raise TokenseamError(f"rows of {shape[-1]} are no whole blocks of MXFP4: use the config of these weights")
    names = f"{stem}_scales", f"{stem}_blocks"
    exponents = weights.tensor(names[0], *shape[:-1], blocks, types=_BYTES)[index]
    levels = weights.tensor(names[1], *shape[:-1], blocks, 16, types=_BYTES)[index]
    joined = np.concatenate([exponents[..., np.newaxis], levels], -1)
    return joined.view(block_dtype(MXFP4_IN_PAIRS.name))[..., 0], set(names)
