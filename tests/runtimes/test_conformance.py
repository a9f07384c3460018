"""What every backend must do, on tiny random models, against transformers' float32 logits.

A new backend is a row of BACKENDS.
"""

from collections.abc import Callable
from contextlib import contextmanager
from shutil import copytree
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from architectures import save_random
from byte_model import BOS, END, SIZE, write_byte_model
from gguf_models import write_gguf_model
from ir_model import export_ir
from random_models import save_random_model
from serving import serve_pipeline

from tokenseam import LLM, SamplingParams
from tokenseam.pipeline import load_pipeline
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.torch import loading as torch_loading

IDS = [BOS, *np.random.default_rng(0).integers(0, 256, 99).tolist()]
PROMPTS = [IDS[:1], IDS[:7], IDS[:45], [*IDS[:33], 5, 6, 7]]
OPTIONS = {"dtype": "float32", "cache_size": 0.01, "threads": 1}


class Backend(NamedTuple):
    load: Callable
    """A context manager from a model's folder to an LLM."""
    model: str = "llama"
    save: Callable = save_random_model


@contextmanager
def on_native(folder):
    yield LLM(folder, "native", **OPTIONS)


@contextmanager
def on_openvino(folder):
    yield LLM(folder, "openvino", **OPTIONS)


@contextmanager
def as_an_ir(folder):
    export_ir(copy := copytree(folder, folder.with_name(f"{folder.name}-ir")))
    yield LLM(copy, "openvino", **OPTIONS)


@contextmanager
def on_a_server(folder):
    with serve_pipeline(load_pipeline(folder, "openvino", **OPTIONS)) as served:
        yield LLM(folder, served.url)


@contextmanager
def on_llamacpp(folder):
    yield LLM(write_gguf_model(folder, folder / "model.gguf"), "llamacpp", **OPTIONS)


def on_torch(device):
    @contextmanager
    def load(folder):
        if not getattr(torch, device).is_available():
            pytest.skip(f"needs a {device.upper()} device")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch_loading, "choose_device", lambda: torch.device(device))
            llm = LLM(folder, "torch", **OPTIONS)
        yield llm

    return load


