"""Each family as a GGUF file, against transformers' float32 logits. llama.cpp's show that the files are faithful."""

import math
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from architectures import GEMMA3_ROPE, IDS, NATIVE_MODELS, assert_close, expected_logits, load, our_logits
from byte_model import SIZE
from gguf import GGMLQuantizationType, dequantize
from gguf_cases import CASES, native_logits, save
from gguf_models import stored_as, write_gguf_model
from targets import HOST, target_for

from tokenseam.checkpoint.gguf_header import read_header
from tokenseam.checkpoint.gguf_types import block_type, value_shape
from tokenseam.checkpoint.weights import as_float32
from tokenseam.errors import TokenseamError, UnsupportedError
from tokenseam.model.gguf.parts import open_gguf_parts


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A case's folder, and its logits."""

    @cache
    def build(case):
        folder = tmp_path_factory.mktemp("source")
        return folder, expected_logits(save(folder, case))

    return build


def assert_llama_cpp_agrees(file, expected, has_gelu=False):
    ids = IDS[: len(expected)]
    runtime = load(file, backend="llamacpp", cache_size=0.1, threads=1)
    # llama.cpp takes GELU from a 16-bit table.
    assert np.abs(our_logits(runtime, ids) - expected).max() < (0.03 if has_gelu else 0.002)


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_transformers(source, tmp_path, case):
    folder, expected = source(case)
    assert_close(native_logits(write_gguf_model(folder, tmp_path / "model.gguf")), expected)


@pytest.mark.parametrize("case", [case for case in CASES if not case.endswith(("band", "mxfp4", "a cap"))])
def test_llama_cpp_reads_the_same_model_from_the_file(source, tmp_path, case):
    """It ignores the band of YaRN and Phi-3's sliding window, always caps Gemma 4, and rounds rows for MXFP4."""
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


def test_olmo_2_is_olmo_3_without_a_sliding_window(tmp_path):
    expected = expected_logits(save(tmp_path, "olmo3", layer_types=["full_attention"] * 4))
    keys = "attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa"
    file = write_gguf_model(tmp_path, tmp_path / "model.gguf", {f"olmo2.{key}": None for key in keys})
    assert_close(native_logits(file), expected)
    assert_llama_cpp_agrees(file, expected)


def test_gpt_oss_has_its_published_yarn_in_an_older_file_that_does_not_say(source, tmp_path):
    folder, expected = source("gpt_oss in mxfp4")
    file = write_gguf_model(folder, tmp_path / "model.gguf", {"gpt-oss.rope.scaling.yarn_truncate": None})
    assert_close(native_logits(file), expected)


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


def stacking(name, *parts, axis=0):
    def edit(tensors):
        for first in [each for each in tensors if f".{parts[0]}." in each]:
            together = [tensors.pop(first.replace(parts[0], part)) for part in parts]
            tensors[first.replace(parts[0], name)] = np.concatenate(together, axis)
        return tensors

    return edit


def unstacking(tensors):
    """As the converter wrote Qwen3.5 at first."""
    for name in [name for name in tensors if ".attn_qkv_gate." in name]:
        block = name.removesuffix("attn_qkv_gate.weight")
        values = tensors[f"{block}ssm_out.weight"].shape[1]
        tensors[f"{block}attn_qkv.weight"], tensors[f"{block}attn_gate.weight"] = np.split(tensors.pop(name), [-values])
        rates = np.split(tensors.pop(f"{block}ssm_beta_alpha.weight"), 2)
        tensors[f"{block}ssm_beta.weight"], tensors[f"{block}ssm_alpha.weight"] = rates
    return tensors


def by_key_head(tensors):
    """As the converter wrote Qwen3-Next at first: each key head's query, key, values and gates lie together."""
    for name in [name for name in tensors if ".attn_qkv." in name]:
        parts = *np.split(tensors.pop(name), [64, 128]), tensors.pop(name.replace("_qkv", "_gate"))
        together = np.concatenate([each.reshape(2, -1, 64) for each in parts], 1)
        tensors[name.replace("attn_qkv", "ssm_in")] = together.reshape(-1, 64)
    return tensors


