"""llama.cpp's limits, on tiny random models. What every backend must do is in test_conformance.py."""

import logging
import random
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from byte_model import BOS, END, SIZE, write_byte_model
from gguf import LlamaFileType
from gguf_models import byte_metadata, write_gguf, write_gguf_model
from random_models import save_random_model
from vocabularies import user

from tokenseam import LLM, SamplingParams, TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.llamacpp import loading

IDS = np.random.default_rng(0).integers(0, 256, 1200).tolist()
OPTIONS = {"backend": "llamacpp", "cache_size": 0.001, "threads": 1}
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
KINDS = {
    "llama": {},
    # llama.cpp takes GELU from a 16-bit table, so Gemma's logits are less exact.
    "gemma2": {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 50.0},
    "lfm2": {},
    "mamba": {"intermediate_size": 64},
    "phi3": {
        "original_max_position_embeddings": 256,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.0] * 4,
            "long_factor": [4.0] * 4,
            "attention_factor": 1.0,
        },
    },
}


class Tiny:
    def __init__(self, folder, kind):
        self.folder = write_byte_model(folder)
        if kind != "llama":
            save_random_model(folder, kind, vocab_size=SIZE, bos_token_id=BOS, eos_token_id=END, **KINDS[kind])
        self.file = write_gguf_model(folder, folder / "model.gguf")
        self.tolerance = 0.01 if kind == "gemma2" else 0.001
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")

    @torch.inference_mode()
    def logprobs(self, ids):
        return self._model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(1).numpy()

    def runtime(self, capacity=2048, window=None):
        return loading.load(find_checkpoint(self.file), "float32", window, 1, lambda *_: capacity)[0]

    def step(self, runtime, *growths, **options):
        """Run each (cache, ids that it should hold, new ids) at once, and check all the logits."""
        for each, held, new in growths:
            assert runtime.reserve(each, len(held + new))
        results = runtime.forward([Chunk(each, new, len(new), **options) for each, _, new in growths])
        for (_, held, new), result in zip(growths, results, strict=True):
            ours = torch.tensor(result.logits).log_softmax(1).numpy()
            assert np.abs(ours - self.logprobs(held + new)[len(held) :]).max() < self.tolerance


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda kind="llama": Tiny(tmp_path_factory.mktemp(kind), kind))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2", "mamba"])
def test_random_forks_and_cuts_over_few_sequences_and_cells(tiny, kind, monkeypatch):
    monkeypatch.setattr(loading, "MAX_SEQUENCES", 6)
    monkeypatch.setattr(loading, "MIN_STATES", 6)
    model, rng = tiny(kind), random.Random(0)
    runtime, held, replayed = model.runtime(512), {}, 0
    for _ in range(25):
        growths = []
        for parent in rng.choices([None, *held], k=3):
            ids = held[parent][: rng.choice([999, rng.randrange(150)])] if parent else []
            start = runtime.resumable(parent, len(ids)) if parent else 0
            fork = runtime.fork(parent, start) if parent else runtime.new_cache()
            new = ids[start:] + rng.choices(range(3), k=rng.choice([1, 1, 2, 40]))
            if runtime.reserve(fork, start + len(new)):
                growths.append((fork, ids[:start], new))
                replayed += len(ids) - start
            else:
                runtime.release(fork)
        if held:
            cut = rng.choice(list(held))
            held[cut] = held[cut][: rng.choice([-1, -3, 20])]
            runtime.truncate(cut, len(held[cut]))
        model.step(runtime, *growths, snapshot_at=rng.sample(range(60), 2))
        held = {each: held[each] for each in rng.sample(list(held), len(held))}
        for each, ids, new in growths:
            held[runtime.store(each, len(ids + new))] = ids + new
            runtime.release(each)
        while len(held) > 10 or runtime.free_tokens < 64:
            runtime.release(gone := next(iter(held)))
            del held[gone]
        runtime.check_integrity(list(held))
    assert replayed


def test_a_chunk_longer_than_a_batch(tiny):
    model = tiny()
    runtime, expected = model.runtime(), model.logprobs(IDS[:1030])
    short, long = runtime.new_cache(), runtime.new_cache()
    assert runtime.reserve(short, 3)
    assert runtime.reserve(long, 1030)
    targets = [(0, 5), (508, 6), (508, 7), (509, 6), (1025, 8)]
    _, result = runtime.forward([Chunk(short, IDS[:3]), Chunk(long, IDS[:1030], 20, targets)])
    assert [each.value for each in result.logprobs] == pytest.approx([expected[at] for at in targets], abs=0.001)
    assert torch.tensor(result.logits).log_softmax(1).numpy() == pytest.approx(expected[-20:], abs=0.001)


