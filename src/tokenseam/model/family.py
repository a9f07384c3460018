"""What a row of `FAMILIES` can say about a family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenseam.checkpoint.adapter import HEAD

Config = dict[str, Any]
Names = Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Family:
    parts: Names
    """Each part that it has, and the name of its tensors. `{}` is the layer's number, and a second one the expert's.

    Parts of a layer that share a name are stacked in one tensor, in this order. A norm with no name has no weights.
    """
    other_parts: Names = field(default_factory=dict)
    """Its names in transformers' modules, where they differ. They count in the files and adapters that have them."""
    runs: Mapping[str, Callable[[Any], int]] = field(default_factory=dict)
    """Tensors that interleave several weights: the first weight's name, and how often the `Layer` repeats them."""
    prefixes: tuple[str, ...] = ("model.", "language_model.model.", "model.language_model.")
    """What may stand before every name in `parts`."""
    head_names: tuple[str, ...] = (HEAD, f"language_model.{HEAD}")
    transposed: tuple[str, ...] = ()
    """The parts that are stored as [inputs, outputs]."""
    interleaved: bool = False
    """Whether the two rows of a query or key that RoPE turns together are neighbours, and not half a head apart."""
    norm: Literal["rms", "rms around one", "layer"] = "rms"
    norm_width: Literal["head", "row"] = "head"
    """What its norms of queries and keys take together."""

    defaults: Config = field(default_factory=dict)
    """What transformers assumes where a config is silent. Beside the common settings, only these are read."""
    config_names: Names = field(default_factory=dict)
    """This family's name for a setting, and ours, or "" for one that it ignores. A later one wins."""
    derived: Callable[[Config], Config] = lambda config: {}
    """The settings that follow from others."""
    has_rope_for_each_layer_type: bool = False
    """Its `rope_scaling` then leaves sliding layers as they are."""
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    layer_type: Callable[[Config, int], str] = lambda config, layer: "full_attention"
    """Where the config lists none."""
    layer_settings: Callable[[Config, list[str], int], Config] = lambda config, types, layer: {}
    """The settings in which one layer differs."""
    recurrence: Literal["delta net", "mamba", "short convolution"] | None = None
    """What its layers without attention are."""
