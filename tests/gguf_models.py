"""Writes GGUF files: a vocabulary alone, or a tiny model from a folder that `byte_model` began."""

import json

import numpy as np
from byte_model import BOS, END, SPECIALS
from gguf import MODEL_ARCH, GGUFValueType, GGUFWriter, TensorNameMap, TokenType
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


def gguf_path(shared, name):
    return shared / "tokenizers" / "gguf" / f"ggml-vocab-{name}.gguf"


def write_gguf(path, metadata, tensors=None, family="llama", **options):
    writer = GGUFWriter(path, family, **options)
    for key, value in metadata.items():
        kind = GGUFValueType.get_type(value)
        writer.add_key_value(key, value, GGUFValueType.UINT32 if kind == GGUFValueType.INT32 else kind)
    for name, tensor in (tensors or {}).items():
        writer.add_tensor(name, np.ascontiguousarray(tensor))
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


def write_gguf_model(folder, path, metadata=None, **options):
    """A Llama, Gemma 2, Phi-3, LFM2 or Mamba, in float32."""
    config = json.loads((folder / "config.json").read_text())
    family, heads = config["model_type"], config.get("num_attention_heads")
    names = TensorNameMap(MODEL_ARCH[family.upper()], config["num_hidden_layers"])
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, and transformers the two halves of a head.
            half = config["hidden_size"] // heads // 2
            tensor = tensor.reshape(-1, 2, half, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        tensor = tensor + 1 if family == "gemma2" and name.endswith("norm.weight") else tensor
        tensor = -np.exp(tensor) if name.endswith("A_log") else tensor
        tensors[names.get_name(name, (".weight", ".bias"))] = tensor.squeeze()

    settings = {"context_length": 1024, "attention.head_count": 0, "feed_forward_length": 0}
    settings |= {key: config[name] for name, key in _SETTINGS.items() if config.get(name)}
    if family == "mamba":
        settings["ssm.inner_size"] = config["intermediate_size"]
    else:
        rope, kinds = config.get("rope_parameters", {}), config.get("layer_types", [""] * config["num_hidden_layers"])
        size = config.get("head_dim") or config["hidden_size"] // heads
        settings |= {
            "feed_forward_length": tensors["blk.0.ffn_down.weight"].shape[1],
            "attention.head_count_kv": [0 if kind == "conv" else config["num_key_value_heads"] for kind in kinds],
            "rope.freq_base": float(rope.get("rope_theta", 10_000)),
            **dict.fromkeys(("attention.key_length", "attention.value_length"), size),
        }
        for kind in ("short", "long"):
            if factors := rope.get(f"{kind}_factor"):
                tensors[f"rope_factors_{kind}.weight"] = np.array(factors, np.float32)
    settings = {f"{family}.{key}": value for key, value in settings.items()}
    return write_gguf(path, settings | byte_metadata(folder) | (metadata or {}), tensors, family, **options)
