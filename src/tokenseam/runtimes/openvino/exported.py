"""An OpenVINO IR as optimum-cli exports it, rewritten in memory to run packed batches over a paged cache."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as op
from numpy.typing import NDArray

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.ir import MODEL_BIN, MODEL_XML
from tokenseam.checkpoint.lfs import refuse_lfs_pointer
from tokenseam.errors import TokenseamError
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.openvino.nodes import Node, parameter
from tokenseam.runtimes.openvino.paged_attention import LAYOUT_NAMES, PagedAttentionOp, page_attention

_EXPORT_AGAIN = "export it again with optimum-cli's --task text-generation-with-past, and without --disable-stateful"
# What may stand between the head and the logits: a bias, a scale or a soft cap.
_AFTER_THE_HEAD = {"Result", "Convert", "Add", "Multiply", "Divide", "Tanh"}


class ExportedGraph:
    returns_cache = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.model = model = _read(checkpoint)
        bits = _weights_by_type(model)
        self.parameters = bits.total()
        self.quantized = _integer_type(bits)
        try:
            self.cache_shapes, self.sliding = page_attention(model)
        except RuntimeError as error:
            raise TokenseamError(f"{checkpoint.name} has no attention that can be paged: {_EXPORT_AGAIN}") from error
        known = {"input_ids", "position_ids", *LAYOUT_NAMES, *self.cache_shapes}
        extra = [port.any_name for port in model.inputs if not port.names & known]
        if extra or any(node.get_type_name() == "ReadValue" for node in model.get_ops()):
            state = f"the input {extra[0]}" if extra else "a recurrent state"
            raise TokenseamError(f"{checkpoint.name} has {state}, which an IR cannot run with: name its source model")
        # An export may take 32 or 64 bits, and may take no positions.
        self._token_types = {
            name: port.element_type.to_dtype()
            for port in model.inputs
            for name in port.names & {"input_ids", "position_ids"}
        }
        self.vocab_size: int = model.output(0).partial_shape[-1].get_length()
        rows = parameter("rows", [-1])
        wanted = _head_input(model)
        wanted.replace_source_output(op.gather(wanted.get_source_output(), rows, 0).output(0))
        model.add_parameters([rows])
        model.validate_nodes_and_infer_types()

    def inputs(
        self, chunks: Sequence[Chunk], ids: NDArray[np.int32], positions: NDArray[np.int32], rows: NDArray[np.int32]
    ) -> dict[str, Any]:
        values = {"input_ids": ids, "position_ids": positions}
        inputs = {name: values[name].astype(dtype) for name, dtype in self._token_types.items()}
        return inputs | {"rows": rows} | PagedAttentionOp.inputs(chunks, positions)

    def page_out(self) -> None:
        """OpenVINO maps the file itself."""


def _read(checkpoint: Checkpoint) -> Any:
    paths = checkpoint.path(MODEL_XML), checkpoint.path(MODEL_BIN)
    for path in paths:
        refuse_lfs_pointer(path, "the model")
    try:
        model = ov.Core().read_model(*paths)
    except RuntimeError as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise TokenseamError(
            f"{MODEL_XML} or {MODEL_BIN} of {checkpoint.name} is damaged ({reason}): export or download it again"
        ) from error
    if not model.get_variables() or not any("input_ids" in port.names for port in model.inputs):
        raise TokenseamError(f"{checkpoint.name} is not a causal model that keeps its cache: {_EXPORT_AGAIN}")
    return model


def _weights_by_type(model: Any) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in model.get_ops():
        if node.get_type_name() == "Constant" and len(shape := list(node.shape)) > 1:
            counts[node.get_element_type().get_type_name()] += prod(shape)
    return counts


def _integer_type(counts: Counter[str]) -> str | None:
    """A 4-bit export keeps its embedding and some layers in 8 bits, so the narrowest type names it."""
    for name, types in (("int4", ("u4", "i4")), ("nf4", ("nf4",)), ("int8", ("u8", "i8"))):
        if sum(counts[each] for each in types) > counts.total() / 20:
            return name
    return None


def _head_input(model: Any) -> Node:
    """Where to pick the wanted rows: before the head, or failing that, from all logits."""
    node = result = model.get_results()[0]
    while node.get_type_name() in _AFTER_THE_HEAD:
        computed = [value.node for value in node.input_values() if value.partial_shape.is_dynamic]
        if len(computed) != 1:
            break
        node = computed[0]
    return (node if node.get_type_name() == "MatMul" else result).input(0)
