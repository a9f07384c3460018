"""A GGUF model's parts. Its table of tensors is held against its shape before any weight is read."""

from collections.abc import Collection

from tokenseam.checkpoint.gguf_header import Header
from tokenseam.checkpoint.gguf_weights import GgufWeights
from tokenseam.checkpoint.weights import FLOATS
from tokenseam.errors import UnsupportedError
from tokenseam.model.gguf.architecture import read_gguf_architecture
from tokenseam.model.gguf.rope import ROPE_TENSORS
from tokenseam.model.parts import Parts


def open_gguf_parts(name: str, header: Header, max_model_len: int | None, matrix_types: Collection[str]) -> Parts:
    """`matrix_types` are those that the runtime can multiply by and look tokens up in, such as F16 and Q4_K."""
    shape = read_gguf_architecture(name, header, max_model_len)
    if "positions" not in shape.family.parts:
        # They are in the shape by now.
        header = header._replace(tensors={key: each for key, each in header.tensors.items() if key not in ROPE_TENSORS})
    weights = GgufWeights(name, header, matrix_types)
    parts = Parts(shape, weights, None, False)
    expected = list(parts.tensors())
    if unused := header.tensors.keys() - {each.name for each in expected}:
        raise UnsupportedError(f"{name}: its tensor {min(unused)!r:.80} is not supported")
    for each in expected:
        if each.is_optional and each.name not in header.tensors:
            continue
        kind = weights.check(each.name, *each.shape).type
        # These two are computed with outside the runtime's kernels.
        needs_floats = each.part == "positions" or (each.part == "head" and shape.normalized_head)
        if needs_floats and kind not in FLOATS:
            what = "table of positions" if each.part == "positions" else "normalized head"
            raise UnsupportedError(f"{name}: its {what} in {kind} is not supported")
    return parts
