"""Each family as a GGUF file, against transformers' float32 logits. llama.cpp's show that the files are faithful."""

from functools import cache

import numpy as np
import pytest
import torch
from architectures import (
    GEMMA3_ROPE,
    IDS,
    TRAINED,
    assert_close,
    edit_config,
    expected_logits,
    load,
    our_logits,
    save_random,
)
from byte_model import BOS, END, SIZE, write_byte_model
from gguf import GGMLQuantizationType, dequantize
from gguf_models import stored_as, write_gguf_model

from tokenseam.checkpoint.gguf_header import read_header
from tokenseam.checkpoint.gguf_types import block_type, value_shape
from tokenseam.checkpoint.weights import as_float32
from tokenseam.errors import UnsupportedError
from tokenseam.model.gguf.parts import open_gguf_parts

# A file does not keep Gemma's attention scale, nor which layers slide where that is the family's usual pattern.
GEMMA2 = {"query_pre_attn_scalar": 32}
GEMMA3 = GEMMA2 | {"num_hidden_layers": 7, "layer_types": None}
AS_27B = {"query_pre_attn_scalar": 16}
BAICHUAN = {"num_hidden_layers": 32, "num_key_value_heads": 4, "tie_word_embeddings": False}
YARN = {"rope_type": "yarn", "factor": 8.0, "beta_fast": 2.0, "beta_slow": 0.1, **TRAINED}
# Each is a row of `architectures.MODELS`, and changes to its config.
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
}


def save(folder, case, **changes):
    name, settings = CASES[case]
    settings = {"vocab_size": SIZE, "bos_token_id": BOS, "eos_token_id": END} | settings | changes
    (write_byte_model(folder) / "config.json").unlink()
    model = save_random(folder, name, **settings)
    if case == "baichuan":
        edit_config(folder, model_type="baichuan")
    return model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A case's folder, and its logits."""

    @cache
    def build(case):
        folder = tmp_path_factory.mktemp("source")
        return folder, expected_logits(save(folder, case))

    return build


def native_logits(file, ids=IDS, **options):
    return our_logits(load(file, backend="native", cache_size=0.1, **options), ids)


def assert_llama_cpp_agrees(file, expected, has_gelu=False):
    ids = IDS[: len(expected)]
    runtime = load(file, backend="llamacpp", cache_size=0.1, threads=1)
    # llama.cpp takes GELU from a 16-bit table.
    assert np.abs(our_logits(runtime, ids) - expected).max() < (0.03 if has_gelu else 0.002)


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers(source, tmp_path, case):
    folder, expected = source(case)
    assert_close(native_logits(write_gguf_model(folder, tmp_path / "model.gguf")), expected)


@pytest.mark.parametrize("case", [case for case in CASES if "band" not in case])
def test_llama_cpp_reads_the_same_model_from_the_file(source, tmp_path, case):
    """It ignores the band of YaRN, and Phi-3's sliding window."""
    folder, expected = source(case)
    file = write_gguf_model(folder, tmp_path / "model.gguf")
    assert_llama_cpp_agrees(file, expected[:47] if case == "phi3" else expected, case.startswith(("gemma", "gpt2")))


@pytest.mark.parametrize("pattern", [2, [True, False]])
def test_gemma3_with_its_own_pattern_local_base_and_cap(tmp_path, pattern):
    rope = GEMMA3_ROPE | {"sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    expected = expected_logits(save(tmp_path, "gemma3", rope_parameters=rope, final_logit_softcapping=3.0, **layers))
    file = write_gguf_model(tmp_path, tmp_path / "model.gguf", {"gemma3.attention.sliding_window_pattern": pattern})
    assert_close(native_logits(file), expected)
    assert_llama_cpp_agrees(file, expected, has_gelu=True)


def test_gemma3_without_a_sliding_window_sees_everything(tmp_path):
    expected = expected_logits(save(tmp_path, "gemma3", num_hidden_layers=2, layer_types=["full_attention"] * 2))
    file = write_gguf_model(tmp_path, tmp_path / "model.gguf", {"gemma3.attention.sliding_window": None})
    assert_close(native_logits(file), expected)
    assert_llama_cpp_agrees(file, expected, has_gelu=True)


def test_longrope_takes_its_short_factors_in_a_short_window(tmp_path):
    expected = expected_logits(save(tmp_path, "phi3 with longrope"), IDS[:32])
    file = write_gguf_model(tmp_path, tmp_path / "model.gguf")
    assert_close(native_logits(file, IDS[:32], max_model_len=32), expected)


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("llama", {"rope.scale_linear": 2.0}),
        ("llama", {"rope.scaling.type": "none", "rope.scaling.factor": 2.0}),
        ("llama", {"rope.scaling.factor": 0.0, "rope.scaling.attn_factor": 1.2}),
        ("llama", {"rope.freq_base": None, "expert_count": 0, "attention.causal": True, "vocab_size": SIZE}),
        ("llama 3", {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}),
        ("qwen2 with yarn", {"rope.scaling.attn_factor": 0.8}),
        ("phi3 with longrope", {"rope.scaling.attn_factor": None}),
    ],
)
def test_keys_that_no_config_leads_to_mean_what_they_do_in_llama_cpp(source, tmp_path, case, keys):
    metadata = {f"{case.split()[0]}.{key}": value for key, value in keys.items()}
    file = write_gguf_model(source(case)[0], tmp_path / "model.gguf", metadata)
    assert_llama_cpp_agrees(file, native_logits(file))


