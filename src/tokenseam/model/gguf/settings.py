"""A GGUF file's keys as the settings of a config. An unknown key may change the arithmetic, so it is refused."""

from numbers import Integral

from tokenseam.checkpoint.settings import number, size
from tokenseam.errors import UnsupportedError
from tokenseam.model.family import Config
from tokenseam.model.gguf.description import Description
from tokenseam.model.gguf.families import InGguf
from tokenseam.model.gguf.family_rules import MAX_HEAD_SIZE, MAX_WIDTH, bounded
from tokenseam.model.gguf.part_names import USUAL
from tokenseam.model.gguf.rope import ROPE_KEYS

# These may be given for each layer.
_LAYER_SIZES = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
}
_KEYS = {
    *("block_count", "context_length", "embedding_length", "vocab_size", "tensor_data_layout", "feed_forward_length"),
    *("attention.head_count", "attention.head_count_kv", "attention.key_length", "attention.value_length"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    *ROPE_KEYS,
}
# The keys that only some families have, and their names in a config.
_COUNTS = {
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts",
    "expert_shared_count": "n_shared_experts",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "moe_latent_size": "moe_latent_size",
}
# In these, 0 stands for none.
_FACTORS = {
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base_swa": "rope_local_base_freq",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_weights_scale": "routed_scaling_factor",
}
_GROUPS = {"expert_group_count": "n_group", "expert_group_used_count": "topk_group"}
# Features that a family lacks unless it lists the key, each with the value that turns it off.
_MUST_BE_OFF = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_used_count": 0,
    "nextn_predict_layers": 0,
    "pooling_type": 0,
    "rope.scaling.yarn_ext_factor": 1,
}


def refuse_unknown(architecture: str, model: Description, in_gguf: InGguf) -> None:
    fixed = _MUST_BE_OFF | in_gguf.fixed
    for key, value in model.keys.items():
        if key not in _KEYS and key not in in_gguf.keys and value != fixed.get(key):
            whole = f"{architecture}.{key}"
            raise UnsupportedError(f"its key {whole!r:.80}, set to {value!r:.40}, is not supported")
    for key in _LAYER_SIZES:
        if key not in in_gguf.varying and len(set(model.counts(key))) > 1:
            raise UnsupportedError(f"its {key} differs between layers, which is not supported")
    if model.count("expert_count") and not model.has_anywhere(USUAL["router"]):
        raise UnsupportedError(f"its expert_count of {model.keys['expert_count']} without a router is not supported")


def model_settings(model: Description, in_gguf: InGguf, tokens: object, has_layer_norms: bool) -> Config:
    """All but RoPE's. They are all stated, since llama.cpp's defaults are not transformers'."""
    keys = model.keys | {key: max(model.counts(key)) for key in _LAYER_SIZES if key in model.keys}
    hidden_size, heads = size(keys, "embedding_length"), size(keys, "attention.head_count")
    head_size = bounded(keys, "attention.key_length", MAX_HEAD_SIZE, hidden_size // heads)
    if size(keys, "attention.value_length", hidden_size // heads) != head_size:
        raise UnsupportedError("its keys and values differ in size, which is not supported")
    # A model whose layers all have experts may give their size alone.
    width = size(keys, "feed_forward_length", keys.get("expert_feed_forward_length"))
    # Nemotron-H has its epsilon under the name for layer norms.
    layer_epsilon, rms_epsilon = "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"
    config = {
        "vocab_size": len(tokens) if tokens and isinstance(tokens, list) else size(keys, "vocab_size"),
        "max_position_embeddings": int(number(keys, "context_length", None, Integral, 2)),
        "num_hidden_layers": model.layers,
        "num_nextn_predict_layers": model.count("nextn_predict_layers"),
        "hidden_size": hidden_size,
        "intermediate_size": width,
        "moe_intermediate_size": keys.get("expert_feed_forward_length") or width,
        "num_experts_per_tok": keys.get("expert_used_count"),
        "num_attention_heads": bounded(keys, "attention.head_count", MAX_WIDTH // head_size),
        "num_key_value_heads": keys.get("attention.head_count_kv") or heads,
        "head_dim": head_size,
        "query_pre_attn_scalar": head_size,
        "rms_norm_eps": number(keys, layer_epsilon if has_layer_norms else rms_epsilon, keys.get(layer_epsilon)),
        # A head that is stored counts all the same.
        "tie_word_embeddings": True,
    }
    return config | in_gguf.implied(model) | _own_settings(model, in_gguf)


def _own_settings(model: Description, in_gguf: InGguf) -> Config:
    own = model.keys.keys() & in_gguf.keys
    config: Config = {name: model.count(key) for key, name in _COUNTS.items() if key in own}
    config |= {name: number(model.keys, key) or None for key, name in _FACTORS.items() if key in own}
    config |= {name: model.count(key) or 1 for key, name in _GROUPS.items() if key in own}
    if "expert_weights_norm" in own:
        config["norm_topk_prob"] = bool(model.keys["expert_weights_norm"])
    if "attention.rope_pattern" in own:
        config["no_rope_layers"] = model.each_layer("attention.rope_pattern")
    if (pattern := "attention.sliding_window_pattern") in own and isinstance(model.keys[pattern], list):
        flags = model.each_layer(pattern)
        config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in flags]
    elif pattern in own:
        config["sliding_window_pattern"] = size(model.keys, pattern)
    return config


def layer_settings(model: Description, config: Config) -> list[Config]:
    """The tensors tell which layers have experts."""
    layers: list[Config] = [
        {"has_experts": model.count("expert_count") > 0 and model.has(USUAL["router"], layer)}
        for layer in range(model.layers)
    ]
    for key, name in _LAYER_SIZES.items():
        for own, count in zip(layers, model.counts(key), strict=True):
            own[name] = count or config[name]
    for own in layers:
        own["head_dim"] = config["head_dim"]
    return layers
