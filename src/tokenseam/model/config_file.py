"""The family and the settings that a config.json states, read as transformers reads them and under our names."""

from tokenseam.checkpoint.quantized import is_readable
from tokenseam.checkpoint.window import yarn_window
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.families import FAMILIES, WRAPPERS
from tokenseam.model.family import Config, Family

_CONVOLUTIONS = {"query_conv", "key_conv", "value_conv"}
_STATE_PROJECTIONS = {"input_gate", "state_gate", "state_query", "state_key", "state_value", "time_step", "state_mix"}
# Each setting, and the parts that it gives a bias.
_BIASES = {
    "attention_bias": {"query", "query_gate", "key", "value", "mix"},
    "mlp_bias": {"gate", "up", "down", "shared_gate", "shared_up", "shared_down"},
    "mamba_conv_bias": _CONVOLUTIONS,
    "mamba_proj_bias": _STATE_PROJECTIONS,
    "conv_bias": _CONVOLUTIONS | _STATE_PROJECTIONS,
}
# What every family reads. Any other setting counts only in a family that has a default for it, as in transformers.
_COMMON = (
    *("vocab_size", "max_position_embeddings", "num_hidden_layers", "hidden_size", "intermediate_size", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps", "tie_word_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings", "partial_rotary_factor"),
    *("attention_bias", "mlp_bias"),
)
# Settings that change a model's arithmetic in a way that is not implemented, each with the values that turn it off.
_MUST_BE_OFF: dict[str, tuple[object, ...]] = {
    "use_bidirectional_attention": (None, False, "vision"),
    "is_causal": (True,),
    "add_cross_attention": (None, False),
    "scale_attn_by_inverse_layer_idx": (None, False),
    "scale_attn_weights": (True,),
    "per_layer_config": (None, {}),
}
# transformers computes with these as they are, so null stands for no default.
_NEVER_NULL = (
    *("rms_norm_eps", "embedding_multiplier", "residual_multiplier", "logits_scaling", "query_pre_attn_scalar"),
    "routed_scaling_factor",
)


def read_config(stated: Config) -> tuple[Family, Config]:
    if not is_readable(stated):
        raise UnsupportedError("its quantization_config is not supported")
    stated = _text_side(stated)
    if (family := FAMILIES.get(str(kind := stated.get("model_type")))) is None:
        raise UnsupportedError(f"its architecture {kind!r} is none of {', '.join(FAMILIES)}")
    _refuse_other_arithmetic(stated, family)
    ours = {name: value for name, value in stated.items() if name not in family.config_names}
    ours |= {name: stated[theirs] for theirs, name in family.config_names.items() if theirs in stated}
    settings = {name: value for name, value in ours.items() if name in _COMMON or name in family.defaults}
    if null := [name for name in _NEVER_NULL if settings.get(name, 0) is None]:
        theirs = next((theirs for theirs, name in family.config_names.items() if name == null[0]), null[0])
        raise TokenseamError(f"{theirs} must be a number, not null: correct the file")
    if settings.get("rope_parameters") is None:
        settings.pop("rope_parameters", None)
    if family.has_rope_for_each_layer_type:
        settings |= _rope_for_each_layer_type(family.defaults | settings)
    else:
        _check_rope(settings.get("rope_scaling") or settings.get("rope_parameters"))
    whole = family.defaults | settings
    unbiased = set().union(*_BIASES.values()).difference(*(_BIASES[name] for name in _BIASES if whole.get(name)))
    return family, settings | {"unbiased_parts": unbiased, "yarn_window": yarn_window(whole)}


def _text_side(stated: Config) -> Config:
    """Of a wrapper's own settings, only the tying of the head applies to its text model."""
    kind, text = str(stated.get("model_type")), stated.get("text_config")
    if kind not in WRAPPERS or not isinstance(text, dict):
        return stated
    # A head that is stored counts all the same.
    tied = {"tie_word_embeddings": True} if stated.get("tie_word_embeddings", WRAPPERS[kind]) else {}
    return {"model_type": kind} | text | tied


def _refuse_other_arithmetic(stated: Config, family: Family) -> None:
    for name, off in _MUST_BE_OFF.items():
        if name in stated and name not in family.defaults and stated[name] not in off:
            raise UnsupportedError(f"its {name} is not supported")
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        # transformers would divide by it.
        if name in family.defaults and stated.get(name) == 0:
            raise TokenseamError(f"{name} must be positive, or null for none: correct the file")


def _rope_for_each_layer_type(config: Config) -> Config:
    nested, scaling = config.get("rope_parameters", {}), config.get("rope_scaling") or {}
    if not isinstance(nested, dict) or not all(isinstance(each, dict) for each in (*nested.values(), scaling)):
        raise UnsupportedError("its rope_parameters must hold an object for each type of layer")
    full = nested.get("full_attention", {"rope_type": "default"}) | scaling
    each_type: Config = {"sliding_attention": {}, **nested, "full_attention": full}
    for rope in each_type.values():
        _check_rope(rope)
        if not rope.get("truncate", True):
            raise _ignored("truncate")
    return {"rope_parameters": each_type, "rope_scaling": None, "original_max_position_embeddings": None}


def _check_rope(rope: object) -> None:
    if not isinstance(rope, dict):
        return
    kind = rope.get("rope_type", rope.get("type"))
    if by_layer_type := [name for name, value in rope.items() if isinstance(value, dict)]:
        raise _ignored(by_layer_type[0])
    if kind == "default" != rope.get("type", "default"):
        raise _ignored("type")
    if rope.get("attention_factor") not in (None, 1) and kind not in ("yarn", "longrope", "su"):
        raise _ignored("attention_factor")


def _ignored(name: str) -> UnsupportedError:
    """Whoever wrote the setting meant it to count, so it is not passed over here."""
    return UnsupportedError(f"transformers would ignore the {name:.40} in its RoPE settings")
