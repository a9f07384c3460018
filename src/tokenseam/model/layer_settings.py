"""Reads each layer from a config whose settings go by the names that `Family.config_names` gives them."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

from tokenseam.checkpoint.settings import count_of, number, size
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.family import Config, Family
from tokenseam.model.layers import Attention, DenseMlp, Experts, Layer, Mixer, Mlp, Recurrence, ShortConvolution
from tokenseam.model.rope import read_rope
from tokenseam.params import check_number

# It is far above any real model's, and bounds the work that a damaged file can ask for.
MAX_LAYERS = 1024
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu2": "relu2"}
_ACTIVATIONS |= {"gelu": "erf", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}
_OLD_NAMES = {"mamba": "linear_attention", "attention": "full_attention"}
# In Nemotron-H a layer is a mixer or an MLP, and not both.
_MLP_ALONE = ("mlp", "moe")


def count_layers(config: Config) -> int:
    check_number("num_hidden_layers", config.get("num_hidden_layers"), Integral, 1, MAX_LAYERS)
    return int(config["num_hidden_layers"])


def read_layers(config: Config, family: Family, window: int) -> tuple[Layer, ...]:
    count = count_layers(config)
    kinds = config.get("layer_types") or [family.layer_type(config, layer) for layer in range(count)]
    kinds = [_OLD_NAMES.get(str(kind), kind) for kind in _for_each_layer("layer_types", kinds, count)]
    if other := [kind for kind in kinds if kind not in family.layer_types]:
        raise UnsupportedError(f"its layers of type {other[0]!r:.40} are not supported")
    layers = []
    for index, kind in enumerate(kinds):
        own = config | family.layer_settings(config, kinds, index)
        mixer: Mixer | None = None
        if kind in ("full_attention", "sliding_attention"):
            mixer = _attention(own, family, kind, window)
        elif kind not in _MLP_ALONE:
            mixer = _RECURRENT[family.recurrence](own)
        has_mlp = kind in _MLP_ALONE or "mlp" not in family.layer_types
        mlp: Mlp = _experts(own) if kind == "moe" or own.get("has_experts") else _dense(own, "intermediate_size")
        layers.append(Layer(mixer, mlp if has_mlp else None, count_of(own, "hidden_size_per_layer_input")))
    return tuple(layers)


def _for_each_layer(name: str, values: Any, count: int) -> list[Any]:
    if not isinstance(values, list) or len(values) != count:
        raise TokenseamError(f"{name} must list {count} layers: restore the file")
    return values


def _activation(config: Config, name: str = "hidden_act") -> str:
    if str(config[name]) not in _ACTIVATIONS:
        raise UnsupportedError(f"its activation {config[name]!r:.40} is not supported")
    return _ACTIVATIONS[config[name]]


def _sharing(heads: int, key_heads: int) -> int:
    if heads % key_heads:
        raise TokenseamError(f"its {heads} heads are no multiple of its {key_heads} key-value heads: restore the file")
    return heads // key_heads


def _attention(config: Config, family: Family, kind: str, window: int) -> Attention:
    heads = size(config, "num_attention_heads")
    kv_heads, head_size = size(config, "num_key_value_heads", heads), size(config, "hidden_size") // heads
    head_size = size(config, "head_dim", head_size)
    _sharing(heads, kv_heads)
    scale = number(config, "query_pre_attn_scalar", head_size, low=1) ** -0.5
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        scale=number(config, "attention_multiplier", scale),
        cap=number(config, "attn_logit_softcapping", 0),
        sliding_window=size(config, "sliding_window") if kind == "sliding_attention" else 0,
        rope=read_rope(config, kind, head_size, window) if config.get("has_rope", True) else None,
        norm_width=family.norm_width if config.get("use_qk_norm", True) else None,
        value_is_key=bool(config.get("value_is_key")),
        borrows_from=config.get("borrows_from"),
    )


def _delta_net(config: Config) -> Recurrence:
    heads, key_heads = size(config, "linear_num_value_heads"), size(config, "linear_num_key_heads")
    return Recurrence(
        is_delta=True,
        heads=heads,
        key_heads=key_heads,
        neighbours=_sharing(heads, key_heads),
        key_size=size(config, "linear_key_head_dim"),
        value_size=size(config, "linear_value_head_dim"),
        taps=size(config, "linear_conv_kernel_dim"),
        activation=_activation(config),
    )


def _mamba(config: Config) -> Recurrence:
    heads, groups = size(config, "mamba_n_heads"), size(config, "mamba_n_groups")
    return Recurrence(
        is_delta=False,
        heads=heads,
        key_heads=groups,
        neighbours=_sharing(heads, groups),
        key_size=size(config, "mamba_d_state"),
        value_size=size(config, "mamba_d_head"),
        taps=size(config, "mamba_d_conv"),
        activation=_activation(config, "mamba_hidden_act" if "mamba_hidden_act" in config else "hidden_act"),
        step_limits=_step_limits(config.get("time_step_limit") or [0, math.inf]),
    )


def _step_limits(stated: Any) -> tuple[float, float] | None:
    try:
        # transformers writes infinity as an object, since JSON has none.
        low, high = (float(each["__float__"] if isinstance(each, dict) else each) for each in stated)
    except (KeyError, TypeError, ValueError) as error:
        raise TokenseamError("time_step_limit must be two numbers: restore the file") from error
    return None if (low, high) == (0, math.inf) else (low, high)


def _short_convolution(config: Config) -> ShortConvolution:
    return ShortConvolution(channels=size(config, "hidden_size"), taps=size(config, "conv_L_cache"))


_RECURRENT: dict[str | None, Callable[[Config], Mixer]] = {
    "delta net": _delta_net,
    "mamba": _mamba,
    "short convolution": _short_convolution,
}


def _dense(config: Config, size_name: str) -> DenseMlp:
    return DenseMlp(
        size=size(config, size_name, 4 * size(config, "hidden_size")),
        activation=_activation(config),
        clamped=(number(config, "swiglu_alpha"), number(config, "swiglu_limit")) if "swiglu_limit" in config else None,
    )


def _experts(config: Config) -> Experts:
    count, chosen = size(config, "num_experts"), size(config, "num_experts_per_tok")
    if chosen > count:
        raise TokenseamError(f"it chooses {chosen} of only {count} experts: restore the file")
    if size(config, "topk_group", 1) < size(config, "n_group", 1):
        raise UnsupportedError("its choice of experts by groups is not supported")
    return Experts(
        count=count,
        chosen=chosen,
        each=_dense(config, "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"),
        shared=_dense(config, "shared_intermediate_size") if config.get("shared_intermediate_size") else None,
        scoring=config.get("expert_scoring", "softmax"),
        normalizes=bool(config.get("norm_topk_prob", True)),
        gain=number(config, "routed_scaling_factor", 1),
        latent_size=count_of(config, "moe_latent_size"),
    )