def test_more_forks_than_llama_cpp_has_sequences_share_their_start(tiny):
    model = tiny()
    llm = LLM(model.file, dtype="float32", **OPTIONS | {"cache_size": 0.02})
    params = SamplingParams(n=100, seed=0, max_tokens=3, ignore_eos=True, logprobs=0, allowed_token_ids=[0, 1])
    expected = cache(lambda *ids: model.logprobs([*IDS[:35], *ids])[range(34, 37), ids])
    for output in (output for result in llm.generate([IDS[:35]] * 3, params) for output in result.outputs):
        assert [each.logprob for each in output.logprobs] == pytest.approx(expected(*output.token_ids), abs=0.001)
    assert llm.stats.replayed_tokens == 0
    assert llm.generate([*IDS[:21], 1, 2], GREEDY)[0].num_cached_tokens == 21
    llm._pipeline.engine.check_integrity()


def test_a_state_kept_inside_a_chunk_shares_its_cells(tiny):
    """Two copies would not fit together."""
    model = tiny("lfm2")
    runtime = model.runtime(256)
    first = runtime.new_cache()
    model.step(runtime, (first, [], IDS[:200]), snapshot_at=[150])
    early, late = runtime.fork(first, 150), runtime.fork(first, 200)
    runtime.release(first)
    model.step(runtime, (late, IDS[:200], [1]), (early, IDS[:150], [2]))
    model.step(runtime, (late, [*IDS[:200], 1], [3]), (early, [*IDS[:150], 2], [4]))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2", "mamba"])
def test_scoring_and_sampling_replay_nothing(tiny, kind):
    llm = LLM(tiny(kind).file, **OPTIONS | {"cache_size": 0.01})
    starts = [[*IDS[:30], *IDS[100 * number : 100 * number + 20]] for number in range(1, 4)]
    llm.score([(start, choice) for start in starts for choice in ([1, 2], [3, 4, 5], [3, 4, 6, 7])])
    llm.generate(IDS[500:530], SamplingParams(n=3, seed=0, max_tokens=5, ignore_eos=True))
    assert llm.stats.replayed_tokens == 0


@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2", "mamba"])
def test_bans_guesses_and_shared_prompts_in_a_full_cache(tiny, kind, monkeypatch):
    monkeypatch.setattr(loading, "MAX_SEQUENCES", 6)
    monkeypatch.setattr(loading, "MIN_STATES", 6)
    model, rng = tiny(kind), random.Random(0)
    llm = LLM(model.file, dtype="float32", max_model_len=128, prompt_lookup=True, **OPTIONS)
    engine = llm._pipeline.engine
    rules = {"allowed_token_ids": list(b"ab"), "bad_words": ["abba"], "bad_words_match_inside": True}
    params = SamplingParams(n=2, seed=0, max_tokens=30, logprobs=0, **rules)
    for _ in range(4):
        prompts = [IDS[: rng.randrange(60)] + rng.choices(b"ab", k=rng.randint(1, 35)) for _ in range(6)]
        for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
            for output in result.outputs:
                rows = model.logprobs(prompt + output.token_ids)[len(prompt) - 1 : -1]
                expected = rows[range(len(rows)), output.token_ids]
                assert [each.logprob for each in output.logprobs] == pytest.approx(expected, abs=model.tolerance)
        engine.check_integrity()
    assert llm.stats.drafted_tokens > llm.stats.accepted_tokens


def test_no_more_sequences_run_than_a_recurrent_model_has_states_for(tiny):
    llm = LLM(tiny("lfm2").file, **OPTIONS)
    engine = llm._pipeline.engine
    assert engine.runtime.max_sequences < 12
    llm.generate([IDS[start : start + 9] for start in range(12)], GREEDY)
    assert llm.stats.replayed_tokens == 0


def test_a_wrong_draft_costs_a_recurrent_model_only_the_accepted_ids(tiny):
    model = tiny("mamba")
    runtime, ids = model.runtime(8192), IDS[:50]
    model.step(runtime, (only := runtime.new_cache(), [], ids))
    for token in range(5):
        model.step(runtime, (only, ids[: only.length], [*ids[only.length :], token, 8, 9]), draft_tokens=2)
        runtime.truncate(only, runtime.resumable(only, len(ids := [*ids, token])))
        assert len(ids) - only.length == 1
        model.step(runtime, (only, ids[:-1], [token]))


@pytest.mark.parametrize(("window", "length"), [(256, 100), (1024, 300)])
def test_the_window_and_not_the_cache_settles_longrope(tiny, window, length):
    model = tiny("phi3")
    runtime = model.runtime(4096, window)
    model.step(runtime, (runtime.new_cache(), [], IDS[:length]))


def test_a_file_alone_chats_as_its_source_does_and_llama_cpp_prints_nothing(tiny, capfd):
    model = tiny()
    capfd.readouterr()
    ours = LLM(model.file, dtype="float32", **OPTIONS).chat(user("hello <|end|>"), GREEDY)[0]
    assert capfd.readouterr() == ("", "")
    theirs = LLM(model.folder, dtype="float32", **OPTIONS | {"backend": "openvino"}).chat(
        user("hello <|end|>"), GREEDY
    )[0]
    assert (ours.prompt_token_ids, ours.outputs[0].token_ids) == (theirs.prompt_token_ids, theirs.outputs[0].token_ids)


