"""int8 weights stay close to the originals, and OpenVINO's file of them is never stale or half written."""

import numpy as np
import pytest
from architectures import edit_config, expected_logits, load, our_logits, save_random
from safetensors.numpy import load_file, save_file
from tiny_model import write_tiny_llama

from tokenseam import Codec, TokenseamError
from tokenseam.runtimes.native.kernels.byte_products import has_byte_dot
from tokenseam.runtimes.native.processor import host_target
from tokenseam.runtimes.openvino import int8

TEXT = (
    "The harbour was quiet when the ferry came in, an hour late and low in the water. Its captain, who had crossed the "
    "strait every day for thirty years, said that he had never seen such a tide. Tides are caused by the pull of the "
    "moon and the sun, and are highest when the two stand in one line with the earth. By noon the passengers had gone "
    "ashore, the cargo of apples and timber lay on the quay, and the crew sat down to a meal of bread and fish soup."
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENSEAM_CACHE", str(tmp_path / "cache"))
    return write_tiny_llama(tmp_path / "model", 100)


def logits(folder):
    return our_logits(load(folder, backend="openvino", dtype="int8"), [1, 2, 3])


def kept(folder):
    return [path for path in folder.with_name("cache").rglob("*") if path.is_file() and path.name != "lock"]


def test_each_weight_is_within_half_a_step():
    matrix = np.random.default_rng(0).normal(size=(1500, 40)).astype(np.float32)
    matrix[0], matrix[1], matrix[2] = 0, np.abs(matrix[1]) + 5, -3
    levels, zeros, scales = int8.quantize(matrix)
    assert (np.abs((levels.astype(np.float32) - zeros) * scales - matrix) <= scales * 0.501).all()
    assert (scales[3:, 0] <= np.ptp(matrix[3:], axis=1) / 254).all()


@pytest.mark.parametrize("backend", ["native", "openvino"])
@pytest.mark.parametrize("name", ["llama with biases", "phi3", "gemma2", "gpt2"])
def test_logits_stay_close(tmp_path, name, backend):
    expected = expected_logits(save_random(tmp_path, name))
    error = np.abs(our_logits(load(tmp_path, backend=backend, dtype="int8")) - expected).mean()
    assert 1e-4 < error < 0.05 * expected.std()


def test_native_stays_close_to_a_real_models_distribution(smollm):
    ids = Codec.load(smollm).encode(TEXT)

    def logprobs(backend, dtype):
        logits = our_logits(load(smollm, backend=backend, dtype=dtype, cache_size=0.05, max_model_len=256), ids)
        return logits - np.logaddexp.reduce(logits.astype(float), 1, keepdims=True)

    exact = logprobs("native", "float32")
    ours, theirs = ((np.exp(exact) * (exact - logprobs(name, "int8"))).sum(1).mean() for name in ("native", "openvino"))
    # Only with VNNI does OpenVINO round its activations too. 0.0062 is its divergence there on SmolLM2-360M.
    assert 0 < ours <= (min(theirs, 0.0062) if has_byte_dot(host_target()) else 0.0062)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.down_proj.weight", "lm_head.weight"])
def test_native_refuses_weights_that_integers_would_hide(folder, name, value):
    tensors = load_file(folder / "model.safetensors")
    tensors[name][-1, -1] = value
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(TokenseamError, match="hold NaN or infinity") as caught:
        load(folder, backend="native", dtype="int8")
    assert ("the head weights hold" if "head" in name else "the down weights of layer 1 hold") in str(caught.value)


def test_a_second_load_reads_the_file(folder, monkeypatch):
    first = logits(folder)
    monkeypatch.delattr(int8, "quantize")
    assert (logits(folder) == first).all()


def test_new_weights_replace_the_file(folder):
    first = logits(folder)
    write_tiny_llama(folder, 100, seed=1)
    ours = logits(folder)
    assert (
        np.abs(ours - our_logits(load(folder, backend="openvino"), [1, 2, 3])).mean() < np.abs(ours - first).mean() / 10
    )
    assert len(kept(folder)) == 1


def test_a_truncated_file_is_made_again(folder):
    first = logits(folder)
    (path,) = kept(folder)
    path.write_bytes(path.read_bytes()[:-9])
    assert (logits(folder) == first).all()


def test_a_failed_write_leaves_nothing_and_the_model_runs(folder, monkeypatch, caplog):
    def fill_the_disk(tensors, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(int8, "save_file", fill_the_disk)
        first = logits(folder)
    assert "No space left on device" in caplog.text
    assert not kept(folder)
    assert (logits(folder) == first).all()


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_torch_never_stands_in_unquantized(folder, backend):
    edit_config(folder, hidden_act="mish")
    with pytest.raises(TokenseamError, match="mish" if backend == "auto" else "only native and openvino quantize"):
        load(folder, backend=backend, dtype="int8")
