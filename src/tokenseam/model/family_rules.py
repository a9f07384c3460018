"""The rules by which a family's config gives its layers, where a row of `FAMILIES` has no room for them."""

from collections.abc import Callable
from numbers import Integral

from tokenseam.checkpoint.settings import count_of, number, size
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.family import Config

_NEMOTRON_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}


def sliding_if(slides: Callable[[Config, int], object]) -> Callable[[Config, int], str]:
    def layer_type(config: Config, layer: int) -> str:
        return "sliding_attention" if config.get("sliding_window") and slides(config, layer) else "full_attention"

    return layer_type


def is_last_of(config: Config, period: str, layer: int) -> bool:
    return (layer + 1) % size(config, period) == 0


def listed(config: Config, name: str) -> list[object]:
    if not isinstance(values := config.get(name) or [], list):
        raise TokenseamError(f"{name} must be a list: restore the file")
    return values


def scaled_embedding(config: Config) -> Config:
    return {"embedding_multiplier": size(config, "hidden_size") ** 0.5}


def baichuan(config: Config) -> Config:
    """One model type covers four models, and the difference is in their remote code.

    Baichuan 2 has the larger vocabulary. The 13B, which has ALiBi, has a width of 5120 and no RoPE window.
    """
    if config.get("hidden_size") == 5120 or "max_position_embeddings" not in config:
        raise UnsupportedError("it uses ALiBi, which is not supported")
    return {"normalized_head": size(config, "vocab_size") >= 125_696}


def smollm3_has_rope(config: Config, layer: int) -> bool:
    if config.get("no_rope_layers") is None:
        return not is_last_of(config, "no_rope_layer_interval", layer)
    if layer >= len(flags := listed(config, "no_rope_layers")):
        raise TokenseamError("no_rope_layers must list every layer: restore the file")
    return bool(flags[layer])


def qwen_experts(config: Config, types: list[str], layer: int) -> Config:
    is_sparse = is_last_of(config, "decoder_sparse_step", layer) and layer not in listed(config, "mlp_only_layers")
    return {"has_experts": is_sparse and config["num_experts"]}


def glm4_moe(config: Config) -> Config:
    shared = int(number(config, "n_shared_experts", None, Integral)) * size(config, "moe_intermediate_size")
    return {"expert_scoring": "sigmoid", "shared_intermediate_size": shared}


def gemma4(config: Config) -> Config:
    """As in transformers, the last layer sees everything, whatever the config says."""
    types = listed(config, "layer_types")
    return scaled_embedding(config) | {
        "attention_multiplier": 1,
        "has_experts": config["enable_moe_block"],
        "layer_types": types and [*types[:-1], "full_attention"],
    }


def gemma4_slides(config: Config, layer: int) -> bool:
    return (layer + 1) % 6 > 0 and layer + 1 < config["num_hidden_layers"]


def gemma4_layer(config: Config, types: list[str], layer: int) -> Config:
    is_full = types[layer] == "full_attention"
    own: Config = {"value_is_key": is_full and config["attention_k_eq_v"]}
    if (stated := config.get("per_layer_config")) is not None:
        own |= _own_heads(stated, layer)
    elif is_full:
        own["head_dim"] = config["global_head_dim"]
        if own["value_is_key"] and config["num_global_key_value_heads"]:
            own["num_key_value_heads"] = config["num_global_key_value_heads"]
    lenders = types[: max(len(types) - count_of(config, "num_kv_shared_layers"), 0)]
    if layer >= len(lenders):
        if types[layer] not in lenders:
            raise UnsupportedError("its layers borrow the keys and values of another model")
        own["borrows_from"] = max(index for index, kind in enumerate(lenders) if kind == types[layer])
    width = size(config, "intermediate_size") * (2 if "borrows_from" in own and config["use_double_wide_mlp"] else 1)
    return own | {"intermediate_size": width, "shared_intermediate_size": width}


def _own_heads(stated: object, layer: int) -> Config:
    if not isinstance(stated, dict) or not all(isinstance(each, dict) for each in stated.values()):
        raise TokenseamError("per_layer_config must hold an object for each layer that it names: restore the file")
    own: Config = next((each for key, each in stated.items() if key.isdecimal() and int(key) == layer), {})
    if other := own.keys() - {"head_dim", "num_key_value_heads"}:
        raise UnsupportedError(f"its {min(other):.40} for a single layer is not supported")
    return own


def lfm2(config: Config) -> Config:
    width = size(config, "intermediate_size")
    if config["block_auto_adjust_ff_dim"]:
        width = 2 * width // 3
        if config["block_ffn_dim_multiplier"] is not None:
            width = int(number(config, "block_ffn_dim_multiplier") * width)
            width += -width % size(config, "block_multiple_of")
    return {"intermediate_size": width, "hidden_act": "silu"}


def lfm2_layer_type(config: Config, layer: int) -> str:
    attends = config["full_attn_idxs"] is None or layer in listed(config, "full_attn_idxs")
    return "full_attention" if attends else "conv"


def granite_hybrid(config: Config) -> Config:
    inner = int(number(config, "mamba_expand") * size(config, "hidden_size"))
    return {
        "has_rope": config["position_embedding_type"] == "rope",
        "has_experts": config["num_experts"],
        "moe_intermediate_size": config.get("intermediate_size"),
        "intermediate_size": config["shared_intermediate_size"],
        "mamba_d_head": inner // size(config, "mamba_n_heads"),
    }


def nemotron_h(config: Config) -> Config:
    letters = str(config["hybrid_override_pattern"])
    types = listed(config, "layer_types") or [_NEMOTRON_LETTERS.get(letter, letter) for letter in letters]
    return {"layer_types": types, "num_hidden_layers": len(types), "has_rope": False, "expert_scoring": "sigmoid"}
