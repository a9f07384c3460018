"""The shape of a model, from its config.json. A feature that the runtime lacks is refused, never ignored."""

from dataclasses import dataclass
from numbers import Integral

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.settings import number, size, text_settings
from tokenseam.checkpoint.window import asked_window
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.families import FAMILIES, Config, Family
from tokenseam.model.rope import Rope, read_rope

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "erf", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}
# Settings that change a model's arithmetic in a way that is not implemented, each with the value that turns it off.
_MUST_BE_OFF = {
    "quantization_config": None,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
}


@dataclass(frozen=True)
class Attention:
    sliding_window: int
    """0 where the layer sees everything."""
    rope: Rope | None


@dataclass(frozen=True)
class DenseMlp:
    activation: str
    """silu, or GELU by erf or by tanh."""
    is_gated: bool


@dataclass(frozen=True)
class Layer:
    mixer: Attention
    """What lets a token see the ones before it."""
    mlp: DenseMlp


@dataclass(frozen=True)
class Architecture:
    family: Family
    vocab_size: int
    trained_window: int
    window: int
    """The longest sequence that this shape may run."""
    layers: tuple[Layer, ...]
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    attention_scale: float
    attention_cap: float
    logit_cap: float
    tied_head: bool
    normalized_head: bool

    @property
    def cached_values(self) -> int:
        """For each token."""
        return 2 * len(self.layers) * self.kv_heads * self.head_size

    @property
    def parameters(self) -> int:
        """The weights that a token is multiplied by, if the MLP is gated."""
        layer_width = 2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.mlp_size
        return self.hidden_size * (len(self.layers) * layer_width + self.vocab_size)


def read_architecture(checkpoint: Checkpoint, max_model_len: int | None = None) -> Architecture:
    checkpoint.path("config.json")
    config = checkpoint.config("config.json")
    try:
        return _architecture(config, max_model_len)
    except TokenseamError as error:
        raise type(error)(f"config.json of {checkpoint.name}: {error}") from error


def _architecture(stated: Config, max_model_len: int | None) -> Architecture:
    family = FAMILIES.get(str(stated.get("model_type")))
    if family is None:
        raise UnsupportedError(f"its architecture {stated.get('model_type')!r} is none of {', '.join(FAMILIES)}")
    return architecture_of(family, stated, max_model_len)


def architecture_of(family: Family, stated: Config, max_model_len: int | None) -> Architecture:
    config = _complete(stated, family)
    trained_window = size(config, "max_position_embeddings")
    window = asked_window(max_model_len, trained_window) or trained_window
    hidden_size, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    head_size = size(config, "head_dim", hidden_size // heads)
    kv_heads = size(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise TokenseamError(f"its {heads} heads are no multiple of its {kv_heads} key-value heads: restore the file")
    return Architecture(
        family=family,
        vocab_size=size(config, "vocab_size"),
        trained_window=trained_window,
        window=window,
        layers=tuple(
            Layer(
                Attention(
                    size(config, "sliding_window") if kind == "sliding_attention" else 0,
                    None if "positions" in family.parts else read_rope(config, kind, head_size, window),
                ),
                DenseMlp(_ACTIVATIONS[config["hidden_act"]], "gate" in family.parts),
            )
            for kind in _layer_types(config, family)
        ),
        hidden_size=hidden_size,
        mlp_size=size(config, "intermediate_size", 4 * hidden_size),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=number(config, "rms_norm_eps", 1e-6),
        attention_scale=number(config, "query_pre_attn_scalar", head_size, low=1) ** -0.5,
        attention_cap=number(config, "attn_logit_softcapping", 0),
        logit_cap=number(config, "final_logit_softcapping", 0),
        tied_head=bool(config.get("tie_word_embeddings")),
        normalized_head=family.normalized_head(config),
    )


def _complete(stated: Config, family: Family) -> Config:
    """The text model's config under Llama's names, with nothing left to defaults."""
    stated = text_settings(stated)
    ours = {name: value for name, value in stated.items() if name not in family.config_names}
    ours |= {name: stated[theirs] for name, theirs in family.config_names.items() if theirs in stated}
    config = {"hidden_act": "silu"} | family.defaults | ours
    for name, off in _MUST_BE_OFF.items():
        if config.get(name) not in (None, off):
            raise UnsupportedError(f"its {name} is not supported")
    if str(config["hidden_act"]) not in _ACTIVATIONS:
        raise UnsupportedError(f"its activation {config['hidden_act']!r} is not supported")
    if family.uses_alibi(config):
        raise UnsupportedError("it uses ALiBi, which is not supported")
    return config


def _layer_types(config: Config, family: Family) -> list[str]:
    count = int(number(config, "num_hidden_layers", None, Integral, 1))
    kinds = config.get("layer_types") or [
        "sliding_attention" if config.get("sliding_window") and family.slides(config, layer) else "full_attention"
        for layer in range(count)
    ]
    if not isinstance(kinds, list) or len(kinds) != count:
        raise TokenseamError(f"layer_types must list {count} layers: restore the file")
    if other := [kind for kind in kinds if kind not in ("sliding_attention", "full_attention")]:
        raise UnsupportedError(f"its layers of type {other[0]!r} are not supported")
    return kinds
