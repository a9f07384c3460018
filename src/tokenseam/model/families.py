"""How each supported family of models differs from Llama. A new family is one more row of FAMILIES."""

from dataclasses import replace
from typing import Any

from tokenseam.checkpoint.settings import number
from tokenseam.model import family_rules as rules
from tokenseam.model import part_names as names
from tokenseam.model.family import Config, Family, Names

WRAPPERS = {"mistral3": True, "gemma3": True, "gemma4": True, "lfm2_vl": True, "qwen3_5": False, "qwen3_5_moe": False}
"""Models with an image encoder whose `text_config` names the family, and whether they tie the head by default."""

_ALWAYS_SLIDES = rules.sliding_if(lambda config, layer: True)
_SLIDES_IN_TURNS = rules.sliding_if(lambda config, layer: not rules.is_last_of(config, "sliding_window_pattern", layer))
_FUSED_EXPERTS = names.fused_experts("mlp.experts.")
_EXPERT_COUNT = {"num_local_experts": "num_experts", "n_routed_experts": "num_experts"}
_SIGMOID_ROUTER = {"routed_scaling_factor": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
_GRANITE = dict.fromkeys(("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"), 1)
_MISTRAL = {"num_key_value_heads": 8, "sliding_window": None, "rms_norm_eps": 1e-5}


def _experts(count: int | None, chosen: int | None, **defaults: Any) -> Config:
    return {"num_experts": count, "num_experts_per_tok": chosen, **defaults}


def _qwen(parts: Names, **defaults: Any) -> Family:
    shared = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28, "layer_types": None}
    return Family(
        parts=parts,
        defaults=shared | defaults,
        layer_type=rules.sliding_if(
            lambda config, layer: config["use_sliding_window"] and layer >= config["max_window_layers"]
        ),
    )


def _gemma(parts: Names, **defaults: Any) -> Family:
    shared: Config = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
    shared |= {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True, "final_logit_softcapping": None}
    return Family(
        parts=parts,
        norm="rms around one",
        defaults=shared | {"layer_types": None} | defaults,
        config_names={"hidden_activation": "hidden_act", "hidden_act": ""},
        derived=rules.scaled_embedding,
        layer_type=_SLIDES_IN_TURNS,
    )


def _delta_net(parts: Names, **defaults: Any) -> Family:
    shared: Config = {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4, "layer_types": None}
    shared |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    return Family(
        parts=parts,
        other_parts=_FUSED_EXPERTS,
        runs={"query": lambda layer: layer.mixer.heads},
        norm="rms around one",
        defaults=shared | {"linear_key_head_dim": 128, "linear_value_head_dim": 128} | defaults,
        config_names={"shared_expert_intermediate_size": "shared_intermediate_size"},
        layer_types=("full_attention", "linear_attention"),
        layer_type=lambda config, layer: (
            "full_attention" if rules.is_last_of(config, "full_attention_interval", layer) else "linear_attention"
        ),
        recurrence="delta net",
    )


