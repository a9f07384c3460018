"""OpenVINO IR folders. The conformance suite runs one too."""

import os
import shutil
import subprocess

import numpy as np
import openvino as ov
import pytest
from architectures import IDS, assert_close, edit_config, expected_logits, load, our_logits, save_random
from byte_model import END, TEMPLATE, write_byte_model
from ir_model import export_ir
from safetensors.numpy import save_file

from tokenseam import LLM, SamplingParams, TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.runtimes.loading import load_runtime


@pytest.fixture
def source(tmp_path):
    return write_byte_model(tmp_path / "source")


@pytest.fixture
def folder(source):
    folder = shutil.copytree(source, source.with_name("ir"))
    export_ir(folder)
    return folder


@pytest.mark.parametrize("bits", [4, 8])
def test_integer_weights_run_as_they_are(source, bits):
    folder = shutil.copytree(source, source.with_name("ir"))
    save_file(export_ir(folder, bits), source / "model.safetensors")
    assert_close(our_logits(load(folder)), our_logits(load(source)))
    # Where the processor has VNNI, auto rounds the activations too.
    expected = our_logits(load(source))
    assert np.abs(our_logits(load(folder, dtype="auto")) - expected).mean() < 0.05 * expected.std()
    assert LLM(folder, cache_size=0.01).dtype == f"int{bits}"
    assert LLM(folder, dtype="float32", cache_size=0.01).dtype == f"int{bits} in float32"


def test_an_export_may_take_32_bit_ids(source):
    folder = shutil.copytree(source, source.with_name("ir"))
    export_ir(folder, id_type=ov.Type.i32)
    assert_close(our_logits(load(folder)), our_logits(load(source)))


def test_eos_and_the_template_in_rt_info_alone(folder):
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    edit_config(folder, drop=["eos_token_id"])
    entries = '<eos_token_id value="33" /><chat_template value="{{ messages[0].content }}?" />'
    (folder / "openvino_tokenizer.xml").write_text(f"<net><rt_info>{entries}</rt_info></net>")
    params = SamplingParams(min_tokens=2, max_tokens=9, logit_bias={33: 100})
    (result,) = LLM(folder, cache_size=0.01).chat([{"role": "user", "content": "Hi"}], params)
    assert result.prompt_token_ids == list(b"Hi?")
    assert (result.outputs[0].token_ids[2:], result.outputs[0].finish_reason) == ([33], "stop")


def test_a_folder_with_no_vocabulary_asks_for_one(folder, source):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        (folder / file).unlink()
    with pytest.raises(TokenseamError, match="--tokenizer"):
        LLM(folder)
    codec = LLM(folder, tokenizer=source, cache_size=0.01).codec
    assert (codec.chat_template, codec.stop_token_ids) == (TEMPLATE, {END})


@pytest.mark.parametrize(
    "config", [{"sliding_window": 40}, {"rope_scaling": {"long_factor": [2]}, "original_max_position_embeddings": 40}]
)
def test_the_window_ends_where_the_graph_would_go_wrong(folder, caplog, config):
    edit_config(folder, **config)
    assert load_runtime(find_checkpoint(folder), cache_size=0.01).window == 40
    assert "exact only up to 40 tokens" in caplog.text
    with pytest.raises(TokenseamError, match="exact only up to 40 tokens"):
        load(folder, max_model_len=41)


def test_a_soft_cap_that_the_export_lost_is_pointed_out(folder, caplog):
    edit_config(folder, attn_logit_softcapping=50)
    load(folder)
    assert "lacks the soft cap" in caplog.text


def test_the_window_must_be_known(folder):
    (folder / "config.json").unlink()
    with pytest.raises(TokenseamError, match="give --max-model-len"):
        load(folder)
    assert our_logits(load(folder, max_model_len=200)).shape[0] == len(IDS)


@pytest.mark.parametrize("file", ["openvino_model.xml", "openvino_model.bin"])
def test_a_truncated_file(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:5000])
    with pytest.raises(TokenseamError, match=r"^[^\n]* is damaged [^\n]*$"):
        load(folder)


def test_an_export_that_keeps_no_cache(source):
    export_ir(source, stateful=False)
    with pytest.raises(TokenseamError, match="text-generation-with-past"):
        load(source)


def test_an_ir_is_not_quantized_again(folder):
    with pytest.raises(TokenseamError, match="runs as it is"):
        load(folder, dtype="int8")


@pytest.mark.parametrize("name", ["llama 3", "mistral", "qwen2", "qwen3", "phi3", "gemma3", "gpt2"])
def test_real_exports(tmp_path, name):
    exporter = os.environ.get("OPTIMUM_CLI")
    if not exporter:
        pytest.skip("needs OPTIMUM_CLI, the path of optimum-cli, which wants an environment of its own")
    model = save_random(tmp_path / "source", name)
    options = ["--task", "text-generation-with-past", "--weight-format", "fp32", "--disable-convert-tokenizer"]
    subprocess.run([exporter, "export", "openvino", "-m", tmp_path / "source", *options, tmp_path / "ir"], check=True)
    loaded = load_runtime(find_checkpoint(tmp_path / "ir"), dtype="float32", cache_size=0.01)
    assert loaded.window == 256
    assert_close(our_logits(loaded.runtime), expected_logits(model))


@pytest.mark.parametrize("file", ["openvino_model.xml", "openvino_model.bin"])
def test_one_of_its_files_is_not_the_model(folder, file):
    with pytest.raises(TokenseamError, match="give its folder"):
        LLM(folder / file)