@pytest.mark.parametrize(
    ("case", "edit"),
    [
        ("llama with biases", stacking("attn_qkv", "attn_q", "attn_k", "attn_v")),
        ("granitemoehybrid", stacking("attn_qkv", "attn_q", "attn_k", "attn_v")),
        ("qwen3_5_moe", stacking("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)),
        ("qwen3_5", unstacking),
        ("qwen3_next", by_key_head),
    ],
)
def test_matrices_that_are_stacked_otherwise(source, tmp_path, case, edit):
    folder, expected = source(case)
    file = write_gguf_model(folder, tmp_path / "model.gguf", edit=edit)
    assert_close(native_logits(file), expected)
    assert_llama_cpp_agrees(file, expected)


@pytest.mark.parametrize(
    ("case", "keys", "edit", "error", "message"),
    [
        ("glm4_moe", {"expert_group_count": 7, "expert_group_used_count": 3}, None, UnsupportedError, "by groups"),
        ("glm4_moe", {"expert_gating_func": 1}, None, UnsupportedError, "expert_gating_func"),
        ("glm4_moe", {"rope.dimension_sections": [2, 1, 1, 0]}, None, UnsupportedError, "dimension_sections"),
        ("qwen3_moe", {"expert_weights_scale": 2.0}, None, UnsupportedError, "expert_weights_scale"),
        ("qwen3_moe", {"expert_shared_feed_forward_length": 32}, None, UnsupportedError, "expert_shared"),
        ("lfm2", {"attention.sliding_window": 8}, None, UnsupportedError, "sliding_window"),
        ("qwen3_5", {}, stacking("attn_qkv", "attn_q", "attn_k", "attn_v"), UnsupportedError, "blk.1.attn_qkv"),
        ("gemma4 with experts", {"attention.sliding_window_pattern": 2}, None, TokenseamError, "list every layer"),
    ],
)
def test_what_a_family_cannot_do_is_refused(source, tmp_path, case, keys, edit, error, message):
    header = read_header(write_gguf_model(source(case)[0], tmp_path / "model.gguf", edit=edit))
    header.metadata.update({f"{header.metadata['general.architecture']}.{key}": each for key, each in keys.items()})
    with pytest.raises(TokenseamError, match=message) as caught:
        open_gguf_parts("model.gguf", header, None, {"F32"})
    assert caught.type is error


def test_keys_for_shared_experts_and_groups_that_turn_them_off(source, tmp_path):
    """Qwen3-Coder's config has shared experts of size 0, which the converter writes down."""
    folder, expected = source("qwen3_moe")
    keys = {"shared_feed_forward_length": 0, "shared_count": 0, "group_count": 1, "group_used_count": 1}
    metadata = {f"qwen3moe.expert_{key}": value for key, value in keys.items()}
    assert_close(native_logits(write_gguf_model(folder, tmp_path / "model.gguf", metadata)), expected)


def test_layers_that_guess_further_tokens_are_not_run(source, tmp_path):
    folder, expected = source("qwen3_5")
    keys = {"block_count": 4, "nextn_predict_layers": 1, "attention.head_count_kv": 2}
    keys["attention.recurrent_layers"] = [True, False, True, False]

    def add_layer(tensors):
        last = {name.replace("blk.1.", "blk.3."): each for name, each in tensors.items() if "blk.1." in name}
        return tensors | last | {"blk.3.nextn.enorm.weight": np.ones(64, np.float32)}

    metadata = {f"qwen35.{key}": value for key, value in keys.items()}
    assert_close(native_logits(write_gguf_model(folder, tmp_path / "model.gguf", metadata, add_layer)), expected)


@pytest.mark.parametrize("case", [case for case in CASES if CASES[case][0] in NATIVE_MODELS])
def test_a_wild_value_of_any_key_gives_a_model_or_a_clear_error(source, tmp_path, case):
    header, refused = read_header(write_gguf_model(source(case)[0], tmp_path / "model.gguf")), 0
    own = [key for key in header.metadata if not key.startswith(("general.", "tokenizer."))]
    for key, value in product(own, [None, 0, 1, -1, 4_000_000_000, 0.5, math.nan, "x", [], [1], ["x"] * 4, [0] * 4]):
        metadata = {name: each for name, each in (header.metadata | {key: value}).items() if each is not None}
        try:
            open_gguf_parts("model.gguf", header._replace(metadata=metadata), None, {"F32", "MXFP4"})
        except TokenseamError as error:
            refused += "model.gguf" in str(error)
    assert refused > 6 * len(own)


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


def test_float32_gives_a_bfloat16_file_the_same_bits_on_a_processor_with_bfloat16(source, tmp_path, monkeypatch):
    file = write_gguf_model(source("llama")[0], tmp_path / "model.gguf", edit=matrices_as("BF16"))

    def logits(target, dtype):
        monkeypatch.setattr("tokenseam.runtimes.native.loading.host_target", lambda: target)
        return our_logits(load(file, backend="native", dtype=dtype)).tobytes()

    plain, with_bfloat16 = replace(HOST, features=HOST.features - {"avx512bf16", "bf16"}), target_for("bfloat16")
    assert logits(plain, "float32") == logits(with_bfloat16, "float32")
    assert logits(plain, "auto") != logits(with_bfloat16, "auto")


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