def test_a_llama_whose_query_key_and_value_are_stacked(source, tmp_path):
    def stack(tensors):
        for name in [name for name in tensors if ".attn_q." in name]:
            three = [tensors.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
            tensors[name.replace("_q.", "_qkv.")] = np.concatenate(three)
        return tensors

    folder, expected = source("llama with biases")
    file = write_gguf_model(folder, tmp_path / "model.gguf", edit=stack)
    assert_close(native_logits(file), expected)
    assert_llama_cpp_agrees(file, expected)


def test_baichuan_2_has_its_head_normalized(tmp_path):
    model = save(tmp_path, "baichuan", vocab_size=125_696, num_hidden_layers=2)
    model.lm_head.weight.data = torch.nn.functional.normalize(model.lm_head.weight.data)
    file = write_gguf_model(tmp_path, tmp_path / "model.gguf")
    assert_close(native_logits(file, IDS[:52]), expected_logits(model, IDS[:52]))

    file = write_gguf_model(tmp_path, tmp_path / "8.gguf", edit=matrices_as("Q8_0"))
    with pytest.raises(UnsupportedError, match="normalized head in Q8_0"):
        open_gguf_parts("8.gguf", read_header(file), None, {"Q8_0"})


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_file(source, tmp_path, small_first_shard):
    folder, expected = source("llama 3")
    write_gguf_model(folder, tmp_path / "model.gguf", split_max_tensors=8, small_first_shard=small_first_shard)
    assert len(list(tmp_path.iterdir())) > 2
    assert_close(native_logits(tmp_path), expected)


def matrices_as(name):
    return lambda tensors: {key: stored_as(each, name) if each.ndim > 1 else each for key, each in tensors.items()}


@pytest.mark.parametrize("case", ["llama", "gpt2"])
@pytest.mark.parametrize(("name", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_16_bit_matrices(tmp_path, case, name, dtype):
    model = save(tmp_path, case)
    for tensor in model.parameters():
        tensor.data = tensor.data.to(dtype).float() if tensor.ndim > 1 else tensor.data
    file = write_gguf_model(tmp_path, tmp_path / "model.gguf", edit=matrices_as(name))
    assert_close(native_logits(file), expected_logits(model))


@pytest.mark.parametrize("case", ["llama", "phi3"])
@pytest.mark.parametrize("name", ["Q8_0", "Q5_1", "MXFP4"])
def test_a_quantized_matrix_comes_as_blocks_with_its_rows_in_order(source, tmp_path, case, name):
    folder, kind = source(case)[0], GGMLQuantizationType[name]
    files = write_gguf_model(folder, tmp_path / "a"), write_gguf_model(folder, tmp_path / "b", edit=matrices_as(name))
    plain, quantized = (open_gguf_parts("model", read_header(file), None, {"F32", name}) for file in files)
    for part, layer in [("embedding", None), *plain.linears()]:
        values, blocks = as_float32(plain.matrix(part, layer)), quantized.matrix(part, layer)
        quantized.page_out()
        assert (block_type(blocks).name, value_shape(blocks)) == (name, values.shape)
        assert np.array_equal(dequantize(blocks.view(np.uint8), kind), dequantize(*stored_as(values, name)))
        # Only rows that change places are copied.
        assert blocks.flags.writeable == (case == "llama" and part in ("query", "key"))
