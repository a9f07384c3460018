"""The torch backend: which models are packed, that all keep their own logits, and what it refuses to load."""

import json
import logging
import os

import numpy as np
import pytest
import torch
from random_models import save_random_model
from safetensors.torch import load_file

from tokenseam import LLM, TokenseamError
from tokenseam.checkpoint.files import Checkpoint, find_checkpoint
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.loading import load_runtime
from tokenseam.runtimes.logprobs import reduce_targets
from tokenseam.runtimes.torch import layout, single
from tokenseam.runtimes.torch.logprobs import answer
from tokenseam.runtimes.torch.packed import PackedRuntime
from tokenseam.runtimes.torch.single import Pace

IDS = np.random.default_rng(0).integers(3, 97, 600).tolist()
# None stands for packed.
PACES = {
    **dict.fromkeys(["gemma2", "gpt_oss", "qwen2_moe", "deepseek_v3", "gpt_neox", "phi3"]),
    **dict.fromkeys(["llama4_text", "bloom", "lfm2", "bamba"], Pace.PIECES),
    "mamba": Pace.TOKENS,
    **dict.fromkeys(["recurrent_gemma", "openai-gpt"], Pace.WHOLE),
}


def load(folder, dtype="float32", **options):
    return load_runtime(find_checkpoint(folder), "torch", dtype, **{"cache_size": 0.01, "threads": 1} | options)


def refusal(folder, **options):
    with pytest.raises(TokenseamError) as caught:
        load(folder, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pace_of(runtime):
    return None if isinstance(runtime, PackedRuntime) else runtime._pace


def expected_logits(model, ids):
    with torch.inference_mode():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def grow(runtime, cache, ids, rows=1, keep=()):
    assert runtime.reserve(cache, cache.length + len(ids))
    return runtime.forward([Chunk(cache, ids, rows, snapshot_at=keep)])[0].logits


def assert_same_logits(runtime, model, ends=(20, 21, 23, 50, 59, 60)):
    """In uneven chunks, each on a fork, and beside an unrelated sequence."""
    cache, other, rows = runtime.new_cache(), runtime.new_cache(), []
    for end in ends:
        new = IDS[cache.length : end]
        cache = runtime.fork(cache, cache.length)
        assert runtime.reserve(cache, end)
        assert runtime.reserve(other, other.length + 2)
        rows.append(runtime.forward([Chunk(other, [3, 4], 1), Chunk(cache, new, len(new))])[1].logits)
    expected = expected_logits(model, IDS[: ends[-1]])
    assert expected.std() > 0.1
    assert np.abs(np.concatenate(rows) - expected).max() < 0.001


def count_inputs(module):
    """A list that gains the number of tokens, or rows, in each call of the module."""
    counts = []
    module.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[1]))
    return counts


@pytest.mark.parametrize("kind", PACES)
def test_logits_equal_transformers(tmp_path, kind, caplog):
    caplog.set_level(logging.INFO, "tokenseam")
    model = save_random_model(tmp_path, kind)
    runtime = load(tmp_path).runtime
    assert pace_of(runtime) is PACES[kind]
    assert ("runs one sequence at a time" in caplog.text) == (PACES[kind] is not None)
    assert_same_logits(runtime, model)


@pytest.mark.parametrize("kind", ["gpt_oss", "lfm2", "bamba", "mamba", "recurrent_gemma"])
def test_rounding_to_16_bits_does_not_change_how_a_model_runs(tmp_path, kind):
    save_random_model(tmp_path, kind)
    assert pace_of(load(tmp_path, "bfloat16").runtime) is PACES[kind]


@pytest.mark.parametrize("kind", ["lfm2", "openai-gpt"])
def test_a_single_sequence_longer_than_a_block(tmp_path, kind):
    model = save_random_model(tmp_path, kind)
    assert_same_logits(load(tmp_path).runtime, model, ends=(590, 600))


