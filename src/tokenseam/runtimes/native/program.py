"""A list of kernel calls, recorded once and grouped into stages. Running it takes one call from Python."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenseam.errors import UnsupportedError
from tokenseam.runtimes.native.compiler import Compiler, Kernel
from tokenseam.runtimes.native.kernels.thread_pool import MAX_STAGES, MAX_UNITS, Call, Stage
from tokenseam.runtimes.native.memory import address
from tokenseam.runtimes.native.threads import Threads

# A thread takes rows through all of a stage's kernels before it claims more, so few enough of them stay in its cache.
_ROWS_AT_ONCE = 16


class Count:
    """A number that changes from run to run. Arrays are sized for its limit, so no kernel can pass their ends."""

    def __init__(self, limit: int, value: int = 0) -> None:
        self.limit = limit
        self.cell = np.zeros(1, np.int64)
        self.set(value)

    def set(self, value: int) -> None:
        if not 0 <= value <= self.limit:
            raise ValueError(f"a step has room for {self.limit}, not {value}")
        self.cell[0] = value


@dataclass
class _Stage:
    count: Count
    most: int
    factor: int = 0
    calls: list[Call] = field(default_factory=list)


class Program:
    """Arguments are records of integers and arrays. An array stands for its address, and is kept alive."""

    def __init__(self, compiler: Compiler, threads: Threads) -> None:
        self._compiler = compiler
        self._threads = threads
        self._stages: list[_Stage] = []
        self._kept: list[object] = []
        self._rows: Count | None = None
        self._table: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self._stages)

    def add_rowwise(self, rows: Count, kernel: Kernel, arguments: tuple[Any, ...]) -> None:
        """A kernel that takes each row alone. It needs no new stage after another such kernel on the same rows."""
        if self._rows is not rows:
            self._stages.append(_Stage(rows, _ROWS_AT_ONCE, 1))
            self._rows = rows
        self._add(kernel, arguments, 0, 1)

    def begin_stage(self, count: Count, most: int = MAX_UNITS) -> None:
        self._stages.append(_Stage(count, most))
        self._rows = None

    def add_to_stage(self, factor: int, kernel: Kernel, arguments: tuple[Any, ...]) -> None:
        """A kernel with `factor` units for each of the stage's count. It runs at once with the stage's others."""
        stage = self._stages[-1]
        self._add(kernel, arguments, stage.factor, stage.factor + factor)
        stage.factor += factor

    def run(self, first: int = 0) -> None:
        if self._table is None:
            self._table = np.array(list(map(self._stage_record, self._stages)), np.int64)
        self._threads.run(self._table[first:])

    def _add(self, kernel: Kernel, arguments: tuple[Any, ...], first: int, end: int) -> None:
        if end * self._stages[-1].count.limit > MAX_UNITS or len(self) > MAX_STAGES:
            raise UnsupportedError("it has more layers, heads or outputs than the native kernels can count")
        record = np.array([address(each) if isinstance(each, np.ndarray) else each for each in arguments], np.int64)
        self._kept += [arguments, record]
        self._stages[-1].calls.append(Call(self._compiler.address(kernel), address(record), first, end))
        self._table = None

    def _stage_record(self, stage: _Stage) -> Stage:
        calls = np.array(stage.calls, np.int64)
        self._kept.append(calls)
        return Stage(address(stage.count.cell), stage.factor, stage.most, address(calls), len(calls))
