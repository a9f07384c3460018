"""Packs a model's matrices into panels, on all threads and straight from the mapped file."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.gguf_types import block_type, value_shape
from tokenseam.checkpoint.weights import as_float32
from tokenseam.runtimes.native.compiler import Compiler, Kernel
from tokenseam.runtimes.native.kernels import blocks, linear
from tokenseam.runtimes.native.kernels.floats import BFLOAT16_PAIRS, FloatName, FloatWeights
from tokenseam.runtimes.native.kernels.formats import WeightFormat
from tokenseam.runtimes.native.kernels.integers import INT8, SCALES_BYTES
from tokenseam.runtimes.native.kernels.tile import PANEL
from tokenseam.runtimes.native.memory import Arena
from tokenseam.runtimes.native.program import Count, Program
from tokenseam.runtimes.native.threads import Threads

Arithmetic = Literal["float32", "bfloat16", "int8", "as stored"]
"""For matrices of floats. With "as stored" none is rounded, and those in bfloat16 use its arithmetic if they can."""

_STORED: dict[Any, FloatName] = {np.uint16: "bfloat16", np.float16: "float16", np.float32: "float32"}


@dataclass(frozen=True)
class Matrix:
    format: WeightFormat
    outputs: int
    width: int
    panels: NDArray[np.uint8]
    """[panel, group, the group's bytes]"""

    @property
    def has_lost_values(self) -> bool:
        """Whether NaN or infinity were among weights that are now integers."""
        return self.format == INT8 and bool((self.panels[..., :SCALES_BYTES].view(np.uint16) >= 0x7F80).any())


class Packer:
    def __init__(self, compiler: Compiler, threads: Threads, arithmetic: Arithmetic) -> None:
        self._compiler = compiler
        self._threads = threads
        self._arithmetic = arithmetic
        self._arena = Arena()
        self.quantizes = arithmetic == "int8"

    def pack(self, source: NDArray[Any]) -> Matrix:
        """`source` is [outputs, inputs], or their blocks."""
        chosen: WeightFormat
        if kind := block_type(source):
            chosen = blocks.BlockWeights(kind.name)
            kernel = Kernel(blocks.pack, (chosen,))
        else:
            stored = _STORED[source.dtype.type]
            chosen = self._format_of(stored)
            kernel = Kernel(linear.pack, (stored, chosen))
        outputs, width = value_shape(source)
        count, groups = -(-outputs // PANEL), -(-width // chosen.inputs.group)
        panels = self._arena.take((count, groups, chosen.group_bytes), np.uint8)
        self._run(count, kernel, linear.Pack(np.ascontiguousarray(source), outputs, width, panels, panels.strides[0]))
        return Matrix(chosen, outputs, width, panels)

    def as_float32(self, rows: NDArray[Any]) -> NDArray[np.float32]:
        """Of floats or of blocks."""
        if not (kind := block_type(rows)):
            return as_float32(rows)
        out = np.empty(value_shape(rows), np.float32)
        kernel = Kernel(blocks.dequantize, (blocks.BlockWeights(kind.name),))
        self._run(len(rows), kernel, blocks.Dequantize(np.ascontiguousarray(rows), rows.shape[1], out))
        return out

    def _format_of(self, stored: FloatName) -> WeightFormat:
        if self._arithmetic == "int8":
            return INT8
        can_pair = stored == "bfloat16" and self._compiler.target.has_bfloat16
        is_paired = can_pair if self._arithmetic == "as stored" else self._arithmetic == "bfloat16"
        return BFLOAT16_PAIRS if is_paired else FloatWeights(stored)

    def _run(self, units: int, kernel: Kernel, arguments: tuple[Any, ...]) -> None:
        program = Program(self._compiler, self._threads)
        program.begin_stage(Count(1, 1))
        program.beside(units, kernel, arguments)
        program.run()