def test_longrope_takes_its_short_factors_in_a_short_window(tmp_path):
    model = save_random_model(tmp_path, "phi3")
    assert_same_logits(load(tmp_path, max_model_len=32).runtime, model, ends=(20, 32))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_ragged_steps_over_unwritten_memory_and_with_small_batches(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(layout, "MAX_PAIRS", 400)
    monkeypatch.setattr(layout, "MAX_KEYS", 150)
    model = save_random_model(tmp_path, kind)
    runtime = load(tmp_path).runtime
    with torch.inference_mode():
        for keys, values in runtime._storage:
            keys.fill_(torch.nan)
            values.fill_(torch.nan)
    random = np.random.default_rng(0)
    held = {runtime.new_cache(): [] for _ in range(9)}
    for _ in range(4):
        chunks = [Chunk(cache, random.integers(3, 97, random.choice([1, 1, 2, 7, 40])).tolist(), 1) for cache in held]
        assert all(runtime.reserve(chunk.cache, chunk.cache.length + len(chunk.ids)) for chunk in chunks)
        for chunk, result in zip(chunks, runtime.forward(chunks), strict=True):
            held[chunk.cache] += chunk.ids
            assert np.abs(result.logits[0] - expected_logits(model, held[chunk.cache])[-1]).max() < 0.001


def test_a_step_is_one_pass_with_few_attention_calls_and_only_the_wanted_logits(tmp_path, monkeypatch):
    save_random_model(tmp_path, "llama")
    runtime = load(tmp_path).runtime
    module = runtime._model.module
    tokens, rows, calls = count_inputs(module.get_input_embeddings()), count_inputs(module.lm_head), []
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or attend(*a, **k)
    )
    chunks = [Chunk(runtime.new_cache(), IDS[: 1 + n % 9], targets=[(0, 5), (0, 6)]) for n in range(100)]
    assert all(runtime.reserve(chunk.cache, len(chunk.ids)) for chunk in chunks)
    runtime.forward(chunks)
    assert (tokens, rows) == ([sum(len(chunk.ids) for chunk in chunks)], [100])
    assert 2 <= len(calls) <= 2 * 3


def test_a_single_sequence_replays_only_what_no_state_covers(tmp_path):
    save_random_model(tmp_path, "lfm2")
    runtime = load(tmp_path).runtime
    tokens = count_inputs(runtime._model.module.get_input_embeddings())
    prompt = runtime.new_cache()
    grow(runtime, prompt, IDS[:30], keep=[30])
    first, second, early = (runtime.fork(prompt, runtime.resumable(prompt, length)) for length in (30, 30, 10))
    grow(runtime, first, [1, 2, 3])
    grow(runtime, second, [4])
    grow(runtime, first, [5])
    runtime.truncate(first, runtime.resumable(first, 32))
    grow(runtime, first, [*IDS[:30], 1, 2, 6][first.length :])
    grow(runtime, early, [*IDS[:10], 7][early.length :])
    assert tokens == [30, 3, 1, 1, 3, 11]


def test_old_states_give_way(tmp_path, monkeypatch):
    model = save_random_model(tmp_path, "lfm2")
    loaded = load(tmp_path).runtime
    monkeypatch.setattr(single, "MAX_STATES", 2)
    runtime = single.SingleRuntime(loaded._model, loaded.capacity, Pace.PIECES)
    caches = []
    for start in range(3):
        grow(runtime, cache := runtime.new_cache(), IDS[start : start + 9])
        caches.append(runtime.store(cache, 9))
        runtime.release(cache)
    assert [cache for cache in caches if runtime.resumable(cache, 9)] == caches[1:]
    again = runtime.fork(caches[0], runtime.resumable(caches[0], 9))
    assert np.abs(grow(runtime, again, IDS[:10]) - expected_logits(model, IDS[:10])[-1]).max() < 0.001


@pytest.mark.parametrize("kind", ["lfm2", "mamba"])
def test_a_state_kept_inside_a_chunk_resumes(tmp_path, kind):
    model = save_random_model(tmp_path, kind)
    runtime, expected = load(tmp_path).runtime, expected_logits(model, IDS[:30])
    grow(runtime, cache := runtime.new_cache(), IDS[:5])
    assert np.abs(grow(runtime, cache, IDS[5:30], 25, keep=[12, 20]) - expected[5:]).max() < 0.001
    assert [runtime.resumable(cache, length) for length in (11, 19, 29)] == [0, 12, 20]
    for start in (12, 20, 12):
        assert np.abs(grow(runtime, runtime.fork(cache, start), IDS[start:30]) - expected[-1]).max() < 0.001


