"""Writes a small Llama with random weights, for tests that need a real runtime but no good answers."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

TINY = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}


def write_tiny_llama(folder, vocab_size, seed=0, **config):
    """Write config.json, merged into one that is there, and model.safetensors."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "config.json"
    config = (json.loads(path.read_text()) if path.exists() else {}) | TINY | {"vocab_size": vocab_size} | config
    path.write_text(json.dumps(config))

    random = np.random.default_rng(seed)
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    query, key = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    tensors = {"model.embed_tokens.weight": random.normal(0, 0.3, (vocab_size, hidden))}

    def linear(name, rows, columns, biased=False):
        tensors[f"{name}.weight"] = random.normal(0, 2 * columns**-0.5, (rows, columns))
        if biased:
            tensors[f"{name}.bias"] = random.normal(0, 0.3, rows)

    def norm(name):
        tensors[f"{name}.weight"] = random.uniform(0.5, 1.5, hidden)

    for layer in range(config["num_hidden_layers"]):
        block = f"model.layers.{layer}"
        norm(f"{block}.input_layernorm")
        norm(f"{block}.post_attention_layernorm")
        for part, shape in {"q": (query, hidden), "k": (key, hidden), "v": (key, hidden), "o": (hidden, query)}.items():
            linear(f"{block}.self_attn.{part}_proj", *shape, config.get("attention_bias"))
        for part, shape in {"gate": (mlp, hidden), "up": (mlp, hidden), "down": (hidden, mlp)}.items():
            linear(f"{block}.mlp.{part}_proj", *shape, config.get("mlp_bias"))
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", vocab_size, hidden)
    save_file({name: tensor.astype(np.float32) for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder
