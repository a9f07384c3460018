"""A GGUF model's parts. Its table of tensors is held against its shape before any weight is read."""

import math
from collections.abc import Collection

from tokenseam.checkpoint.gguf_header import Header, TensorInfo
from tokenseam.checkpoint.gguf_weights import GgufWeights
from tokenseam.checkpoint.weights import FLOATS
from tokenseam.errors import UnsupportedError
from tokenseam.model.architecture import Architecture
from tokenseam.model.gguf.architecture import read_gguf_architecture
from tokenseam.model.gguf.rope import ROPE_TENSORS
from tokenseam.model.operations import Floats
from tokenseam.model.parts import Expected, Parts


class _GgufParts(Parts):
    def decay_rates(self, layer: int) -> Floats:
        """The converter has turned the logarithms into rates."""
        return self.vector("log_decay", layer)


def open_gguf_parts(name: str, header: Header, max_model_len: int | None, matrix_types: Collection[str]) -> Parts:
    """`matrix_types` are those that the runtime can multiply by and look tokens up in, such as F16 and Q4_K."""
    shape = read_gguf_architecture(name, header, max_model_len)
    in_shape = ROPE_TENSORS if any(each.rope for each in shape.attention_layers.values()) else ()
    tensors = {key: _flat_norm(key, each) for key, each in header.tensors.items() if key not in in_shape}
    weights = GgufWeights(name, header._replace(tensors=tensors), matrix_types)
    parts = _GgufParts(shape, weights, None, False)
    expected = list(parts.tensors())
    if unused := [key for key in tensors.keys() - {each.name for each in expected} if not parts.is_spare(key)]:
        raise UnsupportedError(f"{name}: its tensor {min(unused)!r:.80} is not supported")
    for each in expected:
        if each.is_optional and each.name not in tensors:
            continue
        kind = weights.check(each.name, *each.shape).type
        if kind not in FLOATS and (what := _needs_floats(each, shape)):
            raise UnsupportedError(f"{name}: its {what} in {kind} is not supported")
    return parts


def _flat_norm(name: str, tensor: TensorInfo) -> TensorInfo:
    """The converter gives Mamba's norm a row for each group."""
    return tensor._replace(shape=(math.prod(tensor.shape),)) if name.endswith(".ssm_norm.weight") else tensor


def _needs_floats(tensor: Expected, shape: Architecture) -> str | None:
    """What it is, if it has rows and is computed with outside the kernels for quantized matrices."""
    if tensor.part == "positions":
        return "table of positions"
    if tensor.part == "head" and shape.normalized_head:
        return "normalized head"
    return tensor.name if tensor.part.endswith("_conv") or tensor.name.endswith(".bias") else None
