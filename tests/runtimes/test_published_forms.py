"""Families in the forms that they are published in: in wrappers, with fused experts, and quantized."""

import numpy as np
import pytest
import torch
import transformers
from architectures import (
    NATIVE_MODELS,
    TORCH_WRAPPERS,
    WRAPPERS,
    assert_close,
    edit_config,
    edit_weights,
    expected_logits,
    load,
    our_logits,
    quantize_to_fp8,
    reference,
    save_in_mxfp4,
    save_random,
    save_wrapped,
)
from safetensors.torch import load_file

from tokenseam import TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.checkpoint.quantized import QuantizedWeights
from tokenseam.runtimes.native.matrices import Packer

AS_IN_MEMORY = {"save_original_format": False}


@pytest.fixture
def packed(monkeypatch):
    """Each matrix that the native runtime holds."""
    matrices, pack = [], Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda *arguments: matrices.append(pack(*arguments)) or matrices[-1])
    return matrices


@pytest.mark.parametrize("save", [None, AS_IN_MEMORY])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_text_model_of_a_wrapper(tmp_path, wrapper, save):
    expected = expected_logits(save_wrapped(tmp_path, wrapper, save))
    edit_weights(tmp_path, lambda tensors: tensors | {"mtp.layers.0.self_attn.q_proj.weight": torch.ones(2, 2)})
    # A wrapper's own settings are not its text model's.
    edit_config(tmp_path, rope_scaling={"rope_type": "linear", "factor": 3.0}, sliding_window=5)
    assert_close(our_logits(load(tmp_path, backend="native")), expected)


@pytest.mark.parametrize("wrapper", WRAPPERS | TORCH_WRAPPERS)
def test_torch_runs_a_wrapper_without_its_encoders(tmp_path, wrapper):
    expected = expected_logits(save_wrapped(tmp_path, wrapper))
    runtime = load(tmp_path, backend="torch")
    assert_close(our_logits(runtime), expected)
    assert not [name for name, _ in runtime._model.module.named_modules() if "tower" in name or "visual" in name]


def test_an_untied_head_in_a_wrapper_that_ties_by_default(tmp_path):
    model = save_wrapped(tmp_path, "mistral3")
    model.lm_head.weight = torch.nn.Parameter(torch.randn(97, 64) / 5)
    edit_weights(tmp_path, lambda tensors: tensors | {"language_model.lm_head.weight": model.lm_head.weight.data})
    edit_config(tmp_path, drop=["tie_word_embeddings"])
    for backend in ("native", "torch"):
        assert_close(our_logits(load(tmp_path, backend=backend)), expected_logits(model))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "glm4_moe", "qwen3_next", "granitemoehybrid", "nemotron_h"])
def test_experts_in_one_tensor(tmp_path, name):
    model = save_random(tmp_path, name, save=AS_IN_MEMORY)
    assert any(key.endswith("experts.down_proj") for key in load_file(tmp_path / "model.safetensors"))
    assert_close(our_logits(load(tmp_path, backend="native")), expected_logits(model))


def test_glms_layer_that_guesses_further_tokens_is_passed_over(tmp_path):
    model, count = save_random(tmp_path, "glm4_moe"), NATIVE_MODELS["glm4_moe"][1]["num_hidden_layers"]
    edit_weights(tmp_path, lambda tensors: tensors | {f"model.layers.{count}.eh_proj.weight": torch.ones(2, 2)})
    assert_close(our_logits(load(tmp_path, backend="native")), expected_logits(model))


def test_mxfp4_experts_stay_in_4_bits(tmp_path, packed):
    expected = expected_logits(save_in_mxfp4(tmp_path))
    assert_close(our_logits(load(tmp_path, backend="native")), expected)
    experts = [matrix for matrix in packed if matrix.panels.shape[1] > 1]
    bits = 8 * sum(each.panels.nbytes for each in experts) / sum(6 * each.outputs * each.width for each in experts)
    assert bits == 4.25
    assert np.abs(our_logits(load(tmp_path, backend="native", dtype="int8")) - expected).mean() < expected.std() / 10


@pytest.mark.parametrize("backend", ["native", "openvino", "torch"])
def test_ministral_3_in_fp8(tmp_path, backend, packed):
    save_wrapped(tmp_path, "mistral3")
    quantize_to_fp8(tmp_path)
    expected = expected_logits(reference(tmp_path, transformers.AutoModelForMultimodalLM))
    assert_close(our_logits(load(tmp_path, backend=backend)), expected)
    # All but the head take two bytes a weight, even for float32 arithmetic.
    assert [each.panels.nbytes / each.outputs / each.width for each in packed[:-1]] == [2] * 14 * (backend == "native")
    if backend != "torch":
        for _ in ("made", "read back"):
            rounded = our_logits(load(tmp_path, backend=backend, dtype="int8"))
            assert np.abs(rounded - expected).mean() < expected.std() / 10


@pytest.mark.parametrize("block", [None, [8, 4]])
@pytest.mark.parametrize("name", ["llama with biases", "phi3", "qwen3_moe"])
def test_fp8_with_biases_stacks_and_experts(tmp_path, name, block):
    save_random(tmp_path, name)
    quantize_to_fp8(tmp_path, block)
    assert_close(our_logits(load(tmp_path, backend="native")), expected_logits(reference(tmp_path)))


def test_every_fp8_byte_and_blocks_that_do_not_fill_the_matrix(tmp_path):
    save_random(tmp_path, "llama")
    levels, scales = torch.arange(256, dtype=torch.uint8).view(16, 16).view(torch.float8_e4m3fn), torch.rand(2, 4)
    edit_weights(tmp_path, lambda _: {"it.weight": levels, "it.weight_scale_inv": scales})
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [10, 5]})
    matrix, _ = QuantizedWeights(find_checkpoint(tmp_path)).quantized("it", (16, 16), (), slice(None))
    np.testing.assert_array_equal(matrix, levels.float() * scales.kron(torch.ones(10, 5))[:16, :16])


@pytest.mark.parametrize(("block", "message"), [([4, 4], "has shape"), ("big", "must be two sizes")])
def test_fp8_scales_that_do_not_fit_the_config(tmp_path, block, message):
    save_random(tmp_path, "llama")
    quantize_to_fp8(tmp_path, [8, 4])
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    with pytest.raises(TokenseamError, match=message):
        load(tmp_path, backend="native")