def test_a_split_file_is_named_by_its_folder_or_any_shard(tiny, tmp_path):
    write_gguf_model(tiny().folder, tmp_path / "model.gguf", split_max_tensors=8)
    files = sorted(tmp_path.iterdir())
    expected = LLM(tiny().file, **OPTIONS).generate("Hi", GREEDY)[0].outputs[0].token_ids
    for name in (tmp_path, files[0], files[2]):
        assert LLM(name, **OPTIONS).generate("Hi", GREEDY)[0].outputs[0].token_ids == expected
    files[1].unlink()
    with pytest.raises(TokenseamError, match=r"has no model-00002-of-00003\.gguf"):
        LLM(files[0], **OPTIONS)


@pytest.mark.parametrize(
    ("dtype", "name", "token_bytes"),
    [("auto", "", 256), ("bfloat16", " with a bfloat16 cache", 256), ("float32", " with a float32 cache", 512)],
)
def test_dtype_is_the_precision_of_the_cache(tiny, tmp_path, dtype, name, token_bytes):
    path = write_gguf_model(tiny().folder, tmp_path / "a.gguf", {"general.file_type": int(LlamaFileType.MOSTLY_Q4_K_M)})
    asked = []
    runtime, reported, window = loading.load(find_checkpoint(path), dtype, None, 1, lambda *a: asked.append(a) or 300)
    assert (reported, window) == (f"Q4_K_M{name}", 300)
    assert asked == [(2048, pytest.approx(token_bytes, abs=32))]
    only = runtime.new_cache()
    assert runtime.reserve(only, 20)
    (result,) = runtime.forward([Chunk(only, IDS[:20], targets=[(19, 0)])])
    assert result.logprobs[0].value == pytest.approx(tiny().logprobs(IDS[:20])[-1, 0], abs=0.2)


@pytest.mark.parametrize(
    ("metadata", "options", "message"),
    [
        ({}, {"dtype": "int8"}, "int8"),
        ({}, {"dtype": "Q4_K_M"}, "a file of the type that you want"),
        ({}, {"max_model_len": 2049}, "max_model_len"),
        ({"llama.attention.causal": False}, {}, "not a causal language model"),
        ({"llama.pooling_type": 1}, {}, "an embedding model"),
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"llama.feed_forward_length": 97}, {}, "cannot load .*wrong shape"),
        ({"tokenizer.ggml.pre": "new"}, {}, "unknown pre-tokenizer type: 'new'.*upgrade llama-cpp-python"),
    ],
)
def test_refusals(tiny, tmp_path, metadata, options, message):
    with pytest.raises(TokenseamError, match=message):
        LLM(write_gguf_model(tiny().folder, tmp_path / "model.gguf", metadata), **OPTIONS | options)


def test_files_without_all_their_weights_are_refused(tiny, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(tiny().file.read_bytes()[:-500])
    with pytest.raises(TokenseamError, match=r"bytes are missing.*download it again"):
        LLM(cut, **OPTIONS)
    with pytest.raises(TokenseamError, match="unknown model architecture: 'new'"):
        LLM(write_gguf(tmp_path / "new.gguf", byte_metadata(tiny().folder), family="new"), **OPTIONS)


def test_the_files_sampling_defaults_apply_or_are_named(tiny, tmp_path, caplog):
    settings = {"temp": 0.7, "top_k": 1, "penalty_repeat": 1.1, "mirostat": 2}
    metadata = {f"general.sampling.{name}": value for name, value in settings.items()}
    with caplog.at_level(logging.WARNING):
        llm = LLM(write_gguf_model(tiny().folder, tmp_path / "model.gguf", metadata), **OPTIONS)
    assert llm._pipeline.defaults.items() >= {"temperature": 0.7, "top_k": 1, "repetition_penalty": 1.1}.items()
    assert "sets mirostat, which is not applied" in caplog.text
    outputs = llm.generate("Hi", SamplingParams(n=2, max_tokens=6, ignore_eos=True))[0].outputs
    assert outputs[0].token_ids == outputs[1].token_ids


def test_the_window_ends_at_a_sliding_window_that_llama_cpp_ignores(tmp_path, caplog):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "original_max_position_embeddings": 1024}
    save_random_model(write_byte_model(tmp_path), "phi3", vocab_size=SIZE, sliding_window=40, **rope)
    assert LLM(write_gguf_model(tmp_path, tmp_path / "model.gguf"), "llamacpp", cache_size=0.01).max_model_len == 40
    assert "ignores its sliding window" in caplog.text


def test_a_file_beside_the_original_weights_has_no_say(tmp_path):
    (write_byte_model(tmp_path) / "model.gguf").write_bytes(b"half a download")
    assert LLM(tmp_path, cache_size=0.01).dtype in ("float32", "bfloat16")
