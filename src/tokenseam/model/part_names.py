"""The names that transformers' files give to each part, in groups that families combine."""

QKV = ("query", "key", "value")
STATE_QKV = ("state_query", "state_key", "state_value")


def under(prefix: str, **names: str) -> dict[str, str]:
    return {part: f"layers.{{}}.{prefix}{name}" for part, name in names.items()}


def stacked(name: str, *parts: str) -> dict[str, str]:
    return dict.fromkeys(parts, f"layers.{{}}.{name}")


def mlp(
    prefix: str, kind: str = "", gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> dict[str, str]:
    return under(prefix, **{f"{kind}gate": gate, f"{kind}up": up, f"{kind}down": down})


def without(names: dict[str, str], *parts: str) -> dict[str, str]:
    return {part: name for part, name in names.items() if part not in parts}


def attention(prefix: str) -> dict[str, str]:
    return under(prefix, query="q_proj", key="k_proj", value="v_proj", mix="o_proj")


def fused_experts(prefix: str) -> dict[str, str]:
    """One tensor holds all experts' matrices."""
    return mlp(prefix, "expert_", "gate_up_proj", "gate_up_proj")


def mamba(prefix: str) -> dict[str, str]:
    return (
        stacked(f"{prefix}in_proj", "state_gate", *reversed(STATE_QKV), "time_step")
        | stacked(f"{prefix}conv1d", "value_conv", "key_conv", "query_conv")
        | under(prefix, time_step_bias="dt_bias", log_decay="A_log", skip="D", state_norm="norm", state_mix="out_proj")
    )


ENDS = {"embedding": "embed_tokens", "final_norm": "norm"}
INPUT_NORMS = under("", attention_norm="input_layernorm", mlp_norm="post_attention_layernorm")
OUTPUT_NORMS = under("", mix_norm="post_attention_layernorm", down_norm="post_feedforward_layernorm")
QK_NORMS = under("self_attn.", query_norm="q_norm", key_norm="k_norm")
LLAMA = ENDS | INPUT_NORMS | attention("self_attn.") | mlp("mlp.")
GEMMA = LLAMA | OUTPUT_NORMS | under("", mlp_norm="pre_feedforward_layernorm")
EXPERTS = under("mlp.", router="gate") | mlp("mlp.experts.{}.", "expert_")
GPT2 = {
    "embedding": "wte",
    "positions": "wpe",
    "attention_norm": "h.{}.ln_1",
    **dict.fromkeys(QKV, "h.{}.attn.c_attn"),
    "mix": "h.{}.attn.c_proj",
    "mlp_norm": "h.{}.ln_2",
    "up": "h.{}.mlp.c_fc",
    "down": "h.{}.mlp.c_proj",
    "final_norm": "ln_f",
}
GEMMA4 = (
    GEMMA
    | QK_NORMS
    | {"value_norm": "", "layer_embedding": "embed_tokens_per_layer"}
    | {"layer_projection": "per_layer_model_projection", "layer_projection_norm": "per_layer_projection_norm"}
    | under("", layer_gate="per_layer_input_gate", layer_mix="per_layer_projection", layer_scale="layer_scalar")
    | under("", layer_mix_norm="post_per_layer_input_norm", experts_norm="pre_feedforward_layernorm_2")
    | under("post_feedforward_layernorm_", shared_output_norm="1", experts_output_norm="2")
    | under("router.", router="proj", router_norm="scale", expert_gains="per_expert_scale")
    | mlp("mlp.", "shared_")
    | fused_experts("experts.")
)
_DELTA_NET = (
    LLAMA
    | QK_NORMS
    | stacked("self_attn.q_proj", "query", "query_gate")
    | stacked("linear_attn.conv1d", "query_conv", "key_conv", "value_conv")
    | under("linear_attn.", time_step_bias="dt_bias", log_decay="A_log", state_norm="norm", state_mix="out_proj")
    | EXPERTS
    | mlp("mlp.shared_expert.", "shared_")
    | under("mlp.", shared_weight="shared_expert_gate")
)
QWEN3_5 = (
    _DELTA_NET
    | stacked("linear_attn.in_proj_qkv", *STATE_QKV)
    | under("linear_attn.in_proj_", state_gate="z", write_rate="b", time_step="a")
)
QWEN3_NEXT = (
    _DELTA_NET
    | stacked("linear_attn.in_proj_qkvz", *STATE_QKV, "state_gate")
    | stacked("linear_attn.in_proj_ba", "write_rate", "time_step")
)
LFM2 = (
    {"embedding": "embed_tokens", "final_norm": "embedding_norm"}
    | under("", attention_norm="operator_norm", mlp_norm="ffn_norm")
    | attention("self_attn.")
    | under("self_attn.", mix="out_proj", query_norm="q_layernorm", key_norm="k_layernorm")
    | stacked("conv.in_proj", "input_gate", "state_gate", "state_value")
    | under("conv.", value_conv="conv", state_mix="out_proj")
    | mlp("feed_forward.", "", "w1", "w3", "w2")
)
_GRANITE_MLP = "input_linear", "input_linear", "output_linear"
GRANITE_HYBRID = (
    LLAMA
    | mamba("mamba.")
    | mlp("shared_mlp.", "", *_GRANITE_MLP)
    | mlp("shared_mlp.", "shared_", *_GRANITE_MLP)
    | mlp("block_sparse_moe.", "expert_", *_GRANITE_MLP)
    | under("block_sparse_moe.", router="router.layer")
)
NEMOTRON_H = without(
    {"embedding": "embeddings", "final_norm": "norm_f"}
    | stacked("norm", "attention_norm", "mlp_norm")
    | attention("mixer.")
    | mamba("mixer.")
    | mlp("mixer.")
    | mlp("mixer.shared_experts.", "shared_")
    | mlp("mixer.experts.{}.", "expert_")
    | under("mixer.", router="gate", choice_bias="gate.e_score_correction_bias")
    | under("mixer.", to_latent="fc1_latent_proj", from_latent="fc2_latent_proj"),
    *("gate", "shared_gate", "expert_gate"),
)
