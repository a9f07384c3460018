"""The memory of recurrent states, and each step's plan of which row reads and writes which slot."""

from collections.abc import Sequence

import numpy as np

from tokenseam.errors import TokenseamError
from tokenseam.model.operations import Floats
from tokenseam.runtimes.hybrid import StatePlan
from tokenseam.runtimes.native.compiler import Kernel
from tokenseam.runtimes.native.kernels import recurrence
from tokenseam.runtimes.native.kernels.recurrence import CHANNELS, COLUMNS
from tokenseam.runtimes.native.memory import zeros
from tokenseam.runtimes.native.program import Count
from tokenseam.runtimes.native.tensors import Batch, Tensor, TensorProgram, padded, require


class States:
    """Each recorded operation has an array of its own, which holds its share of every slot."""

    def __init__(self, slot_count: int, batch: Batch) -> None:
        self._slot_count, self._batch = slot_count, batch
        self._sequence_count = Count(batch.rows.limit)
        self._sequences = np.zeros((batch.rows.limit, len(recurrence.Sequence._fields)), np.int64)
        self._slots = np.zeros((batch.rows.limit, len(recurrence.Slots._fields)), np.int64)

    def convolve(self, program: TensorProgram, inputs: Sequence[tuple[Tensor, Floats, Floats]]) -> None:
        """In place, in one stage. Each tensor comes with its weights, as [channel, tap], and its bias."""
        program.begin_stage(self._sequence_count)
        for x, weights, bias in inputs:
            require(x.batch is self._batch and len(weights) == len(bias) == x.width, "a convolution differs")
            table, taps = np.stack([padded(each) for each in (bias, *weights.T)]), weights.shape[1]
            state = self._memory(table[2:].size)
            arguments = recurrence.Convolve(*state, x.data, x.stride, x.width, table, taps, table.strides[0])
            program.add_to_stage(-(-x.width // CHANNELS), Kernel(recurrence.convolve), arguments)

    def recur(self, program: TensorProgram, inputs: Sequence[Tensor], neighbours: int, is_delta: bool) -> Tensor:
        """`inputs` are the query, the key and the value, in runs of a head, and then the decay and the rate."""
        query, key, value, decay, rate = inputs
        heads, key_heads = value.width // value.run, key.width // key.run
        require(all(each.batch is self._batch for each in inputs) and neighbours > 0, "rows differ")
        require((query.width, query.run) == (key.width, key.run) and decay.width == rate.width == heads, "heads differ")
        out = program.tensor("recalled", self._batch, value.width).split_heads(value.run)
        require((query.stride, out.stride, decay.stride) == (key.stride, value.stride, rate.stride), "strides differ")
        arguments = recurrence.Recur(
            *self._memory(heads * key.run * (value.run + -value.run % COLUMNS)),
            *(query.data, key.data, key.stride, value.data, out.data, value.stride),
            *(decay.data, rate.data, rate.stride, heads, key_heads, neighbours, key.run, value.run),
        )
        program.begin_stage(self._sequence_count)
        program.add_to_stage(heads, Kernel(recurrence.recur, (is_delta,)), arguments)
        return out

    def plan(self, uses: Sequence[StatePlan]) -> None:
        sequences, slots = [], list[tuple[int, int]]()
        for source, targets in uses:
            named = [slot for _, slot in targets] + ([] if source is None else [source])
            require(min(named) >= 0 and max(named) < self._slot_count, "a slot is outside the states")
            # One slot beyond the others is never written.
            start, previous = len(slots), self._slot_count if source is None else source
            for row, slot in targets:
                require(start + row >= len(slots), "states are kept out of order")
                slots += [(previous, slot), *[(slot, slot)] * (start + row - len(slots))]
                previous = slot
            sequences.append((start, len(slots)))
        require(len(slots) == self._batch.rows.cell[0], "states are planned for other rows")
        self._sequence_count.set(len(sequences))
        self._sequences[: len(sequences)], self._slots[: len(slots)] = sequences, slots

    def _memory(self, floats: int) -> tuple[object, object, object, int]:
        try:
            state = zeros((self._slot_count + 1, max(floats, 1)), np.float32, huge_pages=True)
        except MemoryError as error:
            raise TokenseamError(f"{self._slot_count} states do not fit in memory: lower the cache size") from error
        return self._sequences, self._slots, state, state.strides[0]
