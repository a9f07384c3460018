"""Each family on a tiny random checkpoint, against transformers' float32 logits."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tokenseam import TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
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
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "hidden_act": "gelu"}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "llama with dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen2 with yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, **TRAINED}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "phi3": ("phi3", {"sliding_window": 47}),
    "phi3 with longrope": ("phi3", {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}, **TRAINED}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gpt2": ("gpt2", {"n_inner": 96}),
}


def save_random(folder, name, dtype=torch.float32, save=None, **overrides):
    kind, options = MODELS[name]
    settings = json.loads(json.dumps(SHAPE | options | overrides))
    if kind == "gpt2":
        del settings["num_key_value_heads"], settings["intermediate_size"]
    config = transformers.AutoConfig.for_model(kind, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for tensor in model.parameters():
        # A fresh model's norms and biases are neutral, and would hide a mistake.
        tensor.data += 0.15 * torch.randn_like(tensor)
    model.to(dtype).save_pretrained(folder, **(save or {}))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def expected_logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def load(folder, **options):
    return load_runtime(find_checkpoint(folder), dtype="float32", cache_size=0.01, **options).runtime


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


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers(tmp_path, name):
    model = save_random(tmp_path, name)
    assert_close(our_logits(load(tmp_path)), expected_logits(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_16_bit_weights(tmp_path, dtype):
    model = save_random(tmp_path, "phi3", dtype, save={"max_shard_size": "40KB"})
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_close(our_logits(load(tmp_path)), expected_logits(model))


def test_longrope_takes_its_short_factors_in_a_short_window(tmp_path):
    model = save_random(tmp_path, "phi3 with longrope")
    assert_close(our_logits(load(tmp_path, max_model_len=32), IDS[:32]), expected_logits(model, IDS[:32]))


def test_gemma3_as_published_with_an_old_config_and_an_image_encoder(tmp_path):
    model = save_random(tmp_path, "gemma3")
    old = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": SHAPE | GEMMA | old}))
    tensors = {f"language_model.{name}": value for name, value in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {"vision_tower.patches.weight": torch.ones(2)}, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    assert_close(our_logits(load(tmp_path)), expected_logits(model))


@pytest.mark.parametrize(("vocab_size", "normalized"), [(64_000, False), (125_696, True)])
def test_baichuan_equals_a_llama_with_the_same_weights(tmp_path, vocab_size, normalized):
    model = save_random(tmp_path, "llama", vocab_size=vocab_size, num_key_value_heads=4, tie_word_embeddings=False)
    tensors = {name: value.clone() for name, value in model.state_dict().items()}
    for layer in range(2):
        block = f"model.layers.{layer}.self_attn"
        tensors[f"{block}.W_pack.weight"] = torch.cat([tensors.pop(f"{block}.{part}_proj.weight") for part in "qkv"])
    if normalized:
        model.lm_head.weight.data = torch.nn.functional.normalize(model.lm_head.weight.data)
    expected = expected_logits(model, IDS[:52])
    save_file(tensors, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    edit_config(tmp_path, model_type="baichuan")
    assert_close(our_logits(load(tmp_path), IDS[:52]), expected)

    edit_config(tmp_path, drop=["max_position_embeddings"], model_max_length=4096)
    with pytest.raises(TokenseamError, match="ALiBi"):
        load(tmp_path, backend="openvino")
