"""A model that cannot run gets one line that says why."""

import json
import logging
import subprocess
import sys

import numpy as np
import openvino as ov
import pytest
from architectures import edit_config
from safetensors.numpy import load_file, save_file
from tiny_model import write_tiny_llama

from tokenseam import TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.runtimes import backends
from tokenseam.runtimes.loading import load_runtime


@pytest.fixture
def folder(tmp_path):
    return write_tiny_llama(tmp_path, 100)


@pytest.fixture(autouse=True)
def _plain_processor(monkeypatch):
    monkeypatch.setattr(backends, "_torch_has_cuda", lambda: False)


@pytest.fixture(params=["native", "openvino"])
def backend(request):
    return request.param


def refusal(folder, **options):
    with pytest.raises(TokenseamError) as caught:
        load_runtime(find_checkpoint(folder), **{"backend": "native"} | options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is none of llama, mistral"),
        ({"hidden_act": "mish"}, "activation 'mish' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is not supported"),
        ({"rope_scaling": {"type": "spiral"}}, "'spiral' is not supported"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 2}, "'linear_attention' are not supported"),
        ({"hidden_size": "wide"}, "hidden_size must be a whole number"),
        ({"vocab_size": 101}, "has shape [100, 64], but config.json implies [101, 64]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2."),
        ({"num_hidden_layers": 1}, "hold model.layers.1."),
    ],
)
def test_a_config_that_does_not_fit(folder, backend, changes, message):
    edit_config(folder, **changes)
    assert message in refusal(folder, backend=backend)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_key_value_heads": 3}, "its 4 heads are no multiple of its 3 key-value heads"),
        ({"num_key_value_heads": 8}, "its 4 heads are no multiple of its 8 key-value heads"),
        ({"head_dim": 15}, "RoPE turns 15 of a head's 15 values"),
        ({"partial_rotary_factor": 0.45}, "RoPE turns 7 of a head's 16 values"),
        ({"partial_rotary_factor": 1.5}, "RoPE turns 24 of a head's 16 values"),
        ({"partial_rotary_factor": 0}, "RoPE turns 0 of a head's 16 values"),
    ],
)
def test_heads_that_cannot_be_grouped_or_rotated_though_the_weights_fit(tmp_path, backend, config, message):
    assert message in refusal(write_tiny_llama(tmp_path, 100, **config), backend=backend)


@pytest.mark.parametrize("kept_bytes", [0, 5, 500, -1])
def test_truncated_weights(folder, backend, kept_bytes):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert f"{path} is truncated" in refusal(folder, backend=backend)


def test_missing_weights_and_a_missing_shard(folder, backend):
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    assert "has no model.safetensors" in refusal(folder, backend=backend)
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "has no two.safetensors" in refusal(folder, backend=backend)


def test_integer_weights(folder, backend):
    path = folder / "model.safetensors"
    save_file({name: tensor.astype(np.int8) for name, tensor in load_file(path).items()}, path)
    assert "is stored as I8" in refusal(folder, backend=backend)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "abacus"}, "no backend 'abacus'"),
        ({"dtype": "float8"}, "'float8'"),
        ({"dtype": "float8", "backend": "torch"}, "'float8'"),
        ({"threads": 0}, "threads must be"),
        ({"max_model_len": 4096}, "from 2 to 2048"),
        ({"max_model_len": 2048, "cache_size": 1e-5}, "raise the cache size or lower max_model_len"),
    ],
)
def test_a_wrong_option(folder, backend, options, message):
    assert message in refusal(folder, **{"backend": backend} | options)


def test_a_small_cache_shortens_the_window_and_says_so(folder, backend, caplog):
    assert load_runtime(find_checkpoint(folder), backend, "float32", cache_size=2**-14).window == 128
    assert "holds 128 tokens" in caplog.text


