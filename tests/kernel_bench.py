"""Runs single kernels on arrays, for one processor."""

import numpy as np
import pytest

from tokenseam.runtimes.native.compiler import Compiler
from tokenseam.runtimes.native.kernels import attention, linear
from tokenseam.runtimes.native.matrices import Packer
from tokenseam.runtimes.native.tensors import Batch, Product, TensorProgram
from tokenseam.runtimes.native.threads import Threads


class Bench:
    def __init__(self, target):
        self.target = target
        self.compiler = Compiler(target)
        self.threads = Threads(self.compiler, 3, max(linear.SCRATCH_BYTES, attention.scratch_bytes(256)))

    def program(self, *arrays):
        """A new program, and a tensor that holds each array."""
        program, batch = TensorProgram(self.compiler, self.threads), Batch(len(arrays[0]))
        batch.resize(len(arrays[0]))
        tensors = [program.tensor(("input", at), batch, array.shape[1]) for at, array in enumerate(arrays)]
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.values[:] = array
        return program, *tensors

    def multiply(self, dtype, x, weights, bias=None):
        if dtype == "bfloat16" and not self.target.has_bfloat16:
            pytest.skip("this processor has no bfloat16 arithmetic")
        program, rows = self.program(x)
        out = program.tensor("out", rows.batch, len(weights))
        out.data[:] = np.nan
        matrix = Packer(self.compiler, self.threads, dtype).pack([weights])
        program.multiply([(rows, Product(matrix, out, np.zeros((1, len(weights))) if bias is None else bias[None]))])
        program.run()
        return out.values


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)
