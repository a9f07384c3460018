"""A model's tensors by the part that they play, whatever its family calls them and however it stacks them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.adapter import HEAD, Adapter, LowRankUpdate, read_adapter
from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.weights import MappedWeights, Weights, as_bfloat16, as_float32, weight_paths
from tokenseam.errors import UnsupportedError
from tokenseam.model.architecture import Architecture

# Buffers that follow from the config, and the image encoder of a model whose text side runs alone.
_NOT_NEEDED = re.compile(r"rotary_emb\.|\.attn\.(masked_)?bias$|vision_tower\.|multi_modal_projector\.")
_PROJECTIONS = ("query", "key", "value", "mix", "gate", "up", "down")


class Expected(NamedTuple):
    part: str
    name: str
    shape: tuple[int, ...]
    is_optional: bool = False


class Parts:
    def __init__(self, shape: Architecture, weights: MappedWeights, adapter: Adapter | None, in_bfloat16: bool) -> None:
        """Matrices that the adapter changes are held in the arithmetic's type: bfloat16, or else float32."""
        self.shape = shape
        self._weights = weights
        self._adapter = adapter
        self._in_bfloat16 = in_bfloat16
        self.paths = [*weights.paths, *(adapter.weights.paths if adapter else ())]
        self._unread = {name for name in weights.names if not _NOT_NEEDED.search(name)}
        family = shape.family
        found = (each for each in family.prefixes if f"{each}{family.parts['embedding']}.weight" in weights.names)
        prefix = next(found, family.prefixes[0])
        self._names = {part: prefix + name for part, name in family.parts.items()}
        # As in transformers, a head that is stored counts even where the config calls it tied.
        tied = self._names["embedding"] if shape.tied_head else family.head_names[0]
        self._names["head"] = next((name for name in family.head_names if f"{name}.weight" in weights.names), tied)
        hidden, queries, keys = shape.hidden_size, shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        self._sizes = {
            "embedding": (shape.vocab_size, hidden),
            "positions": (shape.trained_window, hidden),
            "query": (queries, hidden),
            "key": (keys, hidden),
            "value": (keys, hidden),
            "mix": (hidden, queries),
            "gate": (shape.mlp_size, hidden),
            "up": (shape.mlp_size, hidden),
            "down": (hidden, shape.mlp_size),
            "head": (shape.vocab_size, hidden),
        }

    def __contains__(self, part: str) -> bool:
        return part in self._names

    def linears(self) -> Iterator[tuple[str, int | None]]:
        """Each part, and its layer, that a token is multiplied by."""
        for layer in range(len(self.shape.layers)):
            yield from ((part, layer) for part in _PROJECTIONS if part in self)
        yield "head", None

    def tensors(self) -> Iterator[Expected]:
        """All that the model may read, without reading any. Projections are given as [outputs, inputs]."""
        linears = set(self.linears())
        for part, pattern in self._names.items():
            for layer in range(len(self.shape.layers)) if "{}" in pattern else [None]:
                if part in self._sizes:
                    name, _, total = self._place(part, layer)
                    yield Expected(part, f"{name}.weight", (total, self._sizes[part][1]))
                    if (part, layer) in linears:
                        yield Expected(part, f"{name}.bias", (total,), is_optional=True)
                else:
                    width = self.shape.head_size if part in ("query_norm", "key_norm") else self.shape.hidden_size
                    for kind in ("weight", "bias") if self.shape.family.norm == "layer" else ("weight",):
                        yield Expected(part, f"{pattern.format(layer)}.{kind}", (width,))

    def matrix(self, part: str, layer: int | None = None) -> NDArray[Any]:
        """[outputs, inputs], in the type that it is stored in unless an adapter is merged into it.

        A quantized one is [outputs, blocks], as `checkpoint.gguf_types` describes.
        """
        return self.matrix_and_update(part, layer, merged=True)[0]

    def matrix_and_update(
        self, part: str, layer: int | None, merged: bool
    ) -> tuple[NDArray[Any], LowRankUpdate | None]:
        """Unless it is to be merged, what an adapter adds to the matrix comes apart from it."""
        name, rows, total = self._place(part, layer)
        name, width = f"{name}.weight", self._sizes[part][1]
        adapted, is_normalized = _adapted(part, name), part == "head" and self.shape.normalized_head
        if self.shape.family.transposed and layer is not None:
            matrix = np.ascontiguousarray(self._read(name, width, total).T[rows])
        else:
            matrix = self._in_halves(part, self._read(name, total, width, adapted=adapted)[rows])
        update = self._adapter.update(adapted, matrix, rows, total) if self._adapter else None
        if update and (merged or is_normalized):
            matrix, update = update.merged_into(matrix), None
            matrix = as_bfloat16(matrix) if self._in_bfloat16 else matrix
            self._weights.page_out()
        if is_normalized:
            matrix = as_float32(matrix)
            matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
        return matrix, update

    def pass_over(self, part: str, layer: int | None) -> None:
        """Count a matrix as read, where another form of it is used."""
        name = f"{self._place(part, layer)[0]}.weight"
        self._mark_read(name, _adapted(part, name))

    def page_out(self) -> None:
        self._weights.page_out()

    def bias(self, part: str, layer: int | None = None) -> NDArray[np.float32] | None:
        name, rows, total = self._place(part, layer)
        if f"{name}.bias" not in self._weights.names:
            return None
        return as_float32(self._in_halves(part, self._read(f"{name}.bias", total)[rows]))

    def norm(self, part: str, layer: int | None, width: int) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
        """The scale and the shift."""
        name, kind = self._names[part].format(layer), self.shape.family.norm
        scale = as_float32(self._read(f"{name}.weight", width)) + np.float32(kind == "rms around one")
        return scale, as_float32(self._read(f"{name}.bias", width)) if kind == "layer" else None

    def check_all_read(self) -> None:
        if self._unread:
            raise UnsupportedError(
                f"the weights of {self._weights.model} hold {min(self._unread)}, for which its config has no use"
            )
        if self._adapter:
            self._adapter.check_all_used(_NOT_NEEDED)

    def _place(self, part: str, layer: int | None) -> tuple[str, slice, int]:
        """The tensor that holds a part, the part's rows in it, and how many rows it has in all."""
        stacked = [other for other, name in self._names.items() if name == self._names[part]]
        if layer is None:
            stacked = [part]
        heights = [self._sizes[other][0] for other in stacked]
        start = sum(heights[: stacked.index(part)])
        return self._names[part].format(layer), slice(start, start + self._sizes[part][0]), sum(heights)

    def _in_halves(self, part: str, rows: NDArray[Any]) -> NDArray[Any]:
        """In the order that the decoder rotates: each head's first half is paired with its second."""
        if not self.shape.family.interleaved or part not in ("query", "key"):
            return rows
        pairs = rows.reshape(-1, self.shape.head_size // 2, 2, *rows.shape[1:])
        return pairs.swapaxes(1, 2).reshape(rows.shape)

    def _read(self, name: str, *shape: int, adapted: str | None = None) -> NDArray[Any]:
        self._mark_read(name, adapted or name)
        whole = self._adapter.replacement(adapted or name, *shape) if self._adapter else None
        return self._weights.tensor(name, *shape) if whole is None else whole

    def _mark_read(self, name: str, adapted: str) -> None:
        self._unread.discard(name)
        if self._adapter:
            self._adapter.mark_used(adapted)


def open_parts(checkpoint: Checkpoint, shape: Architecture, in_bfloat16: bool) -> Parts:
    """Their `shape` has the adapter's vocabulary, where that adds tokens."""
    if adapter := read_adapter(checkpoint):
        shape = replace(shape, vocab_size=adapter.vocab_size or shape.vocab_size)
    return Parts(shape, Weights(checkpoint.name, weight_paths(checkpoint)), adapter, in_bfloat16)


def _adapted(part: str, name: str) -> str:
    """An adapter changes a tied head apart from the embedding that it is read from."""
    return f"{HEAD}.weight" if part == "head" else name