@pytest.mark.parametrize(
    ("machine", "dtype", "changes", "backend", "why"),
    [
        ("", "float32", {}, "native", "it is the fastest on a CPU"),
        ("", "float32", {"hidden_act": "mish"}, "torch", "native and openvino cannot run the model (config.json"),
        ("cuda", "float32", {}, "torch", "it has a GPU"),
        ("cuda", "int8", {}, "native", "it is the fastest on a CPU"),
        # transformers rejects this, and the other backends have no use for it.
        ("cuda", "float32", {"initializer_range": "wide"}, "native", "torch cannot run the model"),
    ],
)
def test_auto_says_which_backend_and_why(folder, caplog, monkeypatch, machine, dtype, changes, backend, why):
    monkeypatch.setattr(backends, "_torch_has_cuda", lambda: "cuda" in machine)
    caplog.set_level(logging.DEBUG, "tokenseam.runtimes.loading")
    edit_config(folder, **changes)
    assert load_runtime(find_checkpoint(folder), dtype=dtype, cache_size=0.01).backend == backend
    (record,) = [each for each in caplog.records if each.name == "tokenseam.runtimes.loading"]
    assert f"runs on {backend} in {dtype}, because " in record.message
    assert why in record.message
    assert record.levelno == (logging.INFO if backend == "torch" or changes else logging.DEBUG)


def test_auto_gives_each_reason_once_where_no_backend_runs_the_model(folder):
    edit_config(folder, model_type="abacus")
    message = refusal(folder, backend="auto")
    assert message.count("'abacus' is none of llama") == 1
    assert "no causal model of type 'abacus'" in message


def test_a_named_backend_is_not_swapped_for_another(folder, backend):
    edit_config(folder, hidden_act="mish")
    assert refusal(folder, backend=backend).endswith(": try --backend torch")
    assert refusal(folder, backend=backend, dtype="int8").endswith("lists the models that run")


def test_float16_is_left_to_the_later_backends(folder):
    assert refusal(folder, dtype="float16").endswith(": try --backend openvino or --backend torch")


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_torch_extra_is_named_where_it_is_missing(folder, monkeypatch, backend):
    monkeypatch.setitem(sys.modules, "transformers", None)
    edit_config(folder, hidden_act="mish")
    message = refusal(folder, backend=backend)
    assert "pip install '.[torch]'" in message
    assert message.count("'mish'") == (backend == "auto")


def test_the_default_runtime_imports_no_other_backend_and_no_http_client(folder):
    script = (
        "import shutil, sys, tokenseam.llm; from tokenseam.checkpoint.files import find_checkpoint; "
        "from tokenseam.runtimes.loading import load_runtime; shutil.which = lambda name: None; "
        "print(load_runtime(find_checkpoint(sys.argv[1])).backend, {'openvino', 'torch', 'httpx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "native set()\n"


@pytest.mark.parametrize(
    ("file", "backend", "message"),
    [
        ("model-Q4_K_M.gguf", "openvino", "is a GGUF model, which openvino does not run: use --backend native"),
        ("model-Q4_K_M.gguf", "torch", "use --backend native"),
        ("openvino_model.xml", "torch", "is an OpenVINO IR, which torch does not run: use --backend openvino"),
        ("openvino_model.xml", "native", "is an OpenVINO IR, which native does not run: use --backend openvino"),
        ("model.safetensors", "llamacpp", "which llamacpp does not run"),
        ("openvino_language_model.xml", "auto", "image encoder"),
    ],
)
def test_a_format_that_the_backend_does_not_run(tmp_path, file, backend, message):
    (tmp_path / file).touch()
    assert message in refusal(tmp_path, backend=backend)


def test_an_export_beside_the_weights_is_no_obstacle(folder, backend):
    (folder / "model.gguf").touch()
    assert load_runtime(find_checkpoint(folder), backend).window == 2048


def test_paged_attention_has_the_signature_that_the_graph_uses(folder):
    runtime = load_runtime(find_checkpoint(folder), "openvino").runtime
    kernels = runtime._request.get_compiled_model().get_runtime_model().get_ops()
    kinds = [node.get_rt_info()["layerType"].astype(str) for node in kernels]
    counts = {kind: kinds.count(kind) for kind in ("PagedAttention", "RoPE", "RMS")}
    assert counts == {"PagedAttention": 2, "RoPE": 4, "RMS": 5}, f"OpenVINO {ov.__version__} compiles to {set(kinds)}"


def test_a_part_of_the_machine_is_not_pinned_to_its_first_cores(folder, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    runtime = load_runtime(find_checkpoint(folder), "openvino", threads=1, cache_size=0.01).runtime
    assert not runtime._request.get_compiled_model().get_property("ENABLE_CPU_PINNING")
