"""Writes tiny random models of the architectures that only transformers builds."""

import json

import torch
import transformers

SHAPE = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
KINDS = {
    "llama": {},
    "gemma2": {"head_dim": 16, "sliding_window": 11, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gpt_oss": {"head_dim": 16, "sliding_window": 11, "num_local_experts": 4, "num_experts_per_tok": 2},
    # Its window is in the mask alone.
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 11, "num_experts": 4, **EXPERTS},
    # Its keys and values differ in size.
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": 2},
    "gpt_neox": {},
    "phi3": {
        "original_max_position_embeddings": 32,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0] * 4},
    },
    # It scales queries by a position that it takes from the cache, and only beyond the first few tokens.
    "llama4_text": {
        "head_dim": 16,
        "intermediate_size_mlp": 48,
        "num_local_experts": 2,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 13,
        "floor_scale": 20,
    },
    "bloom": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "mamba": {"state_size": 4},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 11},
    "openai-gpt": {},
    "bert": {},
}


def save_random_model(folder, kind, **changes):
    defaults = transformers.AutoConfig.for_model(kind)
    settings = {name: value for name, value in SHAPE.items() if hasattr(defaults, name)} | KINDS[kind] | changes
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for tensor in model.parameters():
        # A fresh model's norms and biases are neutral, and would hide a mistake.
        tensor.data += 0.15 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return model
