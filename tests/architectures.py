"""Tiny random checkpoints of the families in `FAMILIES`, and their logits here and in transformers."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tokenseam.checkpoint.lora import open_model
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.loading import load_runtime

SHAPE = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Well beyond every sliding window and RoPE threshold below, and over several cache blocks.
IDS = np.random.default_rng(0).integers(0, 97, 120).tolist()
TRAINED = {"original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 2.0, 4.0, 8.0]}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 40}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA3 = GEMMA | {"layer_types": ["sliding_attention", "full_attention"], "rope_parameters": GEMMA3_ROPE}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
YARN = {"rope_type": "yarn", "factor": 8.0, **TRAINED}
MINISTRAL3_ROPE = YARN | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.4}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2.0}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "hidden_act": "gelu"}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "llama with dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen2 with yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "phi3": ("phi3", {"sliding_window": 47}),
    "phi3 with longrope": ("phi3", {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}, **TRAINED}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gpt2": ("gpt2", {"n_inner": 96}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 30}),
    "olmo3": ("olmo3", {"num_hidden_layers": 4, "sliding_window": 30, "rope_scaling": YARN}),
    "granite": ("granite", GRANITE),
    "ministral3": ("ministral3", {"head_dim": 32, "rope_parameters": MINISTRAL3_ROPE}),
}
GEMMA4 = {"head_dim": 16, "global_head_dim": 48, "sliding_window": 40, "vocab_size_per_layer_input": 97}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
SIGMOID_EXPERTS = {"n_routed_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
SIGMOID_EXPERTS |= {"routed_scaling_factor": 2.5}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "head_dim": 32}
DELTA_NET |= {"linear_key_head_dim": 12, "linear_value_head_dim": 40}
GRANITE_HYBRID = GRANITE | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 48}
GRANITE_HYBRID |= {"mamba_n_heads": 8, "mamba_d_state": 10, "mamba_chunk_size": 16}
NEMOTRON_H = {"mamba_num_heads": 6, "mamba_head_dim": 12, "n_groups": 3, "ssm_state_size": 10, "chunk_size": 16}
NEMOTRON_H |= {"head_dim": 32, "moe_shared_expert_intermediate_size": 24, **SIGMOID_EXPERTS}
# These have layers that only the native runtime has operations for.
NATIVE_MODELS = {
    "gemma4 with inputs for each layer": (
        "gemma4_text",
        GEMMA4 | {"hidden_size_per_layer_input": 12, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 40}
        | {"final_logit_softcapping": 3.0},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "glm4_moe": ("glm4_moe", SIGMOID_EXPERTS | {"num_hidden_layers": 3, "use_qk_norm": True, "attention_bias": True}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 6, "head_dim": 32, "sliding_window": 20, "swiglu_limit": 1.5}),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 24}),
    "qwen3_next": ("qwen3_next", DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 24}),
    "lfm2": ("lfm2", {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 32}),
    "lfm2 with biases": ("lfm2", {"full_attn_idxs": [0], "conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "granitemoehybrid": ("granitemoehybrid", GRANITE_HYBRID | {"num_local_experts": 5}),
    "granitemoehybrid without experts": (
        "granitemoehybrid",
        GRANITE_HYBRID | {"num_local_experts": 0, "position_embedding_type": "rope", "time_step_limit": [1.0, 1.5]},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON_H | {"hybrid_override_pattern": "M-*EME"}),
    "nemotron_h with a latent": ("nemotron_h", NEMOTRON_H | {"hybrid_override_pattern": "ME*", "moe_latent_size": 24}),
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
# Each wrapper, the model in it, and its own settings.
WRAPPERS = {
    "mistral3": ("ministral3", {"vision_config": _VISION | {"model_type": "pixtral", "image_size": 28}}),
    "gemma3": ("gemma3", {"vision_config": _VISION | {"image_size": 32}, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4 with inputs for each layer",
        {"vision_config": _VISION | {"num_key_value_heads": 2, "position_embedding_size": 4}, "audio_config": _AUDIO},
    ),
    "lfm2_vl": ("lfm2", {"vision_config": _VISION, "projector_hidden_size": 16}),
    "qwen3_5": ("qwen3_5", {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": _QWEN_VISION}),
}
TORCH_WRAPPERS = {
    "qwen3_vl": ("qwen3", {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}}),
    "llava": ("llama", {"vision_config": _VISION | {"model_type": "clip_vision_model", "image_size": 32}}),
}


def save_random(folder, name, dtype=torch.float32, save=None, **overrides):
    kind, settings = _settings(name, overrides)
    return _save(folder, transformers.AutoModelForCausalLM, kind, settings, dtype, save)


def save_wrapped(folder, wrapper, save=None, **overrides):
    name, own = (WRAPPERS | TORCH_WRAPPERS)[wrapper]
    kind, text = _settings(name, {"pad_token_id": 0} | overrides)
    text["model_type"] = "qwen3_vl_text" if wrapper == "qwen3_vl" else kind
    settings = json.loads(json.dumps(own)) | {"text_config": text}
    return _save(folder, transformers.AutoModelForMultimodalLM, wrapper, settings, torch.float32, save)


def _settings(name, overrides):
    kind, options = (MODELS | NATIVE_MODELS)[name]
    settings = json.loads(json.dumps(SHAPE | options | overrides))
    if kind == "gpt2":
        del settings["num_key_value_heads"], settings["intermediate_size"]
    return kind, settings


def _save(folder, auto_class, kind, settings, dtype, save):
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.for_model(kind, **settings), attn_implementation="eager")
    learned = [tensor for name, tensor in model.named_buffers() if name.endswith(("layer_scalar", "correction_bias"))]
    for tensor in (*model.parameters(), *learned):
        # A fresh model's norms and biases are neutral, and would hide a mistake.
        tensor.data += 0.15 * torch.randn_like(tensor)
    model.to(dtype).save_pretrained(folder, **(save or {}))
    return reference(folder, auto_class)


def reference(folder, auto_class=transformers.AutoModelForCausalLM, **options):
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)


def edit_weights(folder, change):
    """Through another file, since a model may still have the old one mapped."""
    save_file(change(load_file(folder / "model.safetensors")), folder / "other", {"format": "pt"})
    (folder / "other").replace(folder / "model.safetensors")


def save_in_mxfp4(folder):
    """A gpt-oss whose experts are stored as published, with random levels."""
    save_random(folder, "gpt_oss")

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(121, 125, (experts, outputs, inputs // 32), dtype=torch.uint8)
        return tensors

    edit_weights(folder, quantize)
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return reference(folder).float()


def quantize_to_fp8(folder, block=None):
    """With one scale for each matrix, as Ministral 3 is published, or one for each block, as Qwen's models are."""

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight") and "vision" not in name]:
            (height, width), (down, across) = tensors[name].shape, block or tensors[name].shape
            blocks = tensors[name].view(height // down, down, width // across, across)
            scales = (blocks.abs().amax((1, 3), keepdim=True) / 440).bfloat16()
            tensors[name] = (blocks / scales).view(height, width).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous() if block else scales.squeeze()
            if not block:
                tensors[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.1).bfloat16()
        return tensors

    edit_weights(folder, quantize)
    scheme = {"activation_scheme": "dynamic" if block else "static", "weight_block_size": block}
    edit_config(folder, quantization_config={"quant_method": "fp8", **scheme})


def expected_logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def load(folder, **options):
    return load_runtime(open_model(folder), **{"dtype": "float32", "cache_size": 0.01} | options).runtime


def our_logits(runtime, ids=IDS):
    """In uneven chunks and single steps, each on a fork, and beside an unrelated sequence."""
    cache, other, rows = runtime.new_cache(), runtime.new_cache(), []
    for end in sorted({min(end, len(ids)) for end in (50, 51, 52, 100, 101, 119, 120)}):
        new = ids[cache.length : end]
        cache = runtime.fork(cache, cache.length)
        assert runtime.reserve(cache, end)
        assert runtime.reserve(other, other.length + 2)
        rows.append(runtime.forward([Chunk(other, [3, 4], 1), Chunk(cache, new, len(new))])[1].logits.copy())
    return np.concatenate(rows)


def assert_close(ours, expected):
    assert expected.std() > 0.1
    assert np.abs(ours - expected).max() < 0.001


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if key not in drop}))
