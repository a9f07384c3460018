"""The decoder's operations as kernel calls. Recording them packs each matrix, and the file's pages are given back."""

from collections.abc import Sequence

import numpy as np

from tokenseam.errors import TokenseamError
from tokenseam.model.architecture import Architecture
from tokenseam.model.parts import Parts
from tokenseam.model.rope import Rope
from tokenseam.runtimes.native.matrices import Packer
from tokenseam.runtimes.native.paged_attention import PagedAttention
from tokenseam.runtimes.native.tensors import Batch, Product, Tensor, TensorProgram


class Recorder:
    def __init__(
        self,
        shape: Architecture,
        parts: Parts,
        program: TensorProgram,
        packer: Packer,
        attention: PagedAttention,
        batch: Batch,
    ) -> None:
        self._shape = shape
        self._parts = parts
        self._program = program
        self._packer = packer
        self._attention = attention
        self.hidden = program.tensor("hidden", batch, shape.hidden_size)
        self.waves: dict[Rope, list[Tensor]] = {}
        self.wanted = Batch(batch.rows.limit)
        self.wanted_indices = np.zeros(batch.rows.limit, np.int64)
        self.first_wanted_stage = 0
        """The stages from here on can run again for other rows."""

    def embedded(self) -> Tensor:
        return self.hidden

    def project(self, x: Tensor, parts: Sequence[str], layer: int | None) -> list[Tensor]:
        """An adapter's low-rank product is added apart, since merging it would widen 16-bit weights or round it."""
        program, pack = self._program, self._packer.pack
        products, updates, rescaled, results = [], [], [], []
        for part in parts:
            source, update = self._parts.matrix_and_update(part, layer, merged=self._packer.quantizes)
            matrix, bias = pack(source), self._parts.bias(part, layer)
            self._parts.page_out()
            if matrix.has_lost_values:
                place = "" if layer is None else f" of layer {layer}"
                raise TokenseamError(f"the {part} weights{place} hold NaN or infinity: save the model again")
            results.append(out := program.tensor(part, x.batch, matrix.outputs))
            no_bias = np.zeros(out.width, np.float32)
            if update:
                inner = program.tensor((part, "low rank"), x.batch, len(update.down))
                products.append(Product(pack(update.down), inner, np.zeros(inner.width, np.float32)))
                updates.append((inner, Product(pack(update.up), out, None)))
                if update.gains is not None:
                    rescaled += [("multiply", out, update.gains), ("add", out, no_bias if bias is None else bias)]
                    bias = None
            products.append(Product(matrix, out, no_bias if bias is None else bias))
        program.multiply([(x, product) for product in products])
        if updates:
            program.multiply(updates)
        for operation in rescaled:
            program.elementwise(*operation)
        return results

    def heads(self, x: Tensor) -> Tensor:
        return x.in_runs(self._shape.head_size)

    def norm(self, x: Tensor, part: str, layer: int | None) -> Tensor:
        return self._program.norm(part, x, *self._parts.norm(part, layer, x.run), self._shape.norm_epsilon)

    def rotate(self, x: Tensor, rope: Rope) -> Tensor:
        self.waves[rope] = [self._program.tensor((rope, wave), x.batch, len(rope.frequencies)) for wave in range(2)]
        return self._program.rotate(x, *self.waves[rope])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int) -> Tensor:
        shape = self._shape
        settings = shape.layers[layer].mixer.sliding_window, shape.attention_scale, shape.attention_cap
        return self._attention.record(self._program, layer, (query, key, value), *settings)

    def activate(self, x: Tensor, activation: str) -> Tensor:
        return self._program.elementwise(activation, x, x)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return self._program.elementwise("multiply", x, y)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._program.elementwise("add", x, y)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._program.elementwise("soft_cap", x, np.full(x.width, cap, np.float32))

    def wanted_rows(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.first_wanted_stage = len(self._program)
        return [self._program.gather(at, x, self.wanted, self.wanted_indices) for at, x in enumerate(tensors)]
