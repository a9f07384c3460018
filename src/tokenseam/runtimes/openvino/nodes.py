"""Small pieces that the graph and both kinds of attention are built from."""

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as op

Node = Any
BLOCK_SIZE = 32


def parameter(name: str, shape: list[int], element_type: Any = ov.Type.i32) -> Node:
    node = op.parameter(ov.PartialShape(shape), element_type, name=name)
    node.output(0).set_names({name})
    return node


def cache_names(layer: int) -> tuple[str, str]:
    """Each cache is [blocks, key-value heads, BLOCK_SIZE, head size]."""
    return f"key_cache.{layer}", f"value_cache.{layer}"


def soft_cap(x: Node, cap: float) -> Node:
    return op.multiply(op.tanh(op.multiply(x, np.float32(1 / cap))), np.float32(cap)) if cap else x
