"""Packs a model's matrices into panels, on all threads and straight from the mapped file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.gguf_types import block_type, value_shape
from tokenseam.checkpoint.weights import as_float32
from tokenseam.errors import UnsupportedError
from tokenseam.runtimes.native.compiler import Compiler, Kernel
from tokenseam.runtimes.native.kernels import blocks, linear
from tokenseam.runtimes.native.kernels.floats import FloatName, FloatWeights, bfloat16_products
from tokenseam.runtimes.native.kernels.formats import WeightFormat
from tokenseam.runtimes.native.kernels.integers import INT8, SCALES_BYTES
from tokenseam.runtimes.native.kernels.tile import PANEL, strips
from tokenseam.runtimes.native.memory import Arena
from tokenseam.runtimes.native.program import Count, Program
from tokenseam.runtimes.native.threads import Threads

Arithmetic = Literal["float32", "bfloat16", "int8", "as stored", "as stored, with bfloat16"]
"""With "as stored" no weight is rounded, and floats are multiplied in float32, unless bfloat16 is allowed its own."""

_STORED: dict[Any, FloatName] = {np.uint16: "bfloat16", np.float16: "float16", np.float32: "float32"}


@dataclass(frozen=True)
class Matrix:
    format: WeightFormat
    outputs: int
    width: int
    panels: NDArray[np.uint8]
    """[strip, matrix, panel, group, the group's bytes]"""

    @property
    def has_nonfinite_scales(self) -> bool:
        """Whether NaN or infinity were among weights that are now integers."""
        scales = self.panels[..., : SCALES_BYTES // len(self.panels)]
        return self.format == INT8 and bool((scales.view(np.uint16) >= 0x7F80).any())


class Packer:
    def __init__(self, compiler: Compiler, threads: Threads, arithmetic: Arithmetic) -> None:
        self._compiler = compiler
        self._threads = threads
        self._arithmetic = arithmetic
        self._arena = Arena()
        self.quantizes = arithmetic == "int8"

    def pack(self, sources: Iterable[NDArray[Any]], count: int = 1, is_exact: bool = False) -> Matrix:
        """`count` matrices of one shape, each [outputs, inputs] or their blocks. An exact one is never rounded."""
        packed, parts = None, strips(self._compiler.target)
        for index, source in zip(range(count), sources, strict=True):
            (outputs, width), (chosen, kernel) = value_shape(source), self._format_of(source, is_exact)
            if packed is None:
                shape = (
                    parts,
                    count,
                    -(-outputs // PANEL),
                    -(-width // chosen.inputs.group),
                    chosen.group_bytes // parts,
                )
                packed = Matrix(chosen, outputs, width, self._arena.take(shape, np.uint8))
            if (chosen, outputs, width) != (packed.format, packed.outputs, packed.width):
                raise UnsupportedError("the experts of one of its layers are stored in different types")
            panels = packed.panels[:, index]
            arguments = linear.Pack(np.ascontiguousarray(source), outputs, width, panels, panels.strides[0])
            self._run(panels.shape[1], kernel, arguments)
        assert packed is not None
        return packed

    def as_float32(self, rows: NDArray[Any]) -> NDArray[np.float32]:
        """Convert rows of floats or of GGUF's quantized blocks."""
        if not (kind := block_type(rows)):
            return as_float32(rows)
        out = np.empty(value_shape(rows), np.float32)
        kernel = Kernel(blocks.dequantize, (blocks.BlockWeights(kind.name),))
        self._run(len(rows), kernel, blocks.Dequantize(np.ascontiguousarray(rows), rows.shape[1], out))
        return out

    def _format_of(self, source: NDArray[Any], is_exact: bool) -> tuple[WeightFormat, Kernel]:
        if kind := block_type(source):
            quantized = blocks.BlockWeights(kind.name, self._arithmetic == "float32")
            return quantized, Kernel(blocks.pack, (quantized,))
        stored, arithmetic = _STORED[source.dtype.type], "float32" if is_exact else self._arithmetic
        if arithmetic == "as stored, with bfloat16" and stored == "bfloat16":
            arithmetic = "bfloat16"
        formats: dict[str, WeightFormat] = {"bfloat16": bfloat16_products(self._compiler.target), "int8": INT8}
        chosen = formats.get(arithmetic, FloatWeights(stored))
        return chosen, Kernel(linear.pack, (stored, chosen))

    def _run(self, units: int, kernel: Kernel, arguments: tuple[Any, ...]) -> None:
        program = Program(self._compiler, self._threads)
        program.begin_stage(Count(1, 1))
        program.add_to_stage(units, kernel, arguments)
        program.run()
