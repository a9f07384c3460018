"""Writes GGUF files: a vocabulary alone, or a tiny model from a folder that `byte_model` began."""

import json
import math

import numpy as np
from byte_model import BOS, END, SPECIALS
from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFValueType, GGUFWriter, TensorNameMap, TokenType, quantize
from safetensors.numpy import load_file

# Each of the config's settings under its name in GGUF.
_SETTINGS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "conv_L_cache": "shortconv.l_cache",
    "conv_kernel": "ssm.conv_kernel",
    "state_size": "ssm.state_size",
    "time_step_rank": "ssm.time_step_rank",
}
_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
_GPT2_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
}


def gguf_path(shared, name):
    return shared / "tokenizers" / "gguf" / f"ggml-vocab-{name}.gguf"


def write_gguf(path, metadata, tensors=None, family="llama", **options):
    """A tensor is an array, or the bytes of its rows and their type."""
    writer = GGUFWriter(path, family, **options)
    for key, value in metadata.items():
        kind = GGUFValueType.get_type(value)
        writer.add_key_value(key, value, GGUFValueType.UINT32 if kind == GGUFValueType.INT32 else kind)
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    if tensors:
        writer.write_tensors_to_file()
    writer.close()
    return path


def sentencepiece_metadata(pieces, **more):
    """`pieces` gives each its type. Ids 0 to 2 are <unk>, <s> and </s>."""
    pieces = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL} | pieces
    values = {"model": "llama", "tokens": list(pieces), "token_type": list(map(int, pieces.values()))}
    return {f"tokenizer.ggml.{key}": value for key, value in (values | more).items()}


def byte_metadata(folder):
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    values = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*sorted(ids, key=ids.get), *SPECIALS],
        "token_type": [int(TokenType.NORMAL)] * len(ids) + [int(TokenType.CONTROL)] * len(SPECIALS),
        "merges": ["l o"],
        "bos_token_id": BOS,
        "eos_token_id": END,
        "add_bos_token": True,
    }
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | {"tokenizer.chat_template": template}


def write_gguf_model(folder, path, metadata=None, edit=None, **options):
    """As llama.cpp's converter would, in float32. `edit` returns other tensors, and a key set to None is left out."""
    config = json.loads((folder / "config.json").read_text())
    family = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    config |= {ours: config[theirs] for theirs, ours in _GPT2_NAMES.items() if theirs in config}
    tensors = _tensors(folder, config, family)

    settings = {"context_length": 1024, "attention.head_count": 0, "feed_forward_length": 0}
    settings |= {key: config[name] for name, key in _SETTINGS.items() if config.get(name)}
    if family == "mamba":
        settings["ssm.inner_size"] = config["intermediate_size"]
    else:
        kinds = config.get("layer_types", [""] * config["num_hidden_layers"])
        kv_heads = config.get("num_key_value_heads", config["num_attention_heads"])
        settings |= {
            "feed_forward_length": tensors["blk.0.ffn_down.weight"].shape[1],
            "attention.head_count_kv": [0 if kind == "conv" else kv_heads for kind in kinds],
            **dict.fromkeys(("attention.key_length", "attention.value_length"), _head_size(config)),
        }
    if family == "gpt2":
        settings["attention.layer_norm_epsilon"] = settings.pop("attention.layer_norm_rms_epsilon")
    elif family != "mamba":
        rope_settings, factors = _rope(config)
        settings |= rope_settings
        tensors |= {f"{name}.weight": np.array(values, np.float32) for name, values in factors.items()}
    settings = {f"{family}.{key}": value for key, value in settings.items()} | byte_metadata(folder)
    padding = range(len(settings["tokenizer.ggml.tokens"]), config["vocab_size"])
    settings["tokenizer.ggml.tokens"] += [f"[PAD{token}]" for token in padding]
    settings["tokenizer.ggml.token_type"] += [int(TokenType.UNUSED)] * len(padding)
    settings = {key: value for key, value in (settings | (metadata or {})).items() if value is not None}
    return write_gguf(path, settings, edit(tensors) if edit else tensors, family, **options)


def _head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _tensors(folder, config, family):
    names = TensorNameMap(MODEL_ARCH[family.upper()], config["num_hidden_layers"])
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if family in ("llama", "baichuan") and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp rotates neighbours, and transformers the two halves of a head.
            halves = tensor.reshape(-1, 2, _head_size(config) // 2, *tensor.shape[1:])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        tensor = tensor + 1 if family.startswith("gemma") and name.endswith("norm.weight") else tensor
        tensor = tensor.T if family == "gpt2" and ".c_" in name else tensor
        tensor = -np.exp(tensor) if name.endswith("A_log") else tensor
        tensors[names.get_name(name, (".weight", ".bias"))] = tensor.squeeze()
    return tensors


def _rope(config):
    """The keys, and the tensors of factors."""
    both = config.get("rope_parameters", {})
    rope = both.get("full_attention", both)
    kind, theta = rope.get("rope_type"), float(rope.get("rope_theta", 10_000))
    rotated = int(_head_size(config) * rope.get("partial_rotary_factor", 1))
    settings, factors = {"freq_base": theta, "dimension_count": rotated}, {}
    trained = rope.get("original_max_position_embeddings")
    if "sliding_attention" in both:
        settings["freq_base_swa"] = float(both["sliding_attention"]["rope_theta"])
    if kind in ("linear", "yarn"):
        settings |= {"scaling.type": kind, "scaling.factor": rope["factor"]}
    if kind == "yarn":
        settings["scaling.original_context_length"] = trained
        settings |= {f"scaling.yarn_{name}": rope[name] for name in ("beta_fast", "beta_slow") if name in rope}
    if kind == "longrope":
        factors = {f"rope_factors_{span}": rope[f"{span}_factor"] for span in ("short", "long")}
        usual = math.sqrt(1 + math.log(config["max_position_embeddings"] / trained, trained))
        settings["scaling.attn_factor"] = rope.get("attention_factor", usual)
    if kind == "llama3":
        turns = trained / math.tau / theta ** (np.arange(0, rotated, 2) / rotated)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clip(0, 1)
        factors["rope_freqs"] = 1 / (kept + (1 - kept) / rope["factor"])
    return {f"rope.{key}": value for key, value in settings.items()}, factors


def stored_as(tensor, name):
    """For `write_gguf`: the tensor in a type that the `gguf` package can round to."""
    kind = GGMLQuantizationType[name]
    return quantize(np.ascontiguousarray(tensor), kind), kind
