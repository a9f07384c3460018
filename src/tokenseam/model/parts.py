"""A model's tensors by the part that they play, whatever its family calls them and however it stacks them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.adapter import HEAD, Adapter, LowRankUpdate, read_adapter
from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_types import block_type
from tokenseam.checkpoint.quantized import QuantizedWeights, Rows, companions
from tokenseam.checkpoint.settings import NOT_FOR_TEXT
from tokenseam.checkpoint.weights import MappedWeights, as_bfloat16, as_float32
from tokenseam.errors import UnsupportedError
from tokenseam.model.architecture import Architecture
from tokenseam.model.family import Names
from tokenseam.model.layers import is_matrix
from tokenseam.model.operations import Floats

# These follow from the config.
_BUFFERS = re.compile(r"rotary_emb\.|\.attn\.(masked_)?bias$")
_BORROWED = ("key", "value", "key_norm")


class Expected(NamedTuple):
    part: str
    name: str
    shape: tuple[int, ...]
    is_optional: bool = False


class Factors(NamedTuple):
    """A matrix as `matrix` times `scale`, or else as the sum that `update` describes."""

    matrix: NDArray[Any]
    scale: float
    update: LowRankUpdate | None


class _Place(NamedTuple):
    """Where a part lies."""

    stem: str
    """The tensor's name, less any `.weight`."""
    shape: tuple[int, ...]
    """Of the whole tensor, as [outputs, inputs] after the number of experts if it holds all of them."""
    rows: Rows


