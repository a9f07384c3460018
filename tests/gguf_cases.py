"""Tiny random checkpoints of each family, with only such settings as a GGUF file keeps."""

from unittest.mock import patch

import numpy as np
import torch
from architectures import IDS, TRAINED, edit_config, load, our_logits, save_random
from byte_model import BOS, END, SIZE, write_byte_model
from safetensors.numpy import load_file, save_file

from tokenseam.runtimes.native.matrices import Packer

# A file does not keep Gemma's attention scale, nor which layers slide where that is the family's usual pattern.
GEMMA2 = {"query_pre_attn_scalar": 32}
GEMMA3 = GEMMA2 | {"num_hidden_layers": 7, "layer_types": None}
AS_27B = {"query_pre_attn_scalar": 16}
BAICHUAN = {"num_hidden_layers": 32, "num_key_value_heads": 4, "tie_word_embeddings": False}
YARN = {"rope_type": "yarn", "factor": 8.0, "beta_fast": 2.0, "beta_slow": 0.1, **TRAINED}
GEMMA4 = {"vocab_size_per_layer_input": SIZE}
TRUNCATED = {"rope_type": "yarn", "factor": 8.0, "truncate": True, **TRAINED}
CAP = {"final_logit_softcapping": 30.0}
GPT_OSS = {"swiglu_limit": 7.0, "intermediate_size": 64}
# llama.cpp needs keys and values of one size in a delta net.
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
MAMBA = {"mamba_n_heads": 2, "mamba_d_state": 16}
NO_MAMBA = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 48}
NEMOTRON_H = {"mamba_head_dim": 32, "ssm_state_size": 16, "num_nextn_predict_layers": 0}
# Each is a row of `architectures.MODELS` or `NATIVE_MODELS`, and changes to its config.
CASES = {
    "llama": ("llama", {}),
    "llama with biases": ("llama with biases", {"hidden_act": "silu"}),
    "llama with linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama 3": ("llama 3", {}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "qwen2 with yarn": ("qwen2 with yarn", {}),
    "qwen2 with its own yarn band": ("qwen2 with yarn", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {}),
    "phi3": ("phi3", {}),
    "phi3 with longrope": ("phi3 with longrope", {}),
    "gemma2": ("gemma2", GEMMA2),
    "gemma2 27b": ("gemma2", AS_27B | {"num_hidden_layers": 46}),
    "gemma3": ("gemma3", GEMMA3),
    "gemma3 27b": ("gemma3", GEMMA3 | AS_27B | {"num_hidden_layers": 62}),
    "baichuan": ("llama", BAICHUAN),
    "gpt2": ("gpt2", {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False}),
    "olmo3": ("olmo3", {}),
    "granite": ("granite", {}),
    "ministral3": ("ministral3", {}),
    "gemma4 with inputs for each layer": ("gemma4 with inputs for each layer", GEMMA4 | CAP),
    "gemma4 without a cap": ("gemma4 with inputs for each layer", GEMMA4),
    "gemma4 with experts": ("gemma4 with experts", GEMMA4),
    "mixtral": ("mixtral", {}),
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    "glm4_moe": ("glm4_moe", {"num_nextn_predict_layers": 0, "head_dim": 16}),
    "gpt_oss": ("gpt_oss", GPT_OSS | {"rope_parameters": TRUNCATED}),
    "gpt_oss in mxfp4": ("gpt_oss", GPT_OSS),
    "qwen3_5": ("qwen3_5", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe", DELTA_NET),
    "qwen3_next": ("qwen3_next", DELTA_NET),
    "lfm2": ("lfm2", {}),
    "granitemoehybrid": ("granitemoehybrid", MAMBA),
    "granitemoehybrid without experts": ("granitemoehybrid", MAMBA | NO_EXPERTS),
    "granitemoehybrid without mamba": ("granitemoehybrid", MAMBA | NO_MAMBA),
    "granitemoehybrid with neither": ("granitemoehybrid", MAMBA | NO_MAMBA | NO_EXPERTS),
    "nemotron_h": ("nemotron_h", NEMOTRON_H | {"hybrid_override_pattern": "M-*-M"}),
    "nemotron_h with experts": ("nemotron_h", NEMOTRON_H | {"hybrid_override_pattern": "ME*EM"}),
    "nemotron_h with a latent": ("nemotron_h with a latent", NEMOTRON_H),
}
_FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save(folder, case, **changes):
    name, settings = CASES[case]
    settings = {"vocab_size": SIZE, "bos_token_id": BOS, "eos_token_id": END} | settings | changes
    (write_byte_model(folder) / "config.json").unlink()
    model = save_random(folder, name, **settings)
    if case == "baichuan":
        edit_config(folder, model_type="baichuan")
    if case.endswith("mxfp4"):
        _give_mxfp4_experts(folder, model)
    return model


def native_logits(file, ids=IDS, **options):
    """In float32 throughout, where the runtime would round rows to 8 bits. It is for block types with no offset."""
    with patch("tokenseam.runtimes.native.runtime.Packer", lambda *arguments: Packer(*arguments[:2], "float32")):
        return our_logits(load(file, backend="native", cache_size=0.1, **options), ids)


def _give_mxfp4_experts(folder, model):
    """The folder gets random blocks, as gpt-oss is published, and the model their values."""
    tensors, draw = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for name, tensor in model.named_parameters():
        if name.endswith("_proj"):
            experts, width, rows = tensors.pop(name).shape
            levels = draw.integers(0, 16, (experts, rows, width // 32, 32), np.uint8)
            exponents = draw.integers(121, 124, levels.shape[:-1], np.uint8)
            tensors |= {f"{name}_blocks": levels[..., ::2] | levels[..., 1::2] << 4, f"{name}_scales": exponents}
            values = np.ldexp(_FP4[levels], exponents[..., np.newaxis].astype(int) - 127)
            tensor.data = torch.from_numpy(values.reshape(experts, rows, width)).transpose(1, 2).contiguous()
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
