"""Loads a checkpoint on OpenVINO: a graph built from its weights, or the IR that it holds."""

from tokenseam.checkpoint import ir
from tokenseam.checkpoint.files import Checkpoint
from tokenseam.errors import TokenseamError
from tokenseam.model.architecture import read_architecture
from tokenseam.model.parts import open_parts
from tokenseam.runtimes.interface import Runtime, SizeCache
from tokenseam.runtimes.openvino.capped_attention import CappedAttention
from tokenseam.runtimes.openvino.exported import ExportedGraph
from tokenseam.runtimes.openvino.graph import DecoderGraph
from tokenseam.runtimes.openvino.paged_attention import PagedAttentionOp
from tokenseam.runtimes.openvino.precision import choose_precision
from tokenseam.runtimes.openvino.runtime import OpenVinoRuntime


def load_weights(
    checkpoint: Checkpoint, dtype: str, max_model_len: int | None, threads: int | None, size_cache: SizeCache
) -> tuple[Runtime, str, int]:
    shape = read_architecture(checkpoint, max_model_len)
    precision = choose_precision(dtype)
    capacity = size_cache(shape.window, shape.cached_values * precision.element_type.size)
    if capacity < shape.window:
        shape = read_architecture(checkpoint, capacity)
    parts = open_parts(checkpoint, shape, precision.name == "bfloat16")
    shape = parts.architecture
    int8 = None
    if dtype == "int8":
        from tokenseam.runtimes.openvino.int8 import Int8Matrices

        int8 = Int8Matrices(checkpoint, parts)
    is_capped = shape.attention_layers[0].cap
    attention = CappedAttention(shape, precision.element_type) if is_capped else PagedAttentionOp(shape)
    graph = DecoderGraph(parts, attention, int8)
    return OpenVinoRuntime(graph, precision, threads, capacity), precision.name, shape.window


def load_ir(
    checkpoint: Checkpoint, dtype: str, max_model_len: int | None, threads: int | None, size_cache: SizeCache
) -> tuple[Runtime, str, int]:
    graph = ExportedGraph(checkpoint)
    if dtype == "int8" != graph.quantized:
        raise TokenseamError(
            f"{checkpoint.name} is an IR, which runs as it is, and its weights are not int8: "
            "leave the dtype out, or name its source model"
        )
    precision = choose_precision(dtype, graph.quantized)
    window = ir.read_window(checkpoint, max_model_len, graph.sliding)
    values = sum(heads * size for heads, size in graph.cache_shapes.values())
    capacity = size_cache(window, values * precision.element_type.size)
    name = precision.name if graph.quantized in (None, precision.name) else f"{graph.quantized} in {precision.name}"
    return OpenVinoRuntime(graph, precision, threads, capacity), name, min(window, capacity)
