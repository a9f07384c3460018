"""Saves a random bfloat16 checkpoint of a real model's shape, for timing it without its weights.

    python benchmarks/random_models.py qwen35 FOLDER

llama.cpp's converter takes the folder, qwen35's with --no-mtp. Ids beyond the borrowed tokenizer's own have no text.
"""

import argparse
import json
import math
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from tokenseam.checkpoint.weights import as_bfloat16

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

TOKENIZER = "HuggingFaceTB/SmolLM2-360M-Instruct"
COMMON = {"dtype": "bfloat16", "hidden_act": "silu", "rms_norm_eps": 1e-6, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS: dict[str, Config] = {
    # Qwen3.5-0.8B.
    "qwen35": {
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "max_position_embeddings": 262_144,
    }
    | {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 248_320}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}},
    # Four of the 48 layers of Qwen3-30B-A3B.
    "moe": {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "max_position_embeddings": 40_960}
    | {"num_hidden_layers": 4, "hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 151_936}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "tie_word_embeddings": False}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
    | {"rope_theta": 1e6},
}
# Tensors are cut from one pool of random numbers, since drawing billions would take a minute.
POOL, PIECE = 2**23, 2**22


def mlp(prefix: str, hidden: int, inner: int) -> Shapes:
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {f"{prefix}.{name}_proj.weight": shape for name, shape in shapes.items()}


def attention(config: Config) -> Shapes:
    hidden, size = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    gates = queries if config["model_type"] == "qwen3_5_text" else 0
    shapes: Shapes = {"q_proj": (queries + gates, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
    shapes |= {"o_proj": (hidden, queries), "q_norm": (size,), "k_norm": (size,)}
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}


def delta_net(config: Config) -> Shapes:
    hidden, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    rows = {"qkv": channels, "z": heads * size, "a": heads, "b": heads}
    shapes: Shapes = {f"in_proj_{name}.weight": (count, hidden) for name, count in rows.items()}
    shapes |= {"conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]), "A_log": (heads,), "dt_bias": (heads,)}
    shapes |= {"norm.weight": (size,), "out_proj.weight": (hidden, heads * size)}
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def tensor_shapes(config: Config) -> Shapes:
    hidden, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
    shapes: Shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    for layer, kind in enumerate(config.get("layer_types", ["full_attention"] * config["num_hidden_layers"])):
        own = attention(config) if kind == "full_attention" else delta_net(config)
        own |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        if experts := config.get("num_experts"):
            own["mlp.gate.weight"] = (experts, hidden)
            for expert in range(experts):
                own |= mlp(f"mlp.experts.{expert}", hidden, config["moe_intermediate_size"])
        else:
            own |= mlp("mlp", hidden, config["intermediate_size"])
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    return shapes


def distribution(config: Config, name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """The mean and the deviation of a tensor's values."""
    if name.endswith("norm.weight"):
        is_around_one = config["model_type"] == "qwen3_5_text" and "linear_attn" not in name
        return float(not is_around_one), 0.02
    if len(shape) == 1:
        return -2, 0.5
    # A token's own embedding must outweigh what attention averages, or all tokens would choose the same experts.
    if "embed_tokens" in name and not config["tie_word_embeddings"]:
        return 0, 1
    return 0, shape[-1] ** -0.5


@cache
def pool(mean: float, deviation: float) -> NDArray[np.uint16]:
    return as_bfloat16(np.random.default_rng(0).standard_normal(POOL, np.float32) * deviation + mean)


def pieces(values: NDArray[np.uint16], count: int, random: np.random.Generator) -> Iterator[NDArray[np.uint16]]:
    for done in range(0, count, PIECE):
        start = random.integers(POOL - PIECE)
        yield values[start : start + min(PIECE, count - done)]


def write_weights(path: Path, config: Config) -> None:
    """Piece by piece, where the safetensors library would hold the whole model in memory."""
    shapes, header, end = tensor_shapes(config), {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text, random = json.dumps(header).encode(), np.random.default_rng(1)
    text += b" " * (-len(text) % 64)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            for piece in pieces(pool(*distribution(config, name, shape)), math.prod(shape), random):
                file.write(piece.data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=CONFIGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default=TOKENIZER, help="the model on the Hub to borrow the tokenizer of")
    arguments = parser.parse_args()
    folder, config = arguments.folder, COMMON | CONFIGS[arguments.shape]
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(arguments.tokenizer, name), folder / name)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_weights(folder / "model.safetensors", config)


if __name__ == "__main__":
    main()
