"""How each supported family of models differs from Llama. A new family is one more row of FAMILIES."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Config = dict[str, Any]

# Each part of a model, and the name of its tensors. A family has exactly the parts that it names, and parts that
# share a name are stacked in one tensor, in this order. `{}` is the layer's number.
_LLAMA = {
    "embedding": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "query": "layers.{}.self_attn.q_proj",
    "key": "layers.{}.self_attn.k_proj",
    "value": "layers.{}.self_attn.v_proj",
    "mix": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
    "final_norm": "norm",
}
_QK_NORMS = {"query_norm": "layers.{}.self_attn.q_norm", "key_norm": "layers.{}.self_attn.k_norm"}
_OUTPUT_NORMS = {
    "mix_norm": "layers.{}.post_attention_layernorm",
    "mlp_norm": "layers.{}.pre_feedforward_layernorm",
    "down_norm": "layers.{}.post_feedforward_layernorm",
}
_QKV = ("query", "key", "value")
_GPT2 = {
    "embedding": "wte",
    "positions": "wpe",
    "attention_norm": "h.{}.ln_1",
    **dict.fromkeys(_QKV, "h.{}.attn.c_attn"),
    "mix": "h.{}.attn.c_proj",
    "mlp_norm": "h.{}.ln_2",
    "up": "h.{}.mlp.c_fc",
    "down": "h.{}.mlp.c_proj",
    "final_norm": "ln_f",
}


@dataclass(frozen=True, kw_only=True)
class Family:
    parts: Mapping[str, str] = field(default_factory=lambda: _LLAMA)
    prefixes: tuple[str, ...] = ("model.",)
    """What may stand before every name in `parts`."""
    defaults: Config = field(default_factory=dict)
    """What transformers assumes where a config is silent."""
    config_names: Mapping[str, str] = field(default_factory=dict)
    """Llama's name for a setting, and this family's."""
    norm: Literal["rms", "rms around one", "layer"] = "rms"
    scaled_embedding: bool = False
    transposed: bool = False
    """Whether projections are stored as [inputs, outputs]."""
    slides: Callable[[Config, int], bool] = lambda config, layer: False
    """Whether a layer sees only a sliding window, where the config lists no layer types."""
    normalized_head: Callable[[Config], bool] = lambda config: False
    uses_alibi: Callable[[Config], bool] = lambda config: False


def _qwen(parts: Mapping[str, str], **defaults: Any) -> Family:
    return Family(
        parts=parts,
        defaults={"sliding_window": 4096, "max_window_layers": 28, **defaults},
        slides=lambda config, layer: bool(config.get("use_sliding_window")) and layer >= config["max_window_layers"],
    )


def _gemma(parts: Mapping[str, str], **defaults: Any) -> Family:
    shared = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    shared |= {"sliding_window": 4096, "tie_word_embeddings": True}
    return Family(
        parts=parts,
        prefixes=("model.", "language_model.model.", "model.language_model."),
        defaults={"hidden_act": "gelu_pytorch_tanh", **shared, **defaults},
        config_names={"hidden_act": "hidden_activation"},
        norm="rms around one",
        scaled_embedding=True,
        slides=lambda config, layer: (layer + 1) % config["sliding_window_pattern"] > 0,
    )


_GEMMA3 = _gemma(
    _LLAMA | _OUTPUT_NORMS | _QK_NORMS,
    vocab_size=262_208,
    max_position_embeddings=131_072,
    sliding_window_pattern=6,
    rope_theta=1_000_000,
    rope_local_base_freq=10_000,
)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(defaults={"sliding_window": 4096, "num_key_value_heads": 8}, slides=lambda config, layer: True),
    "qwen2": _qwen(_LLAMA),
    "qwen3": _qwen(_LLAMA | _QK_NORMS, head_dim=128),
    "phi3": Family(
        parts=_LLAMA
        | dict.fromkeys(_QKV, "layers.{}.self_attn.qkv_proj")
        | dict.fromkeys(("gate", "up"), "layers.{}.mlp.gate_up_proj"),
        defaults={"rms_norm_eps": 1e-5},
        slides=lambda config, layer: True,
    ),
    "gemma2": _gemma(
        _LLAMA | _OUTPUT_NORMS, sliding_window_pattern=2, attn_logit_softcapping=50, final_logit_softcapping=30
    ),
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,
    # One model type covers four models, and the difference is in their remote code. Baichuan 2 has the larger
    # vocabulary. The 13B, which has ALiBi, has a width of 5120 and no RoPE window.
    "baichuan": Family(
        parts=_LLAMA | dict.fromkeys(_QKV, "layers.{}.self_attn.W_pack"),
        normalized_head=lambda config: config["vocab_size"] >= 125_696,
        uses_alibi=lambda config: config.get("hidden_size") == 5120 or "max_position_embeddings" not in config,
    ),
    "gpt2": Family(
        parts=_GPT2,
        prefixes=("transformer.", ""),
        defaults={"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
        config_names={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
            "hidden_act": "activation_function",
            "rms_norm_eps": "layer_norm_epsilon",
        },
        norm="layer",
        transposed=True,
    ),
}
