"""The names that GGUF files give to each part. Parts of a layer that share a name are stacked in one tensor."""

from tokenseam.model.part_names import QKV, STATE_QKV


def in_block(**names: str) -> dict[str, str]:
    return {part: f"blk.{{}}.{name}" for part, name in names.items()}


def stacked(name: str, *parts: str) -> dict[str, str]:
    return in_block(**dict.fromkeys(parts, name))


def mlp(kind: str = "", suffix: str = "") -> dict[str, str]:
    return in_block(**{f"{kind}{name}": f"ffn_{name}{suffix}" for name in ("gate", "up", "down")})


USUAL = (
    {"embedding": "token_embd", "positions": "position_embd", "final_norm": "output_norm"}
    | in_block(attention_norm="attn_norm", query="attn_q", query_gate="attn_q", key="attn_k", value="attn_v")
    | in_block(query_norm="attn_q_norm", key_norm="attn_k_norm", sinks="attn_sinks", mix="attn_output")
    | in_block(mix_norm="post_attention_norm", mlp_norm="ffn_norm", down_norm="post_ffw_norm")
    | mlp()
    | mlp("expert_", "_exps")
    | mlp("shared_", "_shexp")
    | in_block(router="ffn_gate_inp", choice_bias="exp_probs_b.bias", shared_weight="ffn_gate_inp_shexp")
    | in_block(to_latent="ffn_latent_down", from_latent="ffn_latent_up")
    | stacked("ssm_in", *STATE_QKV, "state_gate", "time_step")
    | stacked("ssm_conv1d", "query_conv", "key_conv", "value_conv")
    | in_block(time_step_bias="ssm_dt.bias", log_decay="ssm_a", skip="ssm_d")
    | in_block(state_norm="ssm_norm", state_mix="ssm_out")
)
NORM_AFTER_ATTENTION = in_block(mlp_norm="post_attention_norm")
GEMMA4 = (
    {"value_norm": "", "layer_embedding": "per_layer_token_embd"}
    | {"layer_projection": "per_layer_model_proj", "layer_projection_norm": "per_layer_proj_norm"}
    | in_block(layer_gate="inp_gate", layer_mix="proj", layer_mix_norm="post_norm", layer_scale="layer_output_scale")
    | in_block(router_norm="ffn_gate_inp.scale", expert_gains="ffn_down_exps.scale", experts_norm="pre_ffw_norm_2")
    | in_block(shared_output_norm="post_ffw_norm_1", experts_output_norm="post_ffw_norm_2")
    | mlp("shared_")
)
_DELTA_NET = NORM_AFTER_ATTENTION | stacked("attn_qkv", *STATE_QKV) | in_block(state_gate="attn_gate")
QWEN3_5 = _DELTA_NET | in_block(write_rate="ssm_beta", time_step="ssm_alpha")
QWEN3_NEXT = _DELTA_NET | stacked("ssm_ba", "write_rate", "time_step")
LFM2 = (
    {"final_norm": "token_embd_norm"}
    | stacked("shortconv.in_proj", "input_gate", "state_gate", "state_value")
    | in_block(value_conv="shortconv.conv", state_mix="shortconv.out_proj")
)

# Some files have these stacks, and others their parts.
FUSED_QKV = stacked("attn_qkv", *QKV)
FUSED_EXPERTS = stacked("ffn_gate_up_exps", "expert_gate", "expert_up")
QWEN3_5_FUSED = (
    stacked("attn_qkv_gate", *STATE_QKV, "state_gate"),
    stacked("ssm_beta_alpha", "write_rate", "time_step"),
)
QWEN3_NEXT_FUSED = stacked("ssm_in", *STATE_QKV, "state_gate")
