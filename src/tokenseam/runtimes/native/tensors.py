"""The rows of floats that pass between kernels, and the recording of the kernels that work on them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenseam.model.operations import Floats
from tokenseam.runtimes.native.compiler import Kernel
from tokenseam.runtimes.native.kernels import linear, rows
from tokenseam.runtimes.native.kernels.formats import InputFormat, block_bytes
from tokenseam.runtimes.native.kernels.ir import float_word
from tokenseam.runtimes.native.kernels.tile import PANEL
from tokenseam.runtimes.native.kernels.vectors import LANES
from tokenseam.runtimes.native.matrices import Matrix
from tokenseam.runtimes.native.memory import Arena
from tokenseam.runtimes.native.program import Count, Program


class Batch:
    """How many rows some tensors have in this run, and the blocks in which they are multiplied."""

    def __init__(self, limit: int, matrices: int = 1) -> None:
        """With several matrices, each has its own rows, and a kernel sets the counts and the blocks."""
        self.rows, self.matrices = Count(limit), matrices
        self.block_count = Count(-(-limit // linear.ROW_BLOCK) + matrices - 1)
        self.blocks = np.zeros((self.block_count.limit, len(linear.RowBlock._fields)), np.int64)

    def resize(self, count: int) -> None:
        self.rows.set(count)
        self.block_count.set(blocks := -(-count // linear.ROW_BLOCK))
        for index in range(blocks):
            first, end = count * index // blocks, count * (index + 1) // blocks
            self.blocks[index] = linear.RowBlock(first, end - first, 0)


@dataclass(frozen=True, eq=False)
class Tensor:
    batch: Batch
    data: Floats
    """[the batch's limit, the width padded to whole panels and more]"""
    width: int
    run: int
    """How many values a norm or a rotation takes together: the whole width, or a head."""

    @property
    def stride(self) -> int:
        return self.data.strides[0]

    @property
    def values(self) -> Floats:
        return self.data[:, : self.width]

    def split_heads(self, size: int) -> "Tensor":
        require(self.width % size == 0, "heads do not fill a row")
        return replace(self, run=size)


class Product(NamedTuple):
    matrix: Matrix
    out: Tensor
    bias: Floats | None
    """Each matrix's bias, which its rows start from. With None, the product is added to `out`."""


def require(holds: bool, problem: str) -> None:
    """Kernels check nothing, so their shapes are checked here, and not by an `assert` that Python may skip."""
    if not holds:
        raise ValueError(f"a kernel's arguments do not fit: {problem}")


def padded(values: Floats) -> Floats:
    """Each row, to whole panels."""
    *leading, width = values.shape
    result = np.zeros((*leading, width + -width % PANEL), np.float32)
    result[..., :width] = values
    return result


class TensorProgram(Program):
    """Each method records one operation. Memory is named by its role, so that all layers use the same."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._arena = Arena()
        self._memory: dict[Hashable, NDArray[Any]] = {}

    def tensor(self, role: Hashable, batch: Batch, width: int) -> Tensor:
        # An odd number of cache lines, so that the rows of a tile do not all fall into one set of the cache.
        data = self.memory((role, batch), (batch.rows.limit, width + -width % PANEL + LANES), np.float32)
        return Tensor(batch, data, width, width)

    def memory(self, role: Hashable, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        if (role, shape) not in self._memory:
            self._memory[role, shape] = self._arena.take(shape, dtype)
        return self._memory[role, shape]

    def multiply(self, pairs: Sequence[tuple[Tensor, Product]]) -> None:
        """All in one stage."""
        batch = pairs[0][0].batch
        wanted = dict.fromkeys((x, product.matrix.format.inputs) for x, product in pairs)
        prepared = {key: self._prepare(*key, index) for index, key in enumerate(wanted)}
        self.begin_stage(batch.block_count)
        for x, (matrix, out, bias) in pairs:
            require((matrix.width, matrix.outputs) == (x.width, out.width), "a matrix has another shape")
            _, matrices, count, groups, _ = matrix.panels.shape
            require(x.batch is out.batch is batch and matrices == batch.matrices, "rows differ")
            require(bias is None or bias.shape == (matrices, out.width), "a bias has another shape")
            before = (out.data, out.stride) if bias is None else (padded(bias), 0)
            inputs, weights = prepared[x, matrix.format.inputs], (matrix.panels, matrix.panels.strides[0])
            arguments = linear.Linear(
                batch.rows.cell, batch.blocks, inputs, *weights, count, groups, *before, out.data, out.stride
            )
            self.add_to_stage(count, Kernel(linear.linear, (matrix.format,)), arguments)

    def elementwise(self, name: str, x: Tensor, y: Tensor | Floats | float) -> Tensor:
        """In place. An array is one row that serves for all, and a single column serves for all columns."""
        if not isinstance(y, Tensor):
            y = np.atleast_1d(np.asarray(y, np.float32))
        width, other, stride = (y.width, y.data, y.stride) if isinstance(y, Tensor) else (len(y), padded(y), 0)
        require(width in (1, x.width) and (not isinstance(y, Tensor) or y.batch is x.batch), "widths differ")
        kernel = Kernel(rows.elementwise, (name, width < x.width))
        self.add_rowwise(x.batch.rows, kernel, rows.Elementwise(x.data, x.stride, other, stride, x.width))
        return x

    def columns(self, role: Hashable, x: Tensor, start: int, width: int) -> Tensor:
        """A copy of them."""
        require(0 <= start <= x.width - width, "columns are outside a row")
        out = self.tensor(role, x.batch, width)
        arguments = rows.Gather(x.data[:, start:], x.stride, out.data, out.stride, width, np.arange(len(x.data)))
        self.add_rowwise(x.batch.rows, Kernel(rows.gather), arguments)
        return out

    def norm(self, role: Hashable, x: Tensor, scale: Floats, shift: Floats | None, epsilon: float) -> Tensor:
        require(len(scale) == x.run and (shift is None or len(shift) == x.run), "a norm has another width")
        out = self.tensor(role, x.batch, x.width).split_heads(x.run)
        factors = padded(scale), 0 if shift is None else padded(shift), float_word(epsilon)
        arguments = rows.Normalize(x.data, out.data, x.stride, x.width // x.run, x.run, *factors)
        self.add_rowwise(x.batch.rows, Kernel(rows.norm), arguments)
        return out

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        require(2 * cos.width == 2 * sin.width <= x.run, "a rotation is wider than a head")
        require(x.batch is cos.batch is sin.batch, "rows differ")
        arguments = rows.Rotate(x.data, x.stride, x.width // x.run, x.run, cos.width, cos.data, sin.data, cos.stride)
        self.add_rowwise(x.batch.rows, Kernel(rows.rotate), arguments)
        return x

    def gather(self, role: Hashable, x: Tensor, batch: Batch, indices: NDArray[np.int64]) -> Tensor:
        """Whoever fills in the indices checks them."""
        require(len(indices) >= batch.rows.limit and batch is not x.batch, "a gather needs rows of its own")
        out = self.tensor(role, batch, x.width)
        self.add_rowwise(
            batch.rows, Kernel(rows.gather), rows.Gather(x.data, x.stride, out.data, out.stride, x.width, indices)
        )
        return out

    def softmax_stats(self, logits: Tensor, first: Batch) -> "SoftmaxStats":
        """Record the statistics of the first `first.rows` rows of logits."""
        count = first.rows.limit
        require(count <= logits.batch.rows.limit, "there are fewer logits")
        summary = SoftmaxStats(np.zeros(count, np.float32), np.zeros(count, np.float32), np.zeros(count, np.int32))
        self.add_rowwise(
            first.rows,
            Kernel(rows.softmax_stats),
            rows.SoftmaxArguments(logits.data, logits.stride, logits.width, *summary),
        )
        return summary

    def _prepare(self, x: Tensor, inputs: InputFormat, index: int) -> NDArray[np.uint8]:
        size = -(-x.width // inputs.block) * x.batch.rows.limit * block_bytes(inputs)
        out = self.memory(("prepared", index), (size,), np.uint8)
        arguments = linear.Prepare(x.batch.rows.cell, x.data, x.stride, x.width, out)
        self.add_rowwise(x.batch.rows, Kernel(linear.prepare, (inputs,)), arguments)
        return out


class SoftmaxStats(NamedTuple):
    """For each row of logits: the largest, the sum of exp(logit - largest), and the index of the largest."""

    largest: Floats
    sums: Floats
    best: NDArray[np.int32]

    def log_normalizer(self, row: int) -> np.float32:
        return np.float32(float(self.largest[row]) + math.log(self.sums[row]))
