"""A model that cannot run gets one line that says why."""

import json

import numpy as np
import openvino as ov
import pytest
from safetensors.numpy import load_file, save_file
from tiny_model import write_tiny_llama

from tokenseam import TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.runtimes.loading import load_runtime


@pytest.fixture
def folder(tmp_path):
    return write_tiny_llama(tmp_path, 100)


def refusal(folder, **options):
    with pytest.raises(TokenseamError) as caught:
        load_runtime(find_checkpoint(folder), **{"backend": "openvino"} | options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is none of llama, mistral"),
        ({"hidden_act": "relu2"}, "activation 'relu2' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is not supported"),
        ({"rope_scaling": {"type": "spiral"}}, "'spiral' is not supported"),
        ({"layer_types": ["linear_attention"] * 2}, "'linear_attention' are not supported"),
        ({"hidden_size": "wide"}, "hidden_size must be a whole number"),
        ({"vocab_size": 101}, "has shape [100, 64], but config.json implies [101, 64]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2."),
        ({"num_hidden_layers": 1}, "hold model.layers.1."),
    ],
)
def test_a_config_that_does_not_fit(folder, changes, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert message in refusal(folder)


@pytest.mark.parametrize("kept_bytes", [0, 5, 500, -1])
def test_truncated_weights(folder, kept_bytes):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert f"{path} is truncated" in refusal(folder)


def test_missing_weights_and_a_missing_shard(folder):
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    assert "has no model.safetensors" in refusal(folder)
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "has no two.safetensors" in refusal(folder)


def test_integer_weights(folder):
    path = folder / "model.safetensors"
    save_file({name: tensor.astype(np.int8) for name, tensor in load_file(path).items()}, path)
    assert "is stored as I8" in refusal(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "abacus"}, "no backend 'abacus'"),
        ({"dtype": "float8"}, "'float8'"),
        ({"threads": 0}, "threads must be"),
        ({"max_model_len": 4096}, "from 2 to 2048"),
        ({"max_model_len": 2048, "cache_size": 1e-5}, "raise the cache size or lower max_model_len"),
    ],
)
def test_a_wrong_option(folder, options, message):
    assert message in refusal(folder, **options)


def test_a_small_cache_shortens_the_window_and_says_so(folder, caplog):
    assert load_runtime(find_checkpoint(folder), dtype="float32", cache_size=2**-14).window == 128
    assert "holds 128 tokens" in caplog.text


def test_paged_attention_has_the_signature_that_the_graph_uses(folder):
    runtime = load_runtime(find_checkpoint(folder)).runtime
    kernels = runtime._request.get_compiled_model().get_runtime_model().get_ops()
    kinds = [node.get_rt_info()["layerType"].astype(str) for node in kernels]
    counts = {kind: kinds.count(kind) for kind in ("PagedAttention", "RoPE", "RMS")}
    assert counts == {"PagedAttention": 2, "RoPE": 4, "RMS": 5}, f"OpenVINO {ov.__version__} compiles to {set(kinds)}"
