"""Packs a model's matrices into panels, on all threads and straight from the mapped file."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenseam.runtimes.native.compiler import Compiler, Kernel
from tokenseam.runtimes.native.kernels import linear
from tokenseam.runtimes.native.kernels.floats import BFLOAT16_PAIRS, FloatName, FloatWeights
from tokenseam.runtimes.native.kernels.formats import WeightFormat
from tokenseam.runtimes.native.kernels.integers import INT8, SCALES_BYTES
from tokenseam.runtimes.native.kernels.tile import PANEL
from tokenseam.runtimes.native.memory import Arena
from tokenseam.runtimes.native.program import Count, Program
from tokenseam.runtimes.native.threads import Threads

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
    def __init__(self, compiler: Compiler, threads: Threads, dtype: str) -> None:
        self._compiler = compiler
        self._threads = threads
        self._dtype = dtype
        self._arena = Arena()
        self.quantizes = dtype == "int8"

    def pack(self, source: NDArray[Any]) -> Matrix:
        """`source` is [outputs, inputs]. In float32 arithmetic, weights keep their own type."""
        stored, (outputs, width) = _STORED[source.dtype.type], source.shape
        formats: dict[str, WeightFormat] = {"float32": FloatWeights(stored), "bfloat16": BFLOAT16_PAIRS, "int8": INT8}
        chosen = formats[self._dtype]
        count, groups = -(-outputs // PANEL), -(-width // chosen.inputs.group)
        panels = self._arena.take((count, groups, chosen.group_bytes), np.uint8)
        program = Program(self._compiler, self._threads)
        program.begin_stage(Count(1, 1))
        arguments = linear.Pack(np.ascontiguousarray(source), outputs, width, panels, panels.strides[0])
        program.beside(count, Kernel(linear.pack, (stored, chosen)), arguments)
        program.run()
        return Matrix(chosen, outputs, width, panels)