class Parts:
    def __init__(self, shape: Architecture, weights: MappedWeights, adapter: Adapter | None, in_bfloat16: bool) -> None:
        """Matrices that the adapter changes are held in the arithmetic's type: bfloat16, or else float32."""
        self.architecture = shape
        self._weights = weights
        self._adapter = adapter
        self._in_bfloat16 = in_bfloat16
        self.paths = [*weights.paths, *(adapter.weights.paths if adapter else ())]
        family = shape.family
        found = (each for each in family.prefixes if f"{each}{family.parts['embedding']}.weight" in weights.names)
        self._prefix = next(found, family.prefixes[0])
        self._names = {part: name and self._prefix + name for part, name in family.parts.items()}
        for part, name in family.other_parts.items():
            stems = ((self._prefix + name).format(layer, 0) for layer in range(len(shape.layers)))
            if any(self._weight(stem) in weights.names for stem in stems):
                self._names[part] = self._prefix + name
        # As in transformers, a head that is stored counts even where the config calls it tied.
        tied = self._names["embedding"] if shape.tied_head else family.head_names[0]
        self._names["head"] = next((name for name in family.head_names if f"{name}.weight" in weights.names), tied)
        self._unread = {name for name in weights.names if not self.is_spare(name)}
        # An adapter goes by the names of the modules that it was trained on, which need not be those in the files.
        self._namings = [
            self._names | {part: name and self._prefix + name for part, name in names.items()} | {"head": HEAD}
            for names in (family.parts, {**family.parts, **family.other_parts})
        ]
        if adapter:
            if shape.tied_head:
                adapter.tie_token_rows(self._names["embedding"])
            for name in set(weights.names) - self._unread:
                adapter.mark_used(name)

    def is_spare(self, name: str) -> bool:
        """Whether the tensor may be there, and is not used."""
        if _BUFFERS.search(name) or NOT_FOR_TEXT.search(name):
            return True
        if not (match := re.search(r"\.(\d+)\.", name)):
            return False
        layer, count = int(match[1]), len(self.architecture.layers)
        attention = self.architecture.attention_layers.get(layer) if name.endswith(".weight") else None
        if attention and attention.borrows_from is not None:
            return any(name == self._weight(self._names[part].format(layer)) for part in _BORROWED)
        return count <= layer < count + self.architecture.spare_layers

    def linears(self) -> Iterator[tuple[str, int | None]]:
        """Each part, and its layer, that a token is multiplied by."""
        for layer in (*range(len(self.architecture.layers)), None):
            yield from (
                (part, layer) for part, shape in self.architecture.shapes(layer).items() if is_matrix(part, shape)
            )

    def tensors(self) -> Iterator[Expected]:
        """All that the model may read, without reading any. One tensor must hold all experts."""
        for layer in (None, *range(len(self.architecture.layers))):
            for part in filter(self._names.get, self.architecture.shapes(layer)):
                stem, shape, _ = self._place(part, layer)
                yield Expected(part, self._weight(stem), shape)
                if is_matrix(part, shape) or part.endswith("_conv"):
                    yield Expected(part, self._bias(stem), shape[:-1], is_optional=True)
                elif part.endswith("_norm") and self.architecture.family.norm == "layer":
                    yield Expected(part, self._bias(stem), shape)

    def matrix(self, part: str, layer: int | None = None) -> NDArray[Any]:
        """[outputs, inputs], in the type that it is stored in unless an adapter is merged into it.

        A quantized one is [outputs, blocks], as `checkpoint.gguf_types` describes.
        """
        return self.factors(part, layer, merged=True).matrix

    def factors(self, part: str, layer: int | None, merged: bool, expert: int = 0) -> Factors:
        """Unless they are to be merged, its scale and what an adapter adds come apart from the matrix."""
        place, adapted = self._place(part, layer, expert), self._adapted(part, layer, expert)
        self._unread -= {self._weight(place.stem), *companions(place.stem)}
        matrix, scale = self._replaced(part, adapted, expert) or self._stored(part, place, expert)
        is_normalized, before, update = part == "head" and self.architecture.normalized_head, matrix, None
        merged = merged or is_normalized
        # Experts share one product, which has no scale for each of them.
        if scale != 1 and (merged or adapted or len(self.architecture.shapes(layer)[part]) == 3):
            matrix, scale = as_float32(matrix) * np.float32(scale), 1
        if self._adapter and adapted:
            stem, (*experts, height, _), rows = adapted
            matrix = self._adapter.with_token_rows(stem, matrix)
            update = self._adapter.update(stem, matrix, rows, height, *((expert, *experts) if experts else ()))
        # Blocks stay as they are, since they would be several times larger in any other form.
        if update and merged and not block_type(matrix):
            matrix, update = update.merged_into(matrix), None
        if matrix is not before:
            matrix = as_bfloat16(matrix) if self._in_bfloat16 else matrix
            self._weights.page_out()
        if is_normalized:
            matrix = as_float32(matrix)
            matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
        return Factors(matrix, scale, update)

    def pass_over(self, part: str, layer: int | None) -> None:
        """Count a matrix as read, where another form of it is used."""
        stem = self._place(part, layer).stem
        self._unread -= {self._weight(stem), *companions(stem)}
        self._adapted(part, layer)

    def page_out(self) -> None:
        self._weights.page_out()

    def bias(self, part: str, layer: int | None = None, expert: int = 0) -> Floats | None:
        stem, shape, rows = self._place(part, layer, expert)
        if (name := self._bias(stem)) not in self._weights.names or part in self.architecture.unbiased_parts:
            return None
        return as_float32(self._read(name, *shape[:-1])[(expert,) * (len(shape) - 2)][rows])

    def vector(self, part: str, layer: int | None) -> Floats:
        stem, shape, _ = self._place(part, layer)
        return as_float32(self._read(self._weight(stem), *shape))

    def decay_rates(self, layer: int) -> Floats:
        return np.asarray(-np.exp(self.vector("log_decay", layer).astype(float)), np.float32)

    def convolution(self, part: str, layer: int) -> Floats:
        """[channels, taps]"""
        stem, (channels, taps), rows = self._place(part, layer)
        return as_float32(self._read(self._weight(stem), channels, 1, taps)[rows, 0])

    def norm(self, part: str, layer: int | None) -> tuple[Floats, Floats | None]:
        """The scale and the shift."""
        (stem, shape, _), kind = self._place(part, layer), self.architecture.family.norm
        if not stem:
            return np.ones(shape, np.float32), None
        # Qwen3.5's gated norm is the only one of its norms that is not around one.
        scale = self.vector(part, layer) + np.float32(kind == "rms around one" and part != "state_norm")
        return scale, as_float32(self._read(self._bias(stem), *shape)) if kind == "layer" else None

    def check_all_read(self) -> None:
        if self._unread:
            raise UnsupportedError(
                f"the weights of {self._weights.model} hold {min(self._unread)}, for which its config has no use"
            )
        if self._adapter:
            self._adapter.check_all_used()

    def _weight(self, stem: str) -> str:
        """A parameter that is no module's has no suffix."""
        return stem if stem in self._weights.names else f"{stem}.weight"

    def _bias(self, stem: str) -> str:
        return f"{stem}_bias" if f"{stem}_bias" in self._weights.names else f"{stem}.bias"

    def _place(self, part: str, layer: int | None, expert: int = 0, names: Names | None = None) -> _Place:
        shapes, names, family = self.architecture.shapes(layer), names or self._names, self.architecture.family
        name = names[part]
        stem, shape = name.format(layer, expert), shapes[part][-2:] if name.count("{}") > 1 else shapes[part]
        if layer is None or len(shape) == 1:
            return _Place(stem, shape, slice(None))
        stack = [other for other in shapes if names[other] == name]
        heights = [shapes[other][-2] for other in stack]
        start, height, total = sum(heights[: stack.index(part)]), shape[-2], sum(heights)
        rows: Rows = slice(start, start + height)
        if stack[0] in family.runs:
            runs = family.runs[stack[0]](self.architecture.layers[layer])
            rows = np.arange(total).reshape(runs, -1)[:, start // runs : (start + height) // runs].ravel()
        if family.interleaved and part in ("query", "key"):
            # The decoder pairs each head's first half with its second.
            pairs = np.arange(total)[rows].reshape(-1, self.architecture.attention_layers[layer].head_size // 2, 2)
            rows = pairs.swapaxes(1, 2).ravel()
        return _Place(stem, (*shape[:-2], total, shape[-1]), rows)

    def _adapted(self, part: str, layer: int | None, expert: int = 0) -> _Place | None:
        """Where the part lies by the adapter's names, if the adapter changes it. That then counts as used."""
        for names in self._namings:
            if self._adapter and self._adapter.changes((place := self._place(part, layer, expert, names)).stem):
                self._adapter.mark_used(place.stem)
                return place
        return None

    def _replaced(self, part: str, adapted: _Place | None, expert: int) -> tuple[NDArray[Any], float] | None:
        if not self._adapter or not adapted:
            return None
        whole = self._adapter.replacement(adapted.stem, *self._stored_shape(part, adapted))
        return None if whole is None else (self._rows(part, whole, adapted, expert), 1)

    def _stored(self, part: str, place: _Place, expert: int) -> tuple[NDArray[Any], float]:
        """The base's matrix, and the scale that it is still to be multiplied by."""
        stem, shape, rows = place
        if isinstance(self._weights, QuantizedWeights) and (
            scaled := self._weights.quantized(stem, shape, (expert,) * (len(shape) - 2), rows)
        ):
            return scaled
        tensor = self._weights.tensor(self._weight(stem), *self._stored_shape(part, place))
        return self._rows(part, tensor, place, expert), 1

    def _stored_shape(self, part: str, place: _Place) -> tuple[int, ...]:
        *experts, height, width = place.shape
        return (*experts, width, height) if part in self.architecture.family.transposed else place.shape

    def _rows(self, part: str, tensor: NDArray[Any], place: _Place, expert: int) -> NDArray[Any]:
        matrix = tensor[expert] if len(place.shape) == 3 else tensor
        is_transposed = part in self.architecture.family.transposed
        matrix = np.ascontiguousarray(matrix.T[place.rows]) if is_transposed else matrix[place.rows]
        return as_float32(matrix) if matrix.dtype == np.float64 else matrix

    def _read(self, name: str, *shape: int) -> NDArray[Any]:
        self._unread.discard(name)
        if self._adapter and (whole := self._adapter.replacement(name, *shape)) is not None:
            self._adapter.mark_used(name)
            return whole
        return self._weights.tensor(name, *shape)


def open_parts(checkpoint: Checkpoint, shape: Architecture, in_bfloat16: bool) -> Parts:
    """Their `shape` has the adapter's vocabulary, where that adds tokens."""
    if adapter := read_adapter(checkpoint):
        shape = replace(shape, vocab_size=adapter.vocab_size or shape.vocab_size)
    return Parts(shape, QuantizedWeights(checkpoint), adapter, in_bfloat16)
