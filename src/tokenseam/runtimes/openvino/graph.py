"""The Llama graph over a packed batch: ids in, and the logits of the wanted rows out.

Norms and rotations are spelled the way that OpenVINO's passes recognise, so that each becomes one kernel.
"""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as op
from numpy.typing import NDArray

from tokenseam.checkpoint.architecture import Architecture
from tokenseam.checkpoint.weights import Weights, as_float32
from tokenseam.runtimes.openvino.paged_attention import PagedAttention, parameter

Node = Any


class Graph:
    """`model` reads the weights in place, so this object must outlive whatever is compiled from it."""

    def __init__(self, shape: Architecture, weights: Weights) -> None:
        self._shape = shape
        self._weights = weights
        self._borrowed: list[NDArray[Any]] = []
        self._attention = PagedAttention(shape)
        ids, rows = parameter("ids", [-1]), parameter("rows", [-1])
        self._cos, self._sin = (parameter(name, [-1, 1, 1, shape.head_size], ov.Type.f32) for name in ("cos", "sin"))

        embedding = weights.tensor("model.embed_tokens.weight", shape.vocab_size, shape.hidden_size)
        hidden = op.convert(op.gather(self._constant(embedding), ids, 0), ov.Type.f32)
        for layer in range(shape.layers):
            block = f"model.layers.{layer}"
            attended = self._attend(self._norm(hidden, f"{block}.input_layernorm"), layer, f"{block}.self_attn")
            if layer == shape.layers - 1:
                # The cache is now written, so the rest is needed only for the rows whose logits are wanted.
                attended, hidden = op.gather(attended, rows, 0), op.gather(hidden, rows, 0)
            mixed = self._linear(attended, {f"{block}.self_attn.o_proj": shape.hidden_size}, shape.attention_bias)
            hidden = op.add(hidden, mixed)
            hidden = op.add(hidden, self._mlp(self._norm(hidden, f"{block}.post_attention_layernorm"), f"{block}.mlp"))
        head = "model.embed_tokens" if shape.tied_head else "lm_head"
        logits = self._linear(self._norm(hidden, "model.norm"), {head: shape.vocab_size}, biased=False)
        self.model = ov.Model([logits], [ids, rows, self._cos, self._sin, *self._attention.parameters])

    def _attend(self, x: Node, layer: int, name: str) -> Node:
        shape = self._shape
        heads = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
        sizes = {f"{name}.{part}_proj": count * shape.head_size for part, count in heads.items()}
        fused = self._linear(x, sizes, shape.attention_bias)
        query, key, value = op.variadic_split(fused, 1, list(sizes.values())).outputs()
        return self._attention(layer, self._rotate(query, shape.heads), self._rotate(key, shape.kv_heads), value)

    def _mlp(self, x: Node, name: str) -> Node:
        shape = self._shape
        gate, up = (self._linear(x, {f"{name}.{part}_proj": shape.mlp_size}, shape.mlp_bias) for part in ("gate", "up"))
        return self._linear(op.multiply(op.swish(gate), up), {f"{name}.down_proj": shape.hidden_size}, shape.mlp_bias)

    def _linear(self, x: Node, sizes: dict[str, int], biased: bool) -> Node:
        """The named projections side by side, as one product."""
        width = x.get_output_partial_shape(0)[1].get_length()
        parts = [self._weights.tensor(f"{name}.weight", size, width) for name, size in sizes.items()]
        if len({part.dtype for part in parts}) > 1:
            parts = [as_float32(part) for part in parts]
        matrix = op.convert(self._constant(parts[0] if len(parts) == 1 else np.concatenate(parts)), ov.Type.f32)
        # Without this mark the conversion is folded, and compiling holds every weight in float32.
        matrix.get_rt_info()["decompression_0"] = ""
        product = op.matmul(x, matrix, False, True)
        if not biased:
            return product
        biases = [as_float32(self._weights.tensor(f"{name}.bias", size)) for name, size in sizes.items()]
        return op.add(product, np.concatenate(biases)[np.newaxis])

    def _norm(self, x: Node, name: str) -> Node:
        scale = as_float32(self._weights.tensor(f"{name}.weight", self._shape.hidden_size))
        mean_square = op.reduce_mean(op.power(x, np.float32([[2]])), [-1], keep_dims=True)
        root = op.sqrt(op.add(mean_square, np.float32([[self._shape.norm_epsilon]])))
        return op.multiply(op.constant(scale[np.newaxis]), op.multiply(x, op.power(root, np.float32([[-1]]))))

    def _rotate(self, x: Node, heads: int) -> Node:
        size = self._shape.head_size
        x = op.reshape(x, [-1, heads, 1, size], False)
        first = op.slice(x, [0], [size // 2], [1], [3])
        second = op.slice(x, [size // 2], [np.iinfo(np.int64).max], [1], [3])
        turned = op.concat([op.multiply(second, np.float32([[[[-1]]]])), first], -1)
        rotated = op.add(op.multiply(x, self._cos), op.multiply(turned, self._sin))
        return op.reshape(rotated, [-1, heads * size], False)

    def _constant(self, tensor: NDArray[Any]) -> Node:
        self._borrowed.append(tensor)
        element_type = ov.Type.bf16 if tensor.dtype == np.uint16 else ov.Type(tensor.dtype)
        return ov.op.Constant(ov.Tensor(tensor, list(tensor.shape), element_type), shared_memory=True)
