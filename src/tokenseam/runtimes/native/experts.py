"""Records the routing of rows to experts. The experts themselves are products on a batch of sorted choices."""

import numpy as np

from tokenseam.model.operations import Routing
from tokenseam.runtimes.native.compiler import Kernel
from tokenseam.runtimes.native.kernels import routing
from tokenseam.runtimes.native.program import Count
from tokenseam.runtimes.native.tensors import Batch, Tensor, TensorProgram, padded, require


class Dispatcher:
    """Sorts a batch's rows by expert, and combines the experts' outputs. All layers share its memory."""

    def __init__(self, program: TensorProgram, batch: Batch, experts: int, chosen: int) -> None:
        require(0 < chosen <= experts, "more experts are chosen than there are")
        self._program, self._batch, self._experts, self._chosen = program, batch, experts, chosen
        size = batch.rows.limit * chosen
        self._sorted = Batch(size, experts)
        self._weights = np.zeros(size, np.float32)
        self._choices, self._places, self._sources = (np.zeros(size, np.int64) for _ in range(3))

    def dispatch(self, x: Tensor, logits: Tensor, rule: Routing) -> Tensor:
        """A row of `x` for each choice, sorted by expert. It overwrites the logits."""
        program, ordered = self._program, self._sorted
        require(x.batch is logits.batch is self._batch, "rows differ")
        require(logits.width == len(rule.bias) == len(rule.gains) == self._experts, "experts differ")
        tables = self._choices, self._weights, self._places, self._sources
        arguments = routing.Route(
            *(x.batch.rows.cell, logits.data, logits.stride, self._experts, self._chosen),
            *(padded(rule.bias), padded(rule.gains), *tables),
            *(ordered.blocks, ordered.rows.cell, ordered.block_count.cell),
        )
        program.add_rowwise(x.batch.rows, Kernel(routing.choose, (rule.scoring, rule.normalizes)), arguments)
        program.begin_stage(Count(1, 1))
        program.add_to_stage(1, Kernel(routing.sort), arguments)
        return program.gather("dispatched", x, ordered, self._sources)

    def combine(self, results: Tensor) -> Tensor:
        require(results.batch is self._sorted, "rows differ")
        out = self._program.tensor("combined", self._batch, results.width)
        arguments = routing.Combine(
            results.data, out.data, out.stride, out.width, self._chosen, self._weights, self._places
        )
        self._program.add_rowwise(self._batch.rows, Kernel(routing.combine), arguments)
        return out
