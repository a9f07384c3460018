"""A model's files as a broken download or a clone without Git LFS leaves them."""

import json
import re
import shutil

import numpy as np
import pytest
from byte_model import BOS, TEMPLATE, write_byte_model
from gguf_models import write_gguf_model
from safetensors.numpy import save_file

from tokenseam import LLM, Codec, TokenseamError
from tokenseam.checkpoint import zero_tail
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.checkpoint.weights import weight_paths

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
HI = [{"role": "user", "content": "Hi"}]
CAUSES = [("", "is empty"), (" \r\n", "is empty"), (POINTER, "is a Git LFS pointer"), ("{\0\0\0", "holds zero bytes")]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        *CAUSES,
        ("<!DOCTYPE html>\n<html>", "is a web page"),
        (json.dumps({"chat_template": TEMPLATE}), "is JSON"),
        (json.dumps(TEMPLATE), "is JSON"),
    ],
)
def test_a_template_that_is_none_is_named_at_the_first_chat(model, content, cause):
    (file := model / "chat_template.jinja").write_text(content)
    codec, message = Codec.load(model), re.escape(f"{file} {cause}")
    assert codec.encode("Hi") == [BOS, *b"Hi"]
    with pytest.raises(TokenseamError, match=message):
        codec.encode_chat(HI)
    with pytest.raises(TokenseamError, match=message):
        Codec.load(model, file)
    assert Codec.load(model, "chatml").encode_chat(HI)


@pytest.mark.parametrize(("content", "cause"), CAUSES)
@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json", "generation_config.json"])
def test_a_config_that_is_none_is_named(model, file, content, cause):
    (model / file).write_text(content)
    with pytest.raises(TokenseamError, match=f"/{file} {cause}"):
        LLM(model)


@pytest.mark.parametrize("file", ["model.safetensors", "openvino_tokenizer.xml"])
def test_a_pointer_in_place_of_another_file_is_named(model, file):
    (model / file).write_text(POINTER)
    with pytest.raises(TokenseamError, match=f"/{file} is a Git LFS pointer"):
        LLM(model)


def blank_out(path, count):
    path.write_bytes(path.read_bytes()[:-count] + bytes(count))


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_model_whose_tail_is_zeros_is_named_once(model, kind, caplog):
    file = model / "model.safetensors" if kind == "safetensors" else write_gguf_model(model, model.parent / "m.gguf")
    name = model if kind == "safetensors" else file
    LLM(name, cache_size=0.01)
    assert "zeros" not in caplog.text
    blank_out(file, file.stat().st_size // 2)
    LLM(name, cache_size=0.01)
    assert caplog.text.count(f"{file} ends in zeros") == 1


def weights(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def is_named(folder, caplog, file="model.safetensors"):
    caplog.clear()
    zero_tail._warn_once.cache_clear()
    weight_paths(find_checkpoint(folder), [file])
    return "ends in zeros" in caplog.text


@pytest.mark.parametrize(
    "last",
    [
        {"z.bias": zeros(64)},
        {"y.norm.weight": zeros(64), "z.norm.weight": zeros(64)},
        {"z.lora_B.weight": zeros(64, 8)},
        {"y.weight": zeros(64, 64), "z.bias": zeros(64)},
        {"z.padded_rows": np.concatenate([weights(9, 64), zeros(55, 64)])},
        {"z.padded_columns": np.concatenate([weights(9, 64), zeros(9, 32)], 1)},
        {"z.bias": np.concatenate([weights(9), zeros(55)])},
        {"y.mask": np.zeros((64, 64), bool), "z.mask": np.zeros((64, 64), bool)},
        {"z.empty": zeros(0, 4)},
    ],
)
def test_zeros_that_a_sound_file_may_end_in(tmp_path, last, caplog):
    save_file({"a.weight": weights(64, 64), **last}, tmp_path / "model.safetensors")
    assert not is_named(tmp_path, caplog)


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_model.safetensors"])
def test_a_shard_that_breaks_off_almost_anywhere_is_named(tmp_path, name, caplog):
    tensors = {f"layer{number}.weight": weights(16, 512) for number in range(4)} | {"norm.weight": weights(512)}
    (tmp_path / f"{name}.index.json").write_text(json.dumps({"weight_map": {n: f"{n}.safetensors" for n in "12"}}))
    save_file(tensors, tmp_path / "2.safetensors")
    missed = []
    for count in range(100, 130_000, 997):
        save_file(tensors, tmp_path / "1.safetensors")
        blank_out(tmp_path / "1.safetensors", count)
        missed += [] if is_named(tmp_path, caplog, name) else [count]
    assert missed == []
    assert "1.safetensors ends" in caplog.text


def test_a_sound_file_costs_one_small_read(model, monkeypatch):
    spans, zeros_begin = [], zero_tail._zeros_begin
    monkeypatch.setattr(
        zero_tail, "_zeros_begin", lambda *given: spans.append(given[2] - given[1]) or zeros_begin(*given)
    )
    weight_paths(find_checkpoint(model))
    assert spans == [64]
