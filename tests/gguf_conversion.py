"""The keys and tensors that llama.cpp's converter makes of a folder. `test_gguf_converter` holds them against it."""

import json
import math
import re

import numpy as np
from gguf import MODEL_ARCH_NAMES, GGMLQuantizationType, TensorNameMap
from safetensors.numpy import load_file

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "ministral3": "mistral3", "olmo3": "olmo2"}
_ARCHITECTURES |= {"gpt_oss": "gpt-oss", "granitemoehybrid": "granitehybrid", "nemotron_h": "nemotron_h"}
_GPT2_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
}
# Each key in GGUF, and the settings of a config that it comes from.
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_intermediate_size shared_expert_intermediate_size "
    "moe_shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "leading_dense_block_count": "first_k_dense_replace",
    "moe_latent_size": "moe_latent_size",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel mamba_d_conv linear_conv_kernel_dim",
    "ssm.state_size": "state_size ssm_state_size mamba_d_state linear_key_head_dim",
    "ssm.time_step_rank": "time_step_rank mamba_num_heads mamba_n_heads linear_num_value_heads",
    "ssm.group_count": "n_groups mamba_n_groups linear_num_key_heads",
}
_GRANITES = ("granite", "granitemoe", "granitehybrid")
_INTERLEAVED = ("llama", "baichuan", "smollm3", "mistral3", *_GRANITES, "nemotron_h", "nemotron_h_moe")
_DELTA_NETS = ("qwen35", "qwen35moe", "qwen3next")
# What gives a tensor a name that the `gguf` package knows.
_RENAMED = {
    r"dt_bias$": "dt_proj.bias",
    r"_(proj|correction)_bias$": r"_\1.bias",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"block_sparse_moe\.experts": "feed_forward.experts",
    r"backbone(.*)mixer\.experts": r"model\1mlp.experts",
    r"model\.(layers\.\d+\.feed_forward\.experts)": r"\1",
}
# Tensors that the package has no name for, or another than these families use.
_OWN_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "block_sparse_moe.input_linear.weight": "ffn_gate_up_exps.weight",
    "shared_mlp.input_linear.weight": "ffn_gate_up_shexp.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
    "mlp.experts.gate_up_proj.weight": "ffn_gate_up_exps.weight",
    "mlp.experts.gate_up_proj.bias": "ffn_gate_up_exps.bias",
    "mixer.dt_proj.bias": "ssm_dt.bias",
}


def convert(folder):
    """The architecture, its keys without its name before them, and the tensors in float32 or MXFP4."""
    config = json.loads((folder / "config.json").read_text())
    config |= {ours: config[theirs] for theirs, ours in _GPT2_NAMES.items() if theirs in config}
    family = _ARCHITECTURES.get(kind := config["model_type"], kind.removesuffix("_text").replace("_", ""))
    if kinds := config.get("layers_block_type"):
        config |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
        family += "_moe" * ("moe" in kinds)
    if family == "granitehybrid" and "linear_attention" not in config["layer_types"]:
        family = "granitemoe" if config["num_local_experts"] else "granite"
    tensors = _tensors(folder, config, family)
    keys = {"context_length": 1024, "attention.head_count": 0, "feed_forward_length": 0}
    keys |= {key: config[name] for key, names in _KEYS.items() for name in names.split() if config.get(name)}
    if family == "mamba":
        return family, keys | {"ssm.inner_size": config["intermediate_size"]}, tensors

    kinds = config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]
    kv_heads, down = (
        config.get("num_key_value_heads", config["num_attention_heads"]),
        tensors.get("blk.0.ffn_down.weight"),
    )
    attends = [kind in ("full_attention", "sliding_attention") or family in _DELTA_NETS for kind in kinds]
    keys |= {
        "feed_forward_length": config["intermediate_size"] if down is None else down.shape[1],
        "attention.head_count_kv": [kv_heads * each for each in attends],
        **dict.fromkeys(("attention.key_length", "attention.value_length"), _head_size(config)),
    }
    if family == "gpt2":
        keys["attention.layer_norm_epsilon"] = keys.pop("attention.layer_norm_rms_epsilon")
        return family, keys, tensors
    rope_keys, factors = _rope(config)
    keys |= rope_keys | _own_keys(config, family, kinds, keys)
    return family, keys, tensors | {f"{name}.weight": np.array(each, np.float32) for name, each in factors.items()}