BACKENDS = {
    "native": Backend(on_native),
    "native, windows and sinks": Backend(on_native, "gpt_oss", save_random),
    "native, delta net": Backend(on_native, "qwen3_5_moe", save_random),
    "native, short convolution": Backend(on_native, "lfm2", save_random),
    "native, Mamba": Backend(on_native, "nemotron_h", save_random),
    "openvino": Backend(on_openvino),
    "openvino, IR": Backend(as_an_ir),
    "torch": Backend(on_torch("cpu")),
    "torch, windows and sinks": Backend(on_torch("cpu"), "gpt_oss"),
    "torch, hybrid": Backend(on_torch("cpu"), "lfm2"),
    "torch, recurrent": Backend(on_torch("cpu"), "mamba"),
    "llamacpp": Backend(on_llamacpp),
    "llamacpp, hybrid": Backend(on_llamacpp, "lfm2"),
    "llamacpp, recurrent": Backend(on_llamacpp, "mamba"),
    "remote": Backend(on_a_server),
    "cuda": Backend(on_torch("cuda")),
    "cuda, hybrid": Backend(on_torch("cuda"), "lfm2"),
    "mps": Backend(on_torch("mps")),
}


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture(scope="module")
def folder(backend, tmp_path_factory):
    folder = write_byte_model(tmp_path_factory.mktemp("model"))
    if backend.model != "llama":
        # llama.cpp runs only a Mamba that is twice as wide inside.
        sizes = {"vocab_size": SIZE, "intermediate_size": 64}
        backend.save(folder, backend.model, bos_token_id=BOS, eos_token_id=END, **sizes)
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    """From ids to the log-probabilities after each of them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    @torch.inference_mode()
    def logprobs(ids):
        return model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(1).numpy()

    return logprobs


@pytest.fixture(scope="module")
def loaded(backend, folder):
    with backend.load(folder) as llm:
        yield llm


@pytest.fixture
def llm(loaded):
    loaded._pipeline.engine.reset()
    yield loaded
    loaded._pipeline.engine.check_integrity()


@pytest.fixture
def runtime(backend, loaded):
    if backend.load is on_a_server:
        pytest.skip("a server keeps its caches to itself")
    loaded._pipeline.engine.reset()
    return loaded._pipeline.engine.runtime


def greedy(**options):
    return SamplingParams(**{"temperature": 0, "max_tokens": 8, "ignore_eos": True} | options)


def assert_greedy(reference, prompt, ids, allowed=range(SIZE)):
    rows = reference(prompt + ids)[len(prompt) - 1 : -1]
    assert ids
    assert (rows[:, allowed].max(1) - rows[range(len(ids)), ids]).max() < 0.001


def extend(runtime, reference, *growths):
    """Run each (cache, ids that it should hold, new ids) in one step, and check all the logits."""
    for cache, held, new in growths:
        assert runtime.reserve(cache, len(held + new))
    results = runtime.forward([Chunk(cache, new, logit_rows=len(new)) for cache, _, new in growths])
    for (_, held, new), result in zip(growths, results, strict=True):
        ours = torch.tensor(result.logits).log_softmax(1).numpy()
        assert np.abs(ours - reference(held + new)[len(held) :]).max() < 0.001


def test_greedy_generation_in_a_batch(llm, reference):
    for prompt, result in zip(PROMPTS, llm.generate(PROMPTS, greedy()), strict=True):
        (output,) = result.outputs
        assert (len(output.token_ids), output.finish_reason) == (8, "length")
        assert_greedy(reference, prompt, output.token_ids)


def test_samples_carry_the_models_logprobs_and_follow_their_seed(llm, reference):
    params = SamplingParams(n=3, seed=1, max_tokens=5, ignore_eos=True, logprobs=2)
    outputs = llm.generate(IDS[:21], params)[0].outputs
    assert len({tuple(output.token_ids) for output in outputs}) == 3
    for output in outputs:
        rows = reference(IDS[:21] + output.token_ids)[20:-1]
        for row, token, ours in zip(rows, output.token_ids, output.logprobs, strict=True):
            assert ours.logprob == pytest.approx(row[token], abs=0.001)
    again = llm.generate([IDS[:40], IDS[:21]], params)[1].outputs
    assert [output.token_ids for output in again] == [output.token_ids for output in outputs]


def test_prompt_logprobs(llm, reference):
    (result,) = llm.generate(IDS[:40], greedy(max_tokens=1, prompt_logprobs=3))
    assert result.prompt_logprobs[0] is None
    for row, token, ours in zip(reference(IDS[:39]), IDS[1:40], result.prompt_logprobs[1:], strict=True):
        assert ours.logprob == pytest.approx(row[token], abs=0.001)
        assert [each.logprob for each in ours.top] == pytest.approx(np.sort(row)[:-4:-1], abs=0.001)
        assert [each.logprob for each in ours.top] == pytest.approx(row[[t.token_id for t in ours.top]], abs=0.001)


def test_scoring_with_shared_prefixes(llm, reference):
    best = int(reference(IDS[:37])[-1].argmax())
    pairs = [(IDS[:37], choice) for choice in ([best], [1], [1, 2, 3], [1, 2, 4, 5], IDS[37:90])]
    pairs += [(IDS[:1], IDS[1:9]), ([*IDS[:20], 9, 9], [8, 7])]
    scores = llm.score(pairs)
    for (context, choice), score in zip(pairs, scores, strict=True):
        rows = reference(context + choice)[len(context) - 1 : -1]
        expected = rows[range(len(choice)), choice].sum()
        assert score.logprob == pytest.approx(expected, abs=0.002 + 0.0001 * len(choice))
        assert score.is_greedy == (rows.argmax(1).tolist() == choice)
    assert scores[0].is_greedy


def test_eos_ends_an_output(llm):
    (output,) = llm.generate(IDS[:9], greedy(ignore_eos=False, min_tokens=3, logit_bias={END: 100}))[0].outputs
    assert (len(output.token_ids), output.token_ids[-1], output.finish_reason) == (4, END, "stop")
    assert "<|end|>" not in output.text
    (output,) = llm.generate(IDS[:9], greedy(logit_bias={END: 100}))[0].outputs
    assert (output.token_ids, output.finish_reason) == ([END] * 8, "length")


def test_a_ban_changes_the_output_only_from_the_banned_phrase_on(llm, reference):
    prompt, letters = [BOS, *b"Thirty ids, and then letters:"], list(b"abcdefgh")
    options = {"allowed_token_ids": letters, "max_tokens": 10, "logprobs": 0}
    free = llm.generate(prompt, greedy(**options))[0].outputs[0]
    assert_greedy(reference, prompt, free.token_ids, letters)
    phrase = free.text[3:6]
    (output,) = llm.generate(prompt, greedy(bad_words=[phrase], bad_words_match_inside=True, **options))[0].outputs
    assert phrase not in output.text
    assert len(output.token_ids) == 10
    assert output.text.startswith(free.text[: free.text.index(phrase)])
    # Whatever was withdrawn has left no trace in the cache.
    rows = reference(prompt + output.token_ids)[len(prompt) - 1 : -1]
    assert [each.logprob for each in output.logprobs] == pytest.approx(rows[range(10), output.token_ids], abs=0.001)


@pytest.mark.parametrize("length", [0, 1, 32, 37, 50])
def test_a_fork_and_its_parent_grow_apart(runtime, reference, length):
    parent = runtime.new_cache()
    extend(runtime, reference, (parent, [], IDS[:50]))
    free = runtime.free_tokens
    start = runtime.resumable(parent, length)
    child = runtime.fork(parent, start)
    assert runtime.free_tokens == free
    extend(runtime, reference, (child, IDS[:start], [*IDS[start:length], 1, 2, 3]), (parent, IDS[:50], [4]))
    runtime.release(parent)
    extend(runtime, reference, (child, [*IDS[:length], 1, 2, 3], [5]))
    runtime.release(child)
    runtime.check_integrity([])
    assert runtime.free_tokens == runtime.capacity


@pytest.mark.parametrize("length", [0, 32, 49])
def test_truncation_forgets_the_tail_and_spares_a_fork(runtime, reference, length):
    cache = runtime.new_cache()
    extend(runtime, reference, (cache, [], IDS[:50]))
    fork = runtime.fork(cache, 50)
    runtime.truncate(cache, start := runtime.resumable(cache, length))
    extend(runtime, reference, (cache, IDS[:start], [*IDS[start:length], 1, 2]))
    extend(runtime, reference, (fork, IDS[:50], [3]), (cache, [*IDS[:length], 1, 2], [4]))
    runtime.check_integrity([cache, fork])


def test_one_chunk_wants_targets_and_logits_and_another_nothing(runtime, reference):
    silent, cache = runtime.new_cache(), runtime.new_cache()
    assert runtime.reserve(silent, 5)
    assert runtime.reserve(cache, 9)
    targets = [(2, 7), (2, 8), (8, 7)]
    nothing, result = runtime.forward([Chunk(silent, IDS[:5]), Chunk(cache, IDS[:9], 2, targets)])
    assert (len(nothing.logits), nothing.logprobs) == (0, [])
    expected = reference(IDS[:9])
    assert [each.value for each in result.logprobs] == pytest.approx([expected[at] for at in targets], abs=0.001)
    assert torch.tensor(result.logits).log_softmax(1).numpy() == pytest.approx(expected[7:], abs=0.001)
    extend(runtime, reference, (silent, IDS[:5], [1]))


def test_a_full_cache_refuses_and_changes_nothing(runtime):
    cache = runtime.new_cache()
    assert not runtime.reserve(cache, runtime.capacity + 1)
    assert runtime.free_tokens == runtime.capacity
    assert runtime.reserve(cache, runtime.capacity)
    assert runtime.free_tokens == 0
