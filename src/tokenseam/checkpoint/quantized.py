"""Matrices that safetensors hold quantized, with their scales in another tensor: MXFP4 and FP8."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_types import MXFP4_IN_PAIRS, block_dtype
from tokenseam.checkpoint.settings import text_settings
from tokenseam.checkpoint.weights import Weights, as_bfloat16, as_float32, weight_paths
from tokenseam.errors import TokenseamError

Rows = slice | NDArray[np.intp]

_BYTES = {"U8": np.uint8}
_DEFAULT_FP8_BLOCK = [128, 128]


def _fp8_values() -> NDArray[np.uint16]:
    """Each E4M3 byte in bfloat16, which holds them all exactly."""
    exponents, fractions = np.divmod(np.arange(128), 8)
    values = np.where(exponents, 8 + fractions, 2 * fractions) * 2.0 ** (exponents - 10)
    values[-1] = np.nan
    return as_bfloat16(np.concatenate([values, -values]).astype(np.float32))


_FP8_VALUES = _fp8_values()


Scaled = tuple[NDArray[Any], float]
"""A matrix, and the scale that it is still to be multiplied by."""


class QuantizedWeights(Weights):
    """A model's weights, of which some may be quantized. Activations are not quantized, as in transformers on a CPU."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.name, weight_paths(checkpoint))
        # The rows and the columns that share a scale.
        self._fp8_block = quantization(checkpoint.config("config.json")).get("weight_block_size", _DEFAULT_FP8_BLOCK)

    def quantized(self, stem: str, shape: tuple[int, ...], expert: tuple[int, ...], rows: Rows) -> Scaled | None:
        """These rows, if the matrix is quantized. `expert` indexes a tensor that holds all experts."""
        if f"{stem}_blocks" in self.names:
            return self._mxfp4(stem, shape, (*expert, rows))
        name = next((name for name in (stem, f"{stem}.weight") if f"{name}_scale_inv" in self.names), None)
        return self._fp8(name, shape, expert, rows) if name else None

    def _mxfp4(self, stem: str, shape: tuple[int, ...], index: tuple[Any, ...]) -> Scaled:
        """It stays in blocks of 4-bit floats with an exponent."""
        blocks, rest = divmod(shape[-1], MXFP4_IN_PAIRS.block_values)
        if rest:
            raise TokenseamError(f"rows of {shape[-1]} are no whole blocks of MXFP4: use the config of these weights")
        exponents = self.tensor(f"{stem}_scales", *shape[:-1], blocks, types=_BYTES)[index]
        levels = self.tensor(f"{stem}_blocks", *shape[:-1], blocks, 16, types=_BYTES)[index]
        joined = np.concatenate([exponents[..., np.newaxis], levels], -1)
        return joined.view(block_dtype(MXFP4_IN_PAIRS.name))[..., 0], 1

    def _fp8(self, name: str, shape: tuple[int, ...], expert: tuple[int, ...], rows: Rows) -> Scaled:
        """A scale for the whole matrix is kept apart, so that the values stay exact in 16 bits."""
        values = _FP8_VALUES[self.tensor(name, *shape, types={"F8_E4M3": np.uint8})[expert][rows]]
        if (scales := self.tensor(f"{name}_scale_inv")).size == 1:
            return values, as_float32(scales.ravel()).item()
        block = self._fp8_block or list(shape[-2:])
        if not isinstance(block, list) or len(block) != 2 or not all(type(each) is int and each > 0 for each in block):
            raise TokenseamError(f"weight_block_size of {self.model} must be two sizes: restore config.json")
        down, across = (np.arange(size) // each for size, each in zip(shape[-2:], block, strict=True))
        scales = self.tensor(f"{name}_scale_inv", *shape[:-2], int(down[-1]) + 1, int(across[-1]) + 1)
        return as_float32(values) * as_float32(scales[expert])[:, across][down[rows]], 1


def companions(stem: str) -> set[str]:
    """The names of all tensors that a quantized matrix can bring."""
    ends = "_blocks", "_scales", "_scale_inv", ".weight_scale_inv", ".activation_scale", "_activation_scale"
    return {stem + end for end in ends}


def quantization(config: dict[str, Any]) -> dict[str, Any]:
    """The config's `quantization_config`, which is empty for weights in plain floats."""
    stated = config.get("quantization_config") or text_settings(config).get("quantization_config") or {}
    return stated if isinstance(stated, dict) else {"quant_method": stated}


def is_readable(config: dict[str, Any]) -> bool:
    return not (stated := quantization(config)) or stated.get("quant_method") in ("mxfp4", "fp8")