def test_reduction_on_the_device_equals_numpys_with_ties():
    logits = np.random.default_rng(0).integers(0, 4, (3, 12)).astype(np.float32)
    chunks = [Chunk(None, [0] * 4, 0, [(1, 2), (1, 0), (3, 5)], top=5), Chunk(None, [0], 0, [(0, 1)], top=20)]
    for chunk, rows, result in zip(chunks, (logits[:2], logits[2:]), answer(chunks, torch.tensor(logits)), strict=True):
        for ours, expected in zip(result.logprobs, reduce_targets(rows, chunk.targets, chunk.top), strict=True):
            assert (ours.value, ours.is_greedy) == (pytest.approx(expected.value), expected.is_greedy)
            assert np.array(ours.top) == pytest.approx(np.array(expected.top))


def test_windows(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tokenseam")
    save_random_model(tmp_path / "llama", "llama")
    assert load(tmp_path / "llama").window == 1024
    assert load(tmp_path / "llama", cache_size=2**-15).window == 128
    assert "from 2 to 1024" in refusal(tmp_path / "llama", max_model_len=1025)
    save_random_model(tmp_path / "mamba", "mamba")
    assert load(tmp_path / "mamba").window == 2048
    assert "sets no window" in caplog.text
    assert load(tmp_path / "mamba", max_model_len=5000).window == 5000


def test_a_model_that_sees_ahead_is_refused(tmp_path):
    save_random_model(tmp_path, "bert")
    assert "is not a causal model" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "abacus"}, "no causal model of type 'abacus'"),
        ({"model_type": "t5"}, "no causal model of type 't5'"),
        ({"model_type": "bart"}, "is an encoder with a decoder"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": 98}, "has shape [97, 32], but config.json implies [98, 32]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2."),
        ({"quantization_config": {"quant_method": "abacus"}}, "quantized by 'abacus'"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, changes, message):
    save_random_model(tmp_path, "llama")
    edit_config(tmp_path, **changes)
    assert message in refusal(tmp_path)


def test_unused_weights_are_reported_and_nothing_else_is_printed(tmp_path, caplog, capfd):
    save_random_model(tmp_path, "llama")
    edit_config(tmp_path, num_hidden_layers=1)
    capfd.readouterr()
    load(tmp_path)
    assert "no use for 9 of its tensors" in caplog.text
    assert "Loading weights" not in capfd.readouterr().err


def test_damaged_and_missing_weights(tmp_path):
    save_random_model(tmp_path, "llama")
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:500])
    assert "are damaged" in refusal(tmp_path)
    path.unlink()
    assert "has no model.safetensors or pytorch_model.bin" in refusal(tmp_path)


def test_only_the_needed_files_are_fetched(tmp_path):
    save_random_model(tmp_path, "llama").save_pretrained(tmp_path / "shards", max_shard_size="30KB")
    names = {path.name for path in (tmp_path / "shards").iterdir()}
    fetched = set()
    files = frozenset(names | {"pytorch_model.bin", "modeling.py"})
    load_runtime(Checkpoint("m", files, lambda file: fetched.add(file) or tmp_path / "shards" / file), "torch")
    assert len(names) > 4
    assert fetched == names - {"generation_config.json"}


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_weights_load_and_cannot_run_code(tmp_path):
    model = save_random_model(tmp_path, "llama")
    tensors = load_file(tmp_path / "model.safetensors")
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_same_logits(load(tmp_path).runtime, model)
    torch.save(tensors | {"extra": MakesAFolder(tmp_path / "ran")}, tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "pytorch_model.bin")
    assert "hold more than tensors" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()


OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, marker = tmp_path / "model", tmp_path / "ran"
    model = save_random_model(folder, "llama")
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    edit_config(folder, auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"})
    assert_same_logits(load(folder).runtime, model)
    edit_config(folder, model_type="own")
    assert "only with --trust-remote-code" in refusal(folder)
    assert not marker.exists()
    assert_same_logits(load(folder, trust_remote_code=True).runtime, model)
    assert marker.exists()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
def test_a_config_cannot_choose_the_attention_code(tmp_path, key):
    model = save_random_model(tmp_path, "lfm2")
    edit_config(tmp_path, **{key: "no_such_attention"})
    assert_same_logits(load(tmp_path).runtime, model)


def test_a_real_model_in_16_bits_is_packed_and_knows_paris(smollm):
    llm = LLM(smollm, "torch", "bfloat16", max_model_len=64)
    assert isinstance(llm._pipeline.engine.runtime, PackedRuntime)
    ((paris, rome),) = llm.score_choices([("The capital of France is", [" Paris", " Rome"])])
    assert paris.is_greedy
    assert paris.logprob > rome.logprob + 3
