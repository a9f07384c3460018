"""The decoder, written once over a few operations. A runtime supplies them, and builds its own form of the model."""

from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from tokenseam.model.architecture import Architecture, Attention, DenseMlp
from tokenseam.model.rope import Rope

T = TypeVar("T")


class Operations(Protocol[T]):
    """Each tensor has a row for each token of a step. A part is a key of the family's `parts`.

    An operation that returns a tensor of its first argument's shape may overwrite that argument, except `norm`.
    """

    def embedded(self) -> T: ...

    def project(self, x: T, parts: Sequence[str], layer: int | None) -> list[T]:
        """The products of `x` with several matrices, each with its bias."""

    def heads(self, x: T) -> T:
        """The same values, of which `norm` and `rotate` then take each head apart."""

    def norm(self, x: T, part: str, layer: int | None) -> T: ...

    def rotate(self, x: T, rope: Rope) -> T: ...

    def attend(self, query: T, key: T, value: T, layer: int) -> T:
        """Add the keys and values to the cache, and attend to it."""

    def activate(self, x: T, activation: str) -> T: ...

    def multiply(self, x: T, y: T) -> T: ...

    def add(self, x: T, y: T) -> T: ...

    def soft_cap(self, x: T, cap: float) -> T: ...

    def wanted_rows(self, tensors: Sequence[T]) -> list[T]:
        """Only the rows whose logits are wanted. It is called once, and no earlier tensor is used after it."""


class Decoder(Generic[T]):
    def __init__(self, shape: Architecture, operations: Operations[T]) -> None:
        self._shape = shape
        self._ops = operations

    def logits(self) -> T:
        ops, shape = self._ops, self._shape
        hidden = ops.embedded()
        for index, layer in enumerate(shape.layers):
            mixed = self._attention(self._norm(hidden, "attention_norm", index), layer.mixer, index)
            if index == len(shape.layers) - 1:
                # The cache is now written, so the rest is needed only for the rows whose logits are wanted.
                mixed, hidden = ops.wanted_rows([mixed, hidden])
            hidden = ops.add(hidden, self._norm(self._linear(mixed, "mix", index), "mix_norm", index))
            update = self._dense_mlp(self._norm(hidden, "mlp_norm", index), layer.mlp, index)
            hidden = ops.add(hidden, self._norm(update, "down_norm", index))
        logits = self._linear(self._norm(hidden, "final_norm", None), "head", None)
        return ops.soft_cap(logits, shape.logit_cap) if shape.logit_cap else logits

    def _attention(self, x: T, mixer: Attention, layer: int) -> T:
        ops = self._ops
        query, key, value = ops.project(x, ("query", "key", "value"), layer)
        query, key = self._norm(ops.heads(query), "query_norm", layer), self._norm(ops.heads(key), "key_norm", layer)
        if mixer.rope:
            query, key = ops.rotate(query, mixer.rope), ops.rotate(key, mixer.rope)
        return ops.attend(query, key, value, layer)

    def _dense_mlp(self, x: T, mlp: DenseMlp, layer: int) -> T:
        ops = self._ops
        if mlp.is_gated:
            gate, up = ops.project(x, ("gate", "up"), layer)
            inner = ops.multiply(ops.activate(gate, mlp.activation), up)
        else:
            inner = ops.activate(self._linear(x, "up", layer), mlp.activation)
        return self._linear(inner, "down", layer)

    def _linear(self, x: T, part: str, layer: int | None) -> T:
        return self._ops.project(x, (part,), layer)[0]

    def _norm(self, x: T, part: str, layer: int | None) -> T:
        """A family has only the norms that it names."""
        return self._ops.norm(x, part, layer) if part in self._shape.family.parts else x
