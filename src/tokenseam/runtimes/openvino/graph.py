"""A decoder's graph over a packed batch: embeddings in, and the logits of the wanted rows out.

Norms and rotations are spelled the way that OpenVINO's passes recognise, so that each becomes one kernel.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import openvino as ov
import openvino.opset15 as op
from numpy.typing import NDArray

from tokenseam.model.decoder import Decoder
from tokenseam.model.embedding import Embedding
from tokenseam.model.operations import Floats, Norm
from tokenseam.model.parts import Parts
from tokenseam.model.rope import Rope
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.openvino.capped_attention import CappedAttention
from tokenseam.runtimes.openvino.nodes import Node, cache_names, parameter, soft_cap
from tokenseam.runtimes.openvino.paged_attention import PagedAttentionOp

if TYPE_CHECKING:
    from tokenseam.runtimes.openvino.int8 import Int8Matrices

_FUNCTIONS: dict[str, Callable[[Node, Any], Node]] = {
    "add": op.add,
    "multiply": op.multiply,
    "soft_cap": soft_cap,
    "silu": lambda x, y: op.swish(x),
    "erf": lambda x, y: op.gelu(x, "erf"),
    "tanh": lambda x, y: op.gelu(x, "tanh"),
    "relu2": lambda x, y: op.multiply(op.relu(x), x),
}


class DecoderGraph:
    """The decoder's operations as OpenVINO nodes.

    `model` reads the weights in place, so this object must outlive whatever is compiled from it.
    """

    def __init__(
        self, parts: Parts, attention: PagedAttentionOp | CappedAttention, int8: "Int8Matrices | None"
    ) -> None:
        shape = parts.architecture
        self._mixer = shape.attention_layers[0]
        self._parts = parts
        self._attention = attention
        self._int8 = int8
        self.vocab_size = shape.vocab_size
        self.parameters = shape.parameters
        names = (name for layer in range(len(shape.layers)) for name in cache_names(layer))
        self.cache_shapes = dict.fromkeys(names, (self._mixer.kv_heads, self._mixer.head_size))
        self._borrowed: list[NDArray[Any]] = []
        # Looked up outside the graph, which would hold a float32 copy of each table.
        self._embedding = Embedding(parts)
        self._waves: dict[Rope, list[Node]] = {}
        self._embedded = parameter("embedded", [-1, shape.hidden_size], ov.Type.f32)
        self._rows = parameter("rows", [-1])
        logits = Decoder(parts, self).logits()
        parts.check_all_read()
        self.returns_cache = bool(attention.results)
        waves = [wave for pair in self._waves.values() for wave in pair]
        self.model = ov.Model([logits, *attention.results], [self._embedded, self._rows, *waves, *attention.parameters])

    def inputs(
        self, chunks: Sequence[Chunk], ids: NDArray[np.int32], positions: NDArray[np.int32], rows: NDArray[np.int32]
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {"embedded": self._embedding.rows(ids, positions), "rows": rows}
        for index, rope in enumerate(self._waves):
            for name, wave in zip(("cos", "sin"), rope.cos_sin(positions), strict=True):
                inputs[f"{name}.{index}"] = np.tile(wave, 2).reshape(len(ids), 1, 1, -1)
        return inputs | self._attention.inputs(chunks, positions)

    def page_out(self) -> None:
        self._parts.page_out()
        if self._int8:
            self._int8.page_out()

    def embedded(self, part: str) -> Node:
        return self._embedded

    def project(self, x: Node, parts: Sequence[str], layer: int | None) -> list[Node]:
        # One joined matrix would be at most 5% quicker, and its weights would be held twice.
        return [self._linear(x, part, layer) for part in parts]

    def heads(self, x: Node, size: int) -> Node:
        return op.reshape(x, [-1, x.get_output_partial_shape(0)[1].get_length() // size, 1, size], False)

    def attend(self, query: Node, new: tuple[Node, Node] | None, layer: int) -> Node:
        assert new is not None
        mixer, (key, value) = self._mixer, new
        query = op.reshape(query, [-1, mixer.heads * mixer.head_size], False)
        return self._attention(layer, query, op.reshape(key, [-1, mixer.kv_heads * mixer.head_size], False), value)

    def apply(self, function: str, x: Node, y: Node | Floats | float = 0) -> Node:
        return _FUNCTIONS[function](x, np.float32(y) if isinstance(y, int | float) else y)

    def wanted_rows(self, tensors: Sequence[Node]) -> list[Node]:
        return [op.gather(x, self._rows, 0) for x in tensors]

    def norm(self, x: Node, name: str, norm: Norm) -> Node:
        (*leading, _), (scale, shift, epsilon) = x.get_output_partial_shape(0), norm

        def spread(values: Any) -> Node:
            return op.constant(np.asarray(values, np.float32).reshape([1] * len(leading) + [-1]))

        if shift is not None:
            centered = op.mvn(x, op.constant([-1]), True, epsilon, "inside_sqrt")
            return op.add(op.multiply(centered, spread(scale)), spread(shift))
        root = op.sqrt(op.add(op.reduce_mean(op.power(x, spread(2)), [-1], keep_dims=True), spread(epsilon)))
        return op.multiply(spread(scale), op.multiply(x, op.power(root, spread(-1))))

    def rotate(self, x: Node, rope: Rope) -> Node:
        half, end = len(rope.frequencies), np.iinfo(np.int64).max
        if rope not in self._waves:
            names = [f"{name}.{len(self._waves)}" for name in ("cos", "sin")]
            self._waves[rope] = [parameter(name, [-1, 1, 1, 2 * half], ov.Type.f32) for name in names]
        rest = []
        if 2 * half < self._mixer.head_size:
            x, *rest = op.variadic_split(x, 3, [2 * half, -1]).outputs()
        first, second = op.slice(x, [0], [half], [1], [3]), op.slice(x, [half], [end], [1], [3])
        turned = op.concat([op.multiply(second, np.full((1, 1, 1, 1), -1, np.float32)), first], -1)
        cos, sin = self._waves[rope]
        rotated = op.add(op.multiply(x, cos), op.multiply(turned, sin))
        return op.concat([rotated.output(0), *rest], 3) if rest else rotated

    def _linear(self, x: Node, part: str, layer: int | None) -> Node:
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

    def _constant(self, tensor: NDArray[Any]) -> Node:
        self._borrowed.append(tensor)
        element_type = ov.Type.bf16 if tensor.dtype == np.uint16 else ov.Type(tensor.dtype)
        return ov.op.Constant(ov.Tensor(tensor, list(tensor.shape), element_type), shared_memory=True)
