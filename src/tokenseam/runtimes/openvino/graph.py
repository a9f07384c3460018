"""A decoder's graph over a packed batch: embeddings in, and the logits of the wanted rows out.

Norms and rotations are spelled the way that OpenVINO's passes recognise, so that each becomes one kernel.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import openvino as ov
import openvino.opset15 as op
from numpy.typing import NDArray

from tokenseam.checkpoint.architecture import Architecture
from tokenseam.checkpoint.parts import Parts
from tokenseam.checkpoint.rope import Rope
from tokenseam.checkpoint.weights import as_float32
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.openvino.capped_attention import CappedAttention
from tokenseam.runtimes.openvino.nodes import Node, cache_names, parameter, soft_cap
from tokenseam.runtimes.openvino.paged_attention import PagedAttention

if TYPE_CHECKING:
    from tokenseam.checkpoint.int8 import Int8Matrices


class Graph:
    """`model` reads the weights in place, so this object must outlive whatever is compiled from it."""

    def __init__(
        self,
        shape: Architecture,
        parts: Parts,
        attention: PagedAttention | CappedAttention,
        int8: "Int8Matrices | None",
    ) -> None:
        self._shape = shape
        self._parts = parts
        self._attention = attention
        self._int8 = int8
        self.store = attention.store
        self.vocab_size = shape.vocab_size
        self.parameters = shape.parameters
        names = (name for layer in range(len(shape.layers)) for name in cache_names(layer))
        self.cache_shapes = dict.fromkeys(names, (shape.kv_heads, shape.head_size))
        self._borrowed: list[NDArray[Any]] = []
        # Looked up outside the graph, which would hold a float32 copy of each table.
        self._embedding = parts.matrix("embedding")
        self._positions = parts.matrix("positions") if "positions" in parts else None
        self._waves = {
            rope: [
                parameter(f"{name}.{index}", [-1, 1, 1, 2 * len(rope.frequencies)], ov.Type.f32)
                for name in ("cos", "sin")
            ]
            for index, rope in enumerate(dict.fromkeys(layer.rope for layer in shape.layers if layer.rope))
        }
        hidden = embedded = parameter("embedded", [-1, shape.hidden_size], ov.Type.f32)
        rows = parameter("rows", [-1])
        for layer in range(len(shape.layers)):
            attended = self._attend(self._norm(hidden, "attention_norm", layer), layer)
            if layer == len(shape.layers) - 1:
                # The cache is now written, so the rest is needed only for the rows whose logits are wanted.
                attended, hidden = op.gather(attended, rows, 0), op.gather(hidden, rows, 0)
            hidden = op.add(hidden, self._norm(self._linear(attended, "mix", layer), "mix_norm", layer))
            hidden = op.add(hidden, self._norm(self._mlp(hidden, layer), "down_norm", layer))
        logits = soft_cap(self._linear(self._norm(hidden, "final_norm"), "head"), shape.logit_cap)
        parts.check_all_read()
        waves = [wave for pair in self._waves.values() for wave in pair]
        self.model = ov.Model([logits, *attention.results], [embedded, rows, *waves, *attention.parameters])

    def inputs(
        self, chunks: Sequence[Chunk], ids: NDArray[np.int32], positions: NDArray[np.int32], rows: NDArray[np.int32]
    ) -> dict[str, Any]:
        embedded = as_float32(self._embedding[ids])
        if self._shape.family.scaled_embedding:
            embedded *= np.float32(self._shape.hidden_size**0.5)
        if self._positions is not None:
            embedded += as_float32(self._positions[positions])
        inputs: dict[str, Any] = {"embedded": embedded, "rows": rows}
        for index, rope in enumerate(self._waves):
            for name, wave in zip(("cos", "sin"), rope.cos_sin(positions), strict=True):
                inputs[f"{name}.{index}"] = wave.reshape(len(ids), 1, 1, -1)
        return inputs | self._attention.inputs(chunks, positions)

    def page_out(self) -> None:
        self._parts.page_out()
        if self._int8:
            self._int8.page_out()

    def _attend(self, x: Node, layer: int) -> Node:
        shape = self._shape
        query_and_key = []
        for part, count in (("query", shape.heads), ("key", shape.kv_heads)):
            heads = op.reshape(self._linear(x, part, layer), [-1, count, 1, shape.head_size], False)
            heads = self._rotate(self._norm(heads, f"{part}_norm", layer), shape.layers[layer].rope)
            query_and_key.append(op.reshape(heads, [-1, count * shape.head_size], False))
        query, key = query_and_key
        return self._attention(layer, query, key, self._linear(x, "value", layer))

    def _mlp(self, x: Node, layer: int) -> Node:
        x = self._norm(x, "mlp_norm", layer)
        gated, activation = "gate" in self._parts, self._shape.activation
        inner = self._linear(x, "gate" if gated else "up", layer)
        inner = op.swish(inner) if activation == "silu" else op.gelu(inner, activation)
        return self._linear(op.multiply(inner, self._linear(x, "up", layer)) if gated else inner, "down", layer)

    def _linear(self, x: Node, part: str, layer: int | None = None) -> Node:
        product, bias = op.matmul(x, self._matrix(part, layer), False, True), self._parts.bias(part, layer)
        return product if bias is None else op.add(product, bias[np.newaxis])

    def _matrix(self, part: str, layer: int | None) -> Node:
        if self._int8:
            stored = self._int8.get(part, layer)
            levels, zeros = (op.convert(self._constant(each), ov.Type.f32) for each in (stored.levels, stored.zeros))
            return op.multiply(op.subtract(levels, zeros), self._constant(stored.scales))
        matrix = op.convert(self._constant(self._parts.matrix(part, layer)), ov.Type.f32)
        # Without this mark the conversion is folded, and compiling holds every weight in float32.
        matrix.get_rt_info()["decompression_0"] = ""
        return matrix

    def _norm(self, x: Node, part: str, layer: int | None = None) -> Node:
        """Over the last axis, if the family has this norm."""
        if part not in self._parts:
            return x
        *leading, width = x.get_output_partial_shape(0)
        scale, shift = self._parts.norm(part, layer, width.get_length())

        def spread(values: Any) -> Node:
            return op.constant(np.asarray(values, np.float32).reshape([1] * len(leading) + [-1]))

        epsilon = self._shape.norm_epsilon
        if shift is not None:
            centered = op.mvn(x, op.constant([-1]), True, epsilon, "inside_sqrt")
            return op.add(op.multiply(centered, spread(scale)), spread(shift))
        root = op.sqrt(op.add(op.reduce_mean(op.power(x, spread(2)), [-1], keep_dims=True), spread(epsilon)))
        return op.multiply(spread(scale), op.multiply(x, op.power(root, spread(-1))))

    def _rotate(self, x: Node, rope: Rope | None) -> Node:
        if rope is None:
            return x
        half, end = len(rope.frequencies), np.iinfo(np.int64).max
        rest = []
        if 2 * half < self._shape.head_size:
            x, *rest = op.variadic_split(x, 3, [2 * half, -1]).outputs()
        first, second = op.slice(x, [0], [half], [1], [3]), op.slice(x, [half], [end], [1], [3])
        turned = op.concat([op.multiply(second, np.full((1, 1, 1, 1), -1, np.float32)), first], -1)
        cos, sin = self._waves[rope]
        rotated = op.add(op.multiply(x, cos), op.multiply(turned, sin))
        return op.concat([rotated.output(0), *rest], 3) if rest else rotated

    def _constant(self, tensor: NDArray[Any]) -> Node:
        self._borrowed.append(tensor)
        element_type = ov.Type.bf16 if tensor.dtype == np.uint16 else ov.Type(tensor.dtype)
        return ov.op.Constant(ov.Tensor(tensor, list(tensor.shape), element_type), shared_memory=True)
