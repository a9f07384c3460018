"""The decoder's operations as kernel calls. Recording them packs each matrix, and the file's pages are given back."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.adapter import LowRankUpdate
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.layers import Recurrence
from tokenseam.model.operations import Floats, Norm, Routing
from tokenseam.model.parts import Parts
from tokenseam.model.rope import Rope
from tokenseam.runtimes.native.experts import Dispatcher
from tokenseam.runtimes.native.matrices import Matrix, Packer
from tokenseam.runtimes.native.paged_attention import PagedAttention
from tokenseam.runtimes.native.states import States
from tokenseam.runtimes.native.tensors import Batch, Product, Tensor, TensorProgram

# These are small, and rounding them would change which experts are chosen, or add up along a sequence.
_NEVER_ROUNDED = ("router", "time_step", "write_rate")
# The file's pages are given back after so many experts.
_EXPERTS_AT_ONCE = 16


class Recorder:
    def __init__(
        self,
        parts: Parts,
        program: TensorProgram,
        packer: Packer,
        attention: dict[int, PagedAttention],
        states: States,
        batch: Batch,
    ) -> None:
        """`attention` has each layer's cache."""
        self._parts = parts
        self._program = program
        self._packer = packer
        self._attention = attention
        self._states = states
        self._batch = batch
        self._dispatchers: dict[tuple[Batch, int, int], Dispatcher] = {}
        self.embeddings: dict[str, Tensor] = {}
        self.rope_tables: dict[Rope, list[Tensor]] = {}
        self.wanted = Batch(batch.rows.limit)
        self.wanted_indices = np.zeros(batch.rows.limit, np.int64)
        self.first_wanted_stage = 0
        """The stages from here on can run again for other rows."""

    def embedded(self, part: str) -> Tensor:
        self.embeddings[part] = self._program.tensor(part, self._batch, self._parts.architecture.shapes(None)[part][1])
        return self.embeddings[part]

    def project(self, x: Tensor, parts: Sequence[str], layer: int | None) -> list[Tensor]:
        """An adapter's low-rank product is added apart, since merging it would widen 16-bit weights or round it."""
        program, count = self._program, x.batch.matrices
        products, low_rank, rescaled, results = [], [], [], []
        for part in parts:
            matrix, gains, updates = self._pack(part, layer, count)
            results.append(out := program.tensor(part, x.batch, matrix.outputs))
            biases = (self._parts.bias(part, layer, at) for at in range(count))
            no_bias = np.zeros(out.width, np.float32)
            bias = np.stack([no_bias if each is None else each for each in biases])
            if updates:
                down = self._packer.pack((each.down for each in updates), count)
                up = self._packer.pack((each.up for each in updates), count)
                inner = program.tensor((part, "low rank"), x.batch, down.outputs)
                products.append(Product(down, inner, np.zeros((count, inner.width), np.float32)))
                low_rank.append((inner, Product(up, out, None)))
            if gains is not None:
                rescaled.append(("multiply", out, gains))
                if bias.any():
                    rescaled.append(("add", out, bias[0]))
                bias = np.zeros_like(bias)
            products.append(Product(matrix, out, bias))
        program.multiply([(x, product) for product in products])
        if low_rank:
            program.multiply(low_rank)
        for operation in rescaled:
            program.elementwise(*operation)
        return results

    def _pack(self, part: str, layer: int | None, count: int) -> tuple[Matrix, Floats | None, list[LowRankUpdate]]:
        """Pack a weight. Returns it, the scales of its outputs, and each expert's LoRA update."""
        updates: list[LowRankUpdate] = []
        gains: list[Floats] = []

        def sources() -> Iterator[NDArray[Any]]:
            for expert in range(count):
                source, scale, update = self._parts.factors(part, layer, self._packer.quantizes, expert)
                updates.extend([update] if update else [])
                if update and update.gains is not None:
                    gains.append(update.gains)
                elif scale != 1:
                    gains.append(np.array([scale], np.float32))
                yield source
                if (count - 1 - expert) % _EXPERTS_AT_ONCE == 0:
                    self._parts.page_out()

        matrix = self._packer.pack(sources(), count, part in _NEVER_ROUNDED)
        if matrix.has_nonfinite_scales:
            place = "" if layer is None else f" of layer {layer}"
            raise TokenseamError(f"the {part} weights{place} hold NaN or infinity: save the model again")
        if count > 1 and updates and (len(updates) < count or gains):
            raise UnsupportedError("its adapter has DoRA on experts, or changes only some experts of a layer")
        return matrix, gains[0] if gains else None, updates

    def heads(self, x: Tensor, size: int) -> Tensor:
        return x.split_heads(size)

    def norm(self, x: Tensor, name: str, norm: Norm) -> Tensor:
        return self._program.norm(name, x, *norm)

    def rotate(self, x: Tensor, rope: Rope) -> Tensor:
        self.rope_tables[rope] = [
            self._program.tensor((rope, wave), x.batch, len(rope.frequencies)) for wave in range(2)
        ]
        return self._program.rotate(x, *self.rope_tables[rope])

    def attend(self, query: Tensor, new: tuple[Tensor, Tensor] | None, layer: int) -> Tensor:
        shape = self._parts.architecture
        mixer = shape.attention_layers[layer]
        sinks = self._parts.vector("sinks", layer) if "sinks" in shape.shapes(layer) else None
        owner = layer if mixer.borrows_from is None else mixer.borrows_from
        settings = mixer.sliding_window, mixer.scale, mixer.cap, sinks
        return self._attention[owner].record(self._program, owner, query, new, *settings)

    def apply(self, function: str, x: Tensor, y: Tensor | Floats | float = 0) -> Tensor:
        return self._program.elementwise(function, x, y)

    def wanted_rows(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.first_wanted_stage = len(self._program)
        return [self._program.gather(at, x, self.wanted, self.wanted_indices) for at, x in enumerate(tensors)]

    def columns(self, x: Tensor, name: str, start: int, width: int) -> Tensor:
        return self._program.columns(name, x, start, width)

    def convolve(self, tensors: Sequence[Tensor], parts: Sequence[str], layer: int) -> list[Tensor]:
        inputs = []
        for x, part in zip(tensors, parts, strict=True):
            bias = self._parts.bias(part, layer)
            inputs.append(
                (x, self._parts.convolution(part, layer), np.zeros(x.width, np.float32) if bias is None else bias)
            )
        self._states.convolve(self._program, inputs)
        return list(tensors)

    def recur(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, mixer: Recurrence
    ) -> Tensor:
        return self._states.recur(self._program, (query, key, value, decay, rate), mixer.neighbours, mixer.is_delta)

    def through_experts(self, x: Tensor, logits: Tensor, rule: Routing, expert: Callable[[Tensor], Tensor]) -> Tensor:
        if (key := (x.batch, logits.width, rule.chosen)) not in self._dispatchers:
            self._dispatchers[key] = Dispatcher(self._program, *key)
        return self._dispatchers[key].combine(expert(self._dispatchers[key].dispatch(x, logits, rule)))