def _head_size(config):
    """Of the layers that see everything, where Gemma 4's others have smaller heads."""
    own = next(iter((config.get("per_layer_config") or {}).values()), config)
    return own.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _own_keys(config, family, kinds, keys):
    """None leaves a key out."""
    own, layers = {}, range(len(kinds))
    if family in ("olmo2", "gemma4"):
        own["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    if family == "smollm3":
        own |= {"attention.rope_pattern": list(map(bool, config["no_rope_layers"])), "attention.sliding_window": None}
    if family == "gpt-oss":
        own["expert_feed_forward_length"] = config["intermediate_size"]
    if family in ("glm4moe", "nemotron_h_moe"):
        own |= {"expert_weights_norm": config["norm_topk_prob"], "expert_gating_func": 2}
    if family == "gemma4":
        settings = [config | config["per_layer_config"].get(str(layer), {}) for layer in layers]
        doubled = config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
        sizes = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
        own |= dict.fromkeys(sizes, config["head_dim"]) | {
            "attention.head_count_kv": [each["num_key_value_heads"] for each in settings],
            "feed_forward_length": [config["intermediate_size"] * (1 + (at >= len(kinds) - doubled)) for at in layers],
            "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        }
    if family in _DELTA_NETS:
        own["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        own["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
        own["rope.dimension_sections"] = None if family == "qwen3next" else [11, 11, 10, 0]
    if family == "granitehybrid":
        own |= {"ssm.inner_size": config["mamba_expand"] * config["hidden_size"], "rope.scaling.finetuned": False}
    if family.startswith("nemotron_h"):
        widths = {"mlp": config["intermediate_size"], "moe": config["moe_intermediate_size"]}
        own |= {key: None for key in keys if key.startswith("expert") and family == "nemotron_h"}
        own |= {"ssm.inner_size": config["mamba_num_heads"] * config["mamba_head_dim"], "rope.scaling.finetuned": False}
        own["feed_forward_length"] = [widths.get(kind, 0) for kind in kinds]
        own["attention.layer_norm_epsilon"], own["attention.layer_norm_rms_epsilon"] = (
            config["layer_norm_epsilon"],
            None,
        )
    return own


def _rope(config):
    """The keys, and the tensors of factors."""
    both = config.get("rope_parameters", {})
    rope = both.get("full_attention", both)
    kind, theta = rope.get("rope_type"), float(rope.get("rope_theta", 10_000))
    rotated = int(_head_size(config) * rope.get("partial_rotary_factor", 1))
    keys, factors = {"freq_base": theta, "dimension_count": rotated}, {}
    trained = rope.get("original_max_position_embeddings")
    if "sliding_attention" in both:
        keys["freq_base_swa"] = float(both["sliding_attention"]["rope_theta"])
    if kind in ("linear", "yarn"):
        keys |= {"scaling.type": kind, "scaling.factor": rope["factor"]}
    if kind == "yarn":
        keys |= {"scaling.original_context_length": trained, "scaling.yarn_log_multiplier": rope.get("mscale_all_dim")}
        keys |= {f"scaling.yarn_{name}": rope.get(name) for name in ("beta_fast", "beta_slow", "truncate")}
    if kind == "longrope":
        factors = {f"rope_factors_{span}": rope[f"{span}_factor"] for span in ("short", "long")}
        usual = math.sqrt(1 + math.log(config["max_position_embeddings"] / trained, trained))
        keys["scaling.attn_factor"] = rope.get("attention_factor", usual)
    if kind == "llama3":
        turns = trained / math.tau / theta ** (np.arange(0, rotated, 2) / rotated)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clip(0, 1)
        factors["rope_freqs"] = 1 / (kept + (1 - kept) / rope["factor"])
    if kind == "proportional":
        keys["dimension_count"] = _head_size(config)
        factors["rope_freqs"] = np.where(np.arange(0, _head_size(config), 2) < rotated, 1, 1e30)
    growth = {"attention.temperature_scale": rope.get("llama_4_scaling_beta")}
    return {f"rope.{key}": value for key, value in keys.items()} | growth, factors


def _tensors(folder, config, family):
    architecture = next(each for each, name in MODEL_ARCH_NAMES.items() if name == family)
    names, tensors = TensorNameMap(architecture, config["num_hidden_layers"]), {}
    for name, tensor in _with_whole_experts(load_file(folder / "model.safetensors")).items():
        if family in _INTERLEAVED and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp rotates neighbours, and transformers the two halves of a head.
            halves = tensor.reshape(-1, 2, _head_size(config) // 2, *tensor.shape[1:])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        if family in ("gemma2", "gemma3", *_DELTA_NETS) and re.search(r"(?<!linear_attn\.)norm\.weight", name):
            tensor = tensor + 1
        if (family == "gpt2" and ".c_" in name) or (family == "gpt-oss" and name.endswith("_proj")):
            tensor = tensor if tensor.ndim == 1 or tensor.dtype == np.uint8 else tensor.swapaxes(-1, -2)
        tensor = -np.exp(tensor) if name.endswith("A_log") else tensor
        tensors[_name(names, name)] = tensor.squeeze(1) if "conv" in name and tensor.ndim == 3 else tensor
    for layer in range(config["num_hidden_layers"]):
        prefix = f"blk.{layer}."
        block = {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
        if family != "gemma4":
            _split_gates(block, in_turns=family == "gpt-oss")
        if "ssm_a" in block and family != "mamba":
            (_delta_net if family in _DELTA_NETS else _mamba2)(block, config, family)
        tensors |= {prefix + name: tensor for name, tensor in block.items()}
    return {
        name: (each, GGMLQuantizationType.MXFP4) if each.dtype == np.uint8 else each for name, each in tensors.items()
    }


def _name(names, name):
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    if (match := re.search(r"layers\.(\d+)\.(.*)", name)) and match[2] in _OWN_NAMES:
        return f"blk.{match[1]}.{_OWN_NAMES[match[2]]}"
    return names.get_type_and_name(name, (".weight", ".bias"))[1]


def _with_whole_experts(stored):
    """One tensor for a matrix of all experts. In MXFP4, a byte holds two values that are 16 apart."""
    tensors = {name: each for name, each in stored.items() if not re.search(r"experts\.\d|_(blocks|scales)$", name)}
    for name, tensor in stored.items():
        if ".experts.0." in name:
            each = (name.replace(".experts.0.", f".experts.{expert}.") for expert in range(len(stored)))
            tensors[name.replace(".experts.0.", ".experts.")] = np.stack([stored[one] for one in each if one in stored])
        if (stem := name.removesuffix("_blocks")) != name:
            levels = np.stack([tensor & 15, tensor >> 4], -1).reshape(*tensor.shape[:-1], 32)
            blocks = [stored[f"{stem}_scales"][..., np.newaxis], levels[..., :16] | levels[..., 16:] << 4]
            tensors[stem] = np.concatenate(blocks, -1).reshape(*tensor.shape[:2], -1)
    return tensors


def _split_gates(block, in_turns):
    for name in [name for name in block if "gate_up" in name]:
        both = block.pop(name)
        halves = (both[:, ::2], both[:, 1::2]) if in_turns else np.split(both, 2, -2)
        block[name.replace("gate_up", "gate")], block[name.replace("gate_up", "up")] = halves
    if "ffn_gate_inp.weight" not in block:
        for name in [name for name in block if "_shexp" in name]:
            block[name.replace("_shexp", "")] = block.pop(name)


def _mamba2(block, config, family):
    block |= {name: block[name][:, np.newaxis] for name in ("ssm_a", "ssm_d")}
    block["ssm_norm.weight"] = block["ssm_norm.weight"].reshape(config.get("n_groups") or config["mamba_n_groups"], -1)


def _delta_net(block, config, family):
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys, values = key_heads * config["linear_key_head_dim"], heads * config["linear_value_head_dim"]
    if family == "qwen3next":
        by_key = block.pop("ssm_in.weight").reshape(key_heads, -1, config["hidden_size"])
        parts = np.split(by_key, np.cumsum([keys, keys, values]) // key_heads, 1)
        *three, block["attn_gate.weight"] = (each.reshape(-1, config["hidden_size"]) for each in parts)
        block["attn_qkv.weight"] = np.concatenate(three)
        return

    def tiled(tensor, start=0):
        """The heads that share a key are neighbours no more."""
        grouped = tensor[start:].reshape(key_heads, heads // key_heads, -1)
        return np.concatenate([tensor[:start], grouped.swapaxes(0, 1).reshape(tensor[start:].shape)])

    block |= {name: tiled(block[name], 2 * keys) for name in ("attn_qkv.weight", "ssm_conv1d.weight")}
    block |= {name: tiled(block[name]) for name in ("attn_gate.weight", "ssm_a", "ssm_dt.bias")}
    block |= {name: tiled(block[name]) for name in ("ssm_alpha.weight", "ssm_beta.weight")}
    block["ssm_out.weight"] = tiled(block["ssm_out.weight"].T).T
    if family == "qwen35":
        stacks = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
        for name, parts in stacks.items():
            block[f"{name}.weight"] = np.concatenate([block.pop(f"{part}.weight") for part in parts])