_GEMMA3 = replace(
    _gemma(
        names.GEMMA | names.QK_NORMS,
        vocab_size=262_208,
        max_position_embeddings=131_072,
        query_pre_attn_scalar=256,
        sliding_window_pattern=6,
        rope_theta=1_000_000,
        rope_local_base_freq=10_000,
    ),
    has_rope_for_each_layer_type=True,
)
_GEMMA4 = replace(
    _gemma(
        names.GEMMA4,
        **_experts(None, None, enable_moe_block=False, moe_intermediate_size=None),
        sliding_window=512,
        hidden_size_per_layer_input=256,
        vocab_size_per_layer_input=262_144,
        per_layer_config=None,
        global_head_dim=512,
        num_global_key_value_heads=None,
        attention_k_eq_v=False,
        num_kv_shared_layers=0,
        use_double_wide_mlp=False,
        rope_parameters={
            "sliding_attention": {"rope_theta": 10_000},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000},
        },
    ),
    norm="rms",
    has_rope_for_each_layer_type=True,
    config_names={"hidden_activation": "hidden_act", "hidden_act": "", "top_k_experts": "num_experts_per_tok"},
    derived=rules.gemma4,
    layer_type=rules.sliding_if(rules.gemma4_slides),
    layer_settings=rules.gemma4_layer,
)
_QWEN_EXPERTS = {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_intermediate_size": 512}
_QWEN3_5 = _delta_net(names.QWEN3_5, num_key_value_heads=4)
_QWEN3_5_MOE = replace(
    _delta_net(names.QWEN3_5, **_experts(256, 8, **_QWEN_EXPERTS)), derived=lambda config: {"has_experts": True}
)

FAMILIES = {
    "llama": Family(parts=names.LLAMA),
    "mistral": Family(
        parts=names.LLAMA,
        defaults={"sliding_window": 4096, "num_key_value_heads": 8, "layer_types": None},
        layer_type=_ALWAYS_SLIDES,
    ),
    "ministral3": Family(
        parts=names.LLAMA,
        defaults=_MISTRAL | {"head_dim": 128},
        derived=lambda config: {"scales_queries": True},
        layer_type=_ALWAYS_SLIDES,
    ),
    "qwen2": _qwen(names.LLAMA, attention_bias=True),
    "qwen3": _qwen(names.LLAMA | names.QK_NORMS, head_dim=128),
    "phi3": Family(
        parts=names.LLAMA
        | names.stacked("self_attn.qkv_proj", *names.QKV)
        | names.stacked("mlp.gate_up_proj", "gate", "up"),
        defaults={"rms_norm_eps": 1e-5, "sliding_window": None, "partial_rotary_factor": 1}
        | {"original_max_position_embeddings": 4096},
        layer_type=_ALWAYS_SLIDES,
    ),
    "gemma2": _gemma(
        names.GEMMA,
        query_pre_attn_scalar=256,
        sliding_window_pattern=2,
        attn_logit_softcapping=50,
        final_logit_softcapping=30,
    ),
    **dict.fromkeys(("gemma3_text", "gemma3"), _GEMMA3),
    **dict.fromkeys(("gemma4_text", "gemma4"), _GEMMA4),
    "smollm3": Family(
        parts=names.LLAMA,
        defaults={"num_key_value_heads": 4, "rope_theta": 2_000_000, "tie_word_embeddings": True}
        | {"no_rope_layers": None, "no_rope_layer_interval": 4}
        | {"use_sliding_window": False, "sliding_window": None, "layer_types": None},
        layer_type=rules.sliding_if(
            lambda config, layer: config["use_sliding_window"] and not rules.smollm3_has_rope(config, layer)
        ),
        layer_settings=lambda config, types, layer: {"has_rope": rules.smollm3_has_rope(config, layer)},
    ),
    "olmo3": Family(
        parts=names.without(names.LLAMA, *names.INPUT_NORMS) | names.OUTPUT_NORMS | names.QK_NORMS,
        norm_width="row",
        defaults={"rms_norm_eps": 1e-5, "rope_theta": 500_000, "sliding_window": 4096, "layer_types": None},
        derived=lambda config: {"sliding_window_pattern": 4, "rope_local_base_freq": 500_000},
        has_rope_for_each_layer_type=True,
        layer_type=_SLIDES_IN_TURNS,
    ),
    "granite": Family(parts=names.LLAMA, defaults=_GRANITE),
    "baichuan": Family(
        parts=names.LLAMA | names.stacked("self_attn.W_pack", *names.QKV),
        derived=rules.baichuan,
    ),
    "gpt2": Family(
        parts=names.GPT2,
        prefixes=("transformer.", ""),
        transposed=(*names.QKV, "mix", "up", "down"),
        norm="layer",
        defaults={"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
        | {"attention_bias": True, "mlp_bias": True},
        config_names=dict.fromkeys(("intermediate_size", "hidden_act", "rms_norm_eps"), "")
        | {"n_embd": "hidden_size", "n_inner": "intermediate_size", "n_layer": "num_hidden_layers"}
        | {"n_head": "num_attention_heads", "n_positions": "max_position_embeddings"}
        | {"activation_function": "hidden_act", "layer_norm_epsilon": "rms_norm_eps"},
        derived=lambda config: {"has_rope": False},
    ),
    "mixtral": Family(
        parts=names.LLAMA
        | names.under("block_sparse_moe.", router="gate")
        | names.mlp("block_sparse_moe.experts.{}.", "expert_", "w1", "w3", "w2"),
        other_parts=names.EXPERTS | _FUSED_EXPERTS,
        defaults=_MISTRAL | _experts(8, 2, rope_theta=1_000_000),
        config_names=_EXPERT_COUNT,
        derived=lambda config: {"has_experts": True},
        layer_type=_ALWAYS_SLIDES,
    ),
    "qwen3_moe": Family(
        parts=names.LLAMA | names.QK_NORMS | names.EXPERTS,
        other_parts=_FUSED_EXPERTS,
        defaults=_experts(128, 8, moe_intermediate_size=768, norm_topk_prob=False, decoder_sparse_step=1)
        | {"mlp_only_layers": None, "num_key_value_heads": 4, "use_sliding_window": False, "sliding_window": 4096},
        config_names=_EXPERT_COUNT,
        layer_type=rules.sliding_if(lambda config, layer: config["use_sliding_window"]),
        layer_settings=rules.qwen_experts,
    ),
    "glm4_moe": Family(
        parts=names.LLAMA
        | names.QK_NORMS
        | names.EXPERTS
        | names.mlp("mlp.shared_experts.", "shared_")
        | names.under("mlp.", choice_bias="gate.e_score_correction_bias"),
        other_parts=_FUSED_EXPERTS,
        defaults=_experts(128, 8, moe_intermediate_size=1408, n_shared_experts=1, first_k_dense_replace=1)
        | _SIGMOID_ROUTER
        | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "use_qk_norm": False}
        | {"num_nextn_predict_layers": 1},
        config_names=_EXPERT_COUNT,
        derived=rules.glm4_moe,
        layer_settings=lambda config, types, layer: {"has_experts": layer >= number(config, "first_k_dense_replace")},
    ),
    "gpt_oss": Family(
        parts=names.LLAMA | _FUSED_EXPERTS | names.under("", router="mlp.router", sinks="self_attn.sinks"),
        runs={"expert_gate": lambda layer: layer.mlp.each.size},
        transposed=tuple(_FUSED_EXPERTS),
        defaults=_experts(128, 4, swiglu_alpha=1.702, swiglu_limit=7, sliding_window=128, layer_types=None)
        | {"head_dim": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 150_000}
        | {"attention_bias": True}
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            }
        },
        config_names=_EXPERT_COUNT,
        derived=lambda config: {"has_experts": True, "sliding_window_pattern": 2},
        layer_type=_SLIDES_IN_TURNS,
    ),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5"), _QWEN3_5),
    **dict.fromkeys(("qwen3_5_moe_text", "qwen3_5_moe"), _QWEN3_5_MOE),
    "qwen3_next": replace(
        _delta_net(
            names.QWEN3_NEXT,
            **_experts(512, 10, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=None, **_QWEN_EXPERTS),
        ),
        runs={"query": lambda layer: layer.mixer.heads}
        | dict.fromkeys(("state_query", "write_rate"), lambda layer: layer.mixer.key_heads),
        layer_settings=rules.qwen_experts,
    ),
    "lfm2": Family(
        parts=names.LFM2,
        defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1_000_000, "tie_word_embeddings": True}
        | {"intermediate_size": 12_288, "conv_L_cache": 3, "full_attn_idxs": None, "layer_types": None}
        | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256}
        | {"conv_bias": False},
        config_names={"rms_norm_eps": "", "norm_eps": "rms_norm_eps"}
        | {"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"},
        derived=rules.lfm2,
        layer_types=("full_attention", "conv"),
        layer_type=rules.lfm2_layer_type,
        recurrence="short convolution",
    ),
    "granitemoehybrid": Family(
        parts=names.GRANITE_HYBRID,
        other_parts=names.fused_experts("block_sparse_moe.experts.")
        | names.under("block_sparse_moe.", router="router"),
        defaults=_GRANITE
        | _experts(8, 2, shared_intermediate_size=1024, position_embedding_type=None, layer_types=None)
        | {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2}
        | {"time_step_limit": None, "mamba_conv_bias": True, "mamba_proj_bias": False},
        config_names=_EXPERT_COUNT | {"layers_block_type": "layer_types"},
        derived=rules.granite_hybrid,
        layer_types=("full_attention", "linear_attention"),
        layer_type=lambda config, layer: "linear_attention",
        recurrence="mamba",
    ),
    "nemotron_h": Family(
        parts=names.NEMOTRON_H,
        other_parts=names.under("mixer.experts.", expert_up="up_proj", expert_down="down_proj"),
        prefixes=("backbone.", "model."),
        defaults=_experts(8, 2, moe_intermediate_size=7688, shared_intermediate_size=7688, moe_latent_size=None)
        | _SIGMOID_ROUTER
        | {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "hidden_act": "relu2"}
        | {"mamba_n_heads": 128, "mamba_n_groups": 8, "mamba_d_state": 128, "mamba_d_conv": 4, "mamba_d_head": 64}
        | {"mamba_hidden_act": "silu", "time_step_limit": None, "hybrid_override_pattern": "ME*-", "layer_types": None}
        | {"mamba_conv_bias": True, "mamba_proj_bias": False},
        config_names=dict.fromkeys(("rms_norm_eps", "hidden_act", "mamba_proj_bias"), "")
        | _EXPERT_COUNT
        | {"layers_block_type": "layer_types", "layer_norm_epsilon": "rms_norm_eps", "mlp_hidden_act": "hidden_act"}
        | {"mamba_num_heads": "mamba_n_heads", "n_groups": "mamba_n_groups", "ssm_state_size": "mamba_d_state"}
        | {"conv_kernel": "mamba_d_conv", "mamba_head_dim": "mamba_d_head", "mamba_dt_limit": "time_step_limit"}
        | {"moe_shared_expert_intermediate_size": "shared_intermediate_size"}
        | {"use_conv_bias": "mamba_conv_bias", "use_bias": "mamba_proj_bias"}
        | {name: name for name in ("mamba_n_groups", "mamba_d_conv", "mamba_conv_bias")},
        derived=rules.nemotron_h,
        layer_types=("full_attention", "linear_attention", "mlp", "moe"),
        recurrence="mamba",
    ),
}
