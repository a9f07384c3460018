"""The kinds of layer. Each lists the parts that it can have, of which a family has those that it names.

A matrix is [outputs, inputs], after the number of experts if each has one. A convolution is [channels, taps].
"""

from dataclasses import dataclass

from tokenseam.model.rope import Rope

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    cap: float
    sliding_window: int
    """0 where the layer sees everything."""
    rope: Rope | None
    norm_width: str | None
    """Whether queries and keys are normalized by "head" or by "row", if the family has such norms."""
    value_is_key: bool = False
    borrows_from: int | None = None
    """The layer whose keys and values it attends to, if it has none of its own."""

    def shapes(self, hidden: int) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        own: Shapes = {"query": (queries, hidden), "query_gate": (queries, hidden), "mix": (hidden, queries)}
        cached: Shapes = {"key": (keys, hidden)} | ({} if self.value_is_key else {"value": (keys, hidden)})
        if self.norm_width:
            own["query_norm"] = (self.head_size if self.norm_width == "head" else queries,)
            cached["key_norm"] = cached["value_norm"] = (self.head_size if self.norm_width == "head" else keys,)
        return own | {"sinks": (self.heads,)} | (cached if self.borrows_from is None else {})


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A gated delta net, or Mamba-2, whose x, B and C are the value, the key and the query here."""

    is_delta: bool
    heads: int
    key_heads: int
    neighbours: int
    """How many heads in a row share a key."""
    key_size: int
    value_size: int
    taps: int
    activation: str
    step_limits: tuple[float, float] | None = None

    @property
    def state_values(self) -> int:
        channels = 2 * self.key_heads * self.key_size + self.heads * self.value_size
        return self.heads * self.key_size * self.value_size + (self.taps - 1) * channels

    def shapes(self, hidden: int) -> Shapes:
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        widths = {"query": keys, "key": keys, "value": values}
        return {
            **{f"state_{name}": (width, hidden) for name, width in widths.items()},
            **{f"{name}_conv": (width, self.taps) for name, width in widths.items()},
            **dict.fromkeys(("time_step", "write_rate"), (self.heads, hidden)),
            **dict.fromkeys(("time_step_bias", "log_decay", "skip"), (self.heads,)),
            "state_gate": (values, hidden),
            "state_norm": (self.value_size if self.is_delta else values,),
            "state_mix": (hidden, values),
        }


@dataclass(frozen=True, kw_only=True)
class ShortConvolution:
    channels: int
    taps: int

    @property
    def state_values(self) -> int:
        return (self.taps - 1) * self.channels

    def shapes(self, hidden: int) -> Shapes:
        inputs: Shapes = dict.fromkeys(("input_gate", "state_gate", "state_value"), (self.channels, hidden))
        return inputs | {"value_conv": (self.channels, self.taps), "state_mix": (hidden, self.channels)}


@dataclass(frozen=True, kw_only=True)
class DenseMlp:
    size: int
    activation: str
    """silu, relu2, or GELU by erf or by tanh."""
    clamped: tuple[float, float] | None = None
    """The slope and the limit of gpt-oss's gate, which takes the activation's place."""

    def shapes(self, hidden: int, prefix: str = "") -> Shapes:
        inner = self.size, hidden
        return {f"{prefix}gate": inner, f"{prefix}up": inner, f"{prefix}down": inner[::-1]}


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    chosen: int
    each: DenseMlp
    shared: DenseMlp | None
    scoring: str
    """softmax or sigmoid."""
    normalizes: bool
    """Whether the chosen experts' weights are scaled to add up to 1."""
    gain: float
    latent_size: int
    """The width that rows are projected to for the experts, or 0."""

    def shapes(self, hidden: int) -> Shapes:
        latent, each = self.latent_size, self.each.shapes(self.latent_size or hidden, "expert_")
        return {
            "router": (self.count, hidden),
            **dict.fromkeys(("choice_bias", "expert_gains"), (self.count,)),
            **dict.fromkeys(("router_norm", "experts_norm", "experts_output_norm", "shared_output_norm"), (hidden,)),
            **{part: (self.count, *shape) for part, shape in each.items()},
            **({"to_latent": (latent, hidden), "from_latent": (hidden, latent)} if latent else {}),
            **(self.shared.shapes(hidden, "shared_") | {"shared_weight": (1, hidden)} if self.shared else {}),
        }


Mixer = Attention | Recurrence | ShortConvolution
"""What lets a token see the ones before it."""
Mlp = DenseMlp | Experts


@dataclass(frozen=True)
class Layer:
    mixer: Mixer | None
    mlp: Mlp | None
    input_size: int = 0
    """The width of the input that each token brings for this layer alone, as in Gemma 4."""

    def shapes(self, hidden: int) -> Shapes:
        shapes: Shapes = {"layer_scale": (1,)}
        if self.mixer:
            shapes |= {"attention_norm": (hidden,), **self.mixer.shapes(hidden), "mix_norm": (hidden,)}
        if self.mlp:
            shapes |= {"mlp_norm": (hidden,), **self.mlp.shapes(hidden), "down_norm": (hidden,)}
        if size := self.input_size:
            shapes |= {"layer_gate": (size, hidden), "layer_mix": (hidden, size), "layer_mix_norm": (hidden,)}
        return shapes


def is_matrix(part: str, shape: tuple[int, ...]) -> bool:
    """Whether tokens are multiplied by it."""
    return len(shape) > 1 and not part.endswith(("_conv", "embedding", "positions"))
