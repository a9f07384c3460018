"""Each family on a tiny random checkpoint, against transformers' float32 logits."""

import json

import pytest
import torch
from architectures import (
    GEMMA,
    IDS,
    MODELS,
    NATIVE_MODELS,
    SHAPE,
    assert_close,
    edit_config,
    expected_logits,
    load,
    our_logits,
    save_random,
)
from safetensors.torch import load_file, save_file

from tokenseam import TokenseamError
from tokenseam.runtimes.interface import Chunk


@pytest.fixture(params=["native", "openvino"])
def backend(request):
    return request.param


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers(tmp_path, backend, name):
    model = save_random(tmp_path, name)
    assert_close(our_logits(load(tmp_path, backend=backend)), expected_logits(model))


@pytest.mark.parametrize("name", NATIVE_MODELS)
def test_logits_equal_transformers_where_only_native_has_the_layers(tmp_path, name):
    model = save_random(tmp_path, name)
    assert_close(our_logits(load(tmp_path, backend="native")), expected_logits(model))
    with pytest.raises(TokenseamError, match="layers other than ordinary attention"):
        load(tmp_path, backend="openvino")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_sharded_weights_in_other_floats(tmp_path, backend, dtype):
    model = save_random(tmp_path, "phi3", dtype, save={"max_shard_size": "40KB"})
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_close(our_logits(load(tmp_path, backend=backend)), expected_logits(model))


@pytest.mark.parametrize("count", [1, 5])
def test_a_step_reads_each_expert_that_its_rows_chose_once_and_no_other(tmp_path, count):
    model = save_random(tmp_path, "qwen3_moe", num_hidden_layers=1, num_experts=40)
    (routed,) = model(torch.tensor([IDS[:count]]), output_router_logits=True).router_logits
    runtime = load(tmp_path, backend="native")
    cache = runtime.new_cache()
    assert runtime.reserve(cache, count)
    runtime.forward([Chunk(cache, IDS[:count], count)])
    # A product goes through this list of blocks, each of which names one expert's matrix.
    (batch,) = (each._sorted for each in runtime._recorder._dispatchers.values())
    assert batch.blocks[: batch.block_count.cell[0], 2].tolist() == routed.topk(3).indices.unique().tolist()


def test_longrope_takes_its_short_factors_in_a_short_window(tmp_path, backend):
    model = save_random(tmp_path, "phi3 with longrope")
    assert_close(
        our_logits(load(tmp_path, backend=backend, max_model_len=32), IDS[:32]), expected_logits(model, IDS[:32])
    )


def test_gemma3_as_published_with_an_old_config_and_an_image_encoder(tmp_path, backend):
    model = save_random(tmp_path, "gemma3")
    old = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": SHAPE | GEMMA | old}))
    tensors = {f"language_model.{name}": value for name, value in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | {"vision_tower.patches.weight": torch.ones(2)}, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    assert_close(our_logits(load(tmp_path, backend=backend)), expected_logits(model))


@pytest.mark.parametrize(("vocab_size", "normalized"), [(64_000, False), (125_696, True)])
def test_baichuan_equals_a_llama_with_the_same_weights(tmp_path, backend, vocab_size, normalized):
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
    assert_close(our_logits(load(tmp_path, backend=backend), IDS[:52]), expected)

    torch.save(tensors, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_close(our_logits(load(tmp_path, backend=backend), IDS[:52]), expected)

    edit_config(tmp_path, drop=["max_position_embeddings"], model_max_length=4096)
    with pytest.raises(TokenseamError, match="ALiBi"):
        load(tmp_path, backend=backend)


@pytest.mark.parametrize("is_archive", [True, False])
def test_pickled_bfloat16_weights(tmp_path, backend, is_archive):
    model = save_random(tmp_path, "gpt2", torch.bfloat16)
    tensors = load_file(tmp_path / "model.safetensors")
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_archive)
    (tmp_path / "model.safetensors").unlink()
    assert_close(our_logits(load(tmp_path, backend=backend)), expected_logits(model))


def test_a_pickle_cannot_run_code(tmp_path, backend):
    class Toucher:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    save_random(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    torch.save({"weight": Toucher()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(TokenseamError, match="holds more than tensors"):
        load(tmp_path, backend=backend)
    assert not (tmp_path / "ran").exists()
