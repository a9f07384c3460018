"""A model's tensors by the part that they play, whatever its family calls them and however it stacks them."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenseam.checkpoint.architecture import Architecture
from tokenseam.checkpoint.weights import Weights, as_float32
from tokenseam.errors import UnsupportedError

# Buffers that follow from the config, and the image encoder of a model whose text side runs alone.
_NOT_NEEDED = re.compile(r"rotary_emb\.|\.attn\.(masked_)?bias$|vision_tower\.|multi_modal_projector\.")
_HEADS = ("lm_head", "language_model.lm_head")


class Parts:
    def __init__(self, shape: Architecture, weights: Weights) -> None:
        self._shape = shape
        self._weights = weights
        self._unread = {name for name in weights.names if not _NOT_NEEDED.search(name)}
        family = shape.family
        found = (each for each in family.prefixes if f"{each}{family.parts['embedding']}.weight" in weights.names)
        prefix = next(found, family.prefixes[0])
        self._names = {part: prefix + name for part, name in family.parts.items()}
        # As in transformers, a head that is stored counts even where the config calls it tied.
        tied = self._names["embedding"] if shape.tied_head else _HEADS[0]
        self._names["head"] = next((name for name in _HEADS if f"{name}.weight" in weights.names), tied)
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

    def matrix(self, part: str, layer: int | None = None) -> NDArray[Any]:
        """[outputs, inputs], in the type that it is stored in."""
        name, rows, total = self._place(part, layer)
        width = self._sizes[part][1]
        if self._shape.family.transposed and layer is not None:
            return np.ascontiguousarray(self._read(f"{name}.weight", width, total).T[rows])
        matrix = self._read(f"{name}.weight", total, width)[rows]
        if part == "head" and self._shape.normalized_head:
            matrix = as_float32(matrix)
            matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
        return matrix

    def bias(self, part: str, layer: int | None = None) -> NDArray[np.float32] | None:
        name, rows, total = self._place(part, layer)
        return as_float32(self._read(f"{name}.bias", total)[rows]) if f"{name}.bias" in self._weights.names else None

    def norm(self, part: str, layer: int | None, width: int) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
        """The scale and the shift."""
        name, kind = self._names[part].format(layer), self._shape.family.norm
        scale = as_float32(self._read(f"{name}.weight", width)) + np.float32(kind == "rms around one")
        return scale, as_float32(self._read(f"{name}.bias", width)) if kind == "layer" else None

    def check_all_read(self) -> None:
        if self._unread:
            raise UnsupportedError(
                f"the weights of {self._weights.model} hold {min(self._unread)}, for which its config has no use"
            )

    def _place(self, part: str, layer: int | None) -> tuple[str, slice, int]:
        """The tensor that holds a part, the part's rows in it, and how many rows it has in all."""
        stacked = [other for other, name in self._names.items() if name == self._names[part]]
        if layer is None:
            stacked = [part]
        heights = [self._sizes[other][0] for other in stacked]
        start = sum(heights[: stacked.index(part)])
        return self._names[part].format(layer), slice(start, start + self._sizes[part][0]), sum(heights)

    def _read(self, name: str, *shape: int) -> NDArray[Any]:
        self._unread.discard(name)
        return self._weights.tensor(name, *shape)
