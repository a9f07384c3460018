"""A request's logits, scores and seeded outputs are equal, with ==, however it is run."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from architectures import load, save_random
from byte_model import BOS, END, SIZE, TEMPLATE, write_byte_model
from fakes import run
from serving import serve_model
from targets import HOST, TARGETS, target_for

from tokenseam import LLM, SamplingParams
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.native import loading

WINDOW = 1024
# No size is a multiple of a vector, and the MLP is wider than a block of inputs.
SHAPE = {"hidden_size": 54, "intermediate_size": 139, "num_attention_heads": 6, "max_position_embeddings": WINDOW}
FAMILIES = {"llama with biases": {"head_dim": 38}, "gemma2": {"sliding_window": 290}, "gpt2": {}}
FAMILIES |= {"qwen3_next": {}, "lfm2": {"num_key_value_heads": 3, "head_dim": 10}, "nemotron_h": {}}
RECURRENT = ("qwen3_5", "lfm2", "granitemoehybrid")
# Gemma 3's sliding layers get a pool of their own, and Granite has experts too.
CHAT_MODELS = ("llama", "gemma3", "qwen3_moe", *RECURRENT)


@pytest.fixture(params=["float32", "bfloat16", "int8"])
def dtype(request, monkeypatch):
    monkeypatch.setattr(loading, "host_target", lambda: target_for(request.param))
    return request.param


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    save_random(folder, request.param, **SHAPE | FAMILIES[request.param])
    return folder


def write_chat_model(folder, name, template=TEMPLATE):
    write_byte_model(folder, template, max_position_embeddings=WINDOW)
    if name != "llama":
        save_random(folder, name, vocab_size=SIZE, bos_token_id=BOS, eos_token_id=END, max_position_embeddings=WINDOW)
    return folder


@pytest.fixture(scope="module", params=CHAT_MODELS)
def chat_model(request, tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"), request.param)


def token_by_token(runtime, ids):
    cache, rows = runtime.new_cache(), []
    assert runtime.reserve(cache, len(ids))
    for token in ids:
        rows.append(runtime.forward([Chunk(cache, [token], 1)])[0].logits[0].copy())
    runtime.release(cache)
    return np.array(rows)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_logits_and_scores_in_any_batch_and_at_any_chunking(family, dtype, threads):
    draw = random.Random(threads)
    sequences = [draw.choices(range(97), k=length) for length in (600, 330, 70, 33, 2)]
    alone = load(family, backend="native", dtype=dtype, threads=1)
    expected = [token_by_token(alone, ids) for ids in sequences]
    assert np.isfinite(expected[0]).all()
    assert expected[0].std() > 0.1

    runtime = load(family, backend="native", dtype=dtype, threads=threads)
    caches = [runtime.new_cache() for _ in sequences]
    for _ in range(40):
        chunks, budget = {}, 512
        for index in draw.sample(range(len(sequences)), draw.randint(1, len(sequences))):
            ids, old = sequences[index], caches[index]
            # A fork from the middle is what the prefix cache, a rewind and a rejected guess all do.
            goes_back = old.length == len(ids) or (old.length and draw.random() < 0.2)
            start = runtime.resumable(old, draw.randrange(old.length)) if goes_back else old.length
            cache = caches[index] = runtime.fork(old, start)
            runtime.release(old)
            if new := ids[start : start + min(draw.choice([1, 1, 2, 7, 13, 40, 300]), budget)]:
                assert runtime.reserve(cache, start + len(new))
                targets = [(row, draw.randrange(97)) for row in range(len(new)) if draw.random() < 0.7]
                keep = [start + draw.randint(1, len(new))]
                chunks[index] = Chunk(cache, new, draw.randint(0, len(new)), targets, snapshot_at=keep)
                budget -= len(new)
        for (index, chunk), result in zip(chunks.items(), runtime.forward(list(chunks.values())), strict=True):
            rows = expected[index][chunk.cache.length - len(chunk.ids) : chunk.cache.length]
            assert np.array_equal(result.logits, rows[len(rows) - chunk.logit_rows :])
            scores = [
                (rows[at][id_] - alone.log_normalizer(rows[at]), rows[at].argmax() == id_) for at, id_ in chunk.targets
            ]
            assert [each[:2] for each in result.logprobs] == scores


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_every_processor_with_fused_arithmetic_gives_the_same_logits(family, dtype, monkeypatch):
    ids, results = random.Random(0).choices(range(97), k=300), {}
    for name, target in TARGETS.items():
        if target.has_fma:
            monkeypatch.setattr(loading, "host_target", lambda target=target: target)
            runtime = load(family, backend="native", dtype=dtype)
            cache = runtime.new_cache()
            assert runtime.reserve(cache, len(ids))
            (result,) = runtime.forward([Chunk(cache, ids, len(ids), list(enumerate(ids)))])
            results[name] = result.logits.tolist(), result.logprobs
    if len(results) < 2:
        pytest.skip("this processor has no fused multiplication and addition")
    assert [name for name, result in results.items() if result != results["host"]] == []


def requests(seed):
    draw = random.Random(seed)
    shared = [BOS, *draw.choices(range(256), k=70)]
    # Few different ids, so that prompt lookup has guesses.
    prompts = [shared[: draw.randint(1, 70)] + draw.choices(b"abc", k=draw.randint(1, 250)) for _ in range(8)]
    options = {"max_tokens": 60, "ignore_eos": True, "logprobs": 3, "allowed_token_ids": list(b"abc")}
    params = [
        SamplingParams(
            seed=draw.randrange(100),
            temperature=draw.choice([0, 0.3, 1]),
            prompt_logprobs=draw.choice([None, 2]),
            bad_words=draw.choice([[], ["abca"]]),
            bad_words_match_inside=True,
            **options,
        )
        for _ in prompts
    ]
    return prompts, params


def facts(results):
    return [(each.prompt_logprobs, [(out.token_ids, out.logprobs) for out in each.outputs]) for each in results]


def one_at_a_time(llm, prompts, params):
    results = []
    for prompt, each in zip(prompts, params, strict=True):
        llm.reset_prefix_cache()
        results += llm.generate(prompt, each)
    return results


@pytest.mark.parametrize("seed", range(2))
def test_outputs_under_batching_caching_preemption_and_speculation(chat_model, dtype, seed):
    def model(**options):
        return LLM(chat_model, "native", dtype, **{"cache_size": 0.01, "prompt_lookup": False} | options)

    prompts, params = requests(seed)
    expected = facts(one_at_a_time(model(threads=1), prompts, params))

    # It has room for every prompt's sliding window too.
    batched = model(threads=2, cache_size=0.05)
    assert facts(batched.generate(prompts, params)) == expected
    before = batched.stats.cached_tokens
    assert facts(batched.generate(prompts[::-1], params[::-1])) == expected[::-1]
    assert batched.stats.cached_tokens - before > sum(map(len, prompts)) / 2

    tokens_a_gib = batched._pipeline.engine.runtime.capacity / 0.05
    cramped = model(threads=5, cache_size=500 / tokens_a_gib, max_model_len=400)
    # The shortest go first, so that more begin than the cache can see to their ends.
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    results = cramped.generate([prompts[index] for index in order], [params[index] for index in order])
    assert facts(results) == [expected[index] for index in order]
    assert cramped.stats.preemptions

    # As on a server, where callers share shorter steps and displace one another's sequences.
    cramped.reset_prefix_cache()
    jobs = list(map(cramped._pipeline.prepare, prompts, params))
    for number, job in enumerate(jobs):
        job.request.caller = number % 3
    run(cramped._pipeline.engine, *(job.request for job in jobs))
    assert facts(job.take() for job in jobs) == expected

    guessing = model(prompt_lookup=None)
    assert facts(one_at_a_time(guessing, prompts, params)) == expected
    assert facts(guessing.generate(prompts, params)) == expected
    assert 0 < guessing.stats.accepted_tokens < guessing.stats.drafted_tokens


def test_a_draft_model_changes_no_output(chat_model, dtype, tmp_path):
    draft = write_byte_model(tmp_path, max_position_embeddings=WINDOW, num_hidden_layers=1, intermediate_size=1)
    prompts, params = requests(0)
    plain = LLM(chat_model, "native", dtype, cache_size=0.01, prompt_lookup=False)
    guessing = LLM(chat_model, "native", dtype, cache_size=0.01, draft_model=draft)
    assert facts(one_at_a_time(guessing, prompts, params)) == facts(plain.generate(prompts, params))
    assert 0 < guessing.stats.accepted_tokens < guessing.stats.drafted_tokens


@pytest.mark.parametrize("options", [{"seed": 1, "n": 3}, {"num_beams": 3, "n": 3}])
def test_a_generated_token_has_the_log_probability_that_rescoring_gives(chat_model, dtype, options):
    llm, prompt = LLM(chat_model, "native", dtype, cache_size=0.01), [BOS, *b"abcabd" * 40]
    (result,) = llm.generate(prompt, SamplingParams(max_tokens=30, ignore_eos=True, logprobs=2, **options))
    for output in result.outputs:
        llm.reset_prefix_cache()
        (rescored,) = llm.generate(prompt + output.token_ids, SamplingParams(max_tokens=0, prompt_logprobs=2))
        for field in (lambda each: each.logprob, lambda each: [top.logprob for top in each.top]):
            assert list(map(field, rescored.prompt_logprobs[len(prompt) :])) == list(map(field, output.logprobs))
        total = 0.0
        for each in output.logprobs:
            total += each.logprob
        scores = llm.score([(prompt, output.token_ids), (prompt, [*output.token_ids[:9], 5]), (prompt[:50], [7])])
        assert scores[0].logprob == total


@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.parametrize("dropped", ["", "<think>"])
def test_a_second_chat_turn_computes_what_follows_the_first_prompt(tmp_path, name, dropped):
    """Some templates end a prompt with text that they leave out of the turns before."""
    template = TEMPLATE.replace("<|assistant|>{% endif %}", f"<|assistant|>{dropped}{{% endif %}}")
    llm = LLM(write_chat_model(tmp_path, name, template), "native", "float32", cache_size=0.01, prompt_lookup=False)
    params = SamplingParams(max_tokens=20, seed=0, logprobs=1, allowed_token_ids=list(b"abc"))
    messages = [{"role": "system", "content": "Be brief. " * 20}, {"role": "user", "content": "Why? " * 40}]
    (first,) = llm.chat(messages, params)
    messages += [{"role": "assistant", "content": first.outputs[0].text}, {"role": "user", "content": "And then?"}]
    before = llm.stats.computed_tokens
    (second,) = llm.chat(messages, params)
    computed = llm.stats.computed_tokens - before - (params.max_tokens - 1)
    assert 0 < computed <= len(second.prompt_token_ids) - len(first.prompt_token_ids) + len(dropped) + 1
    llm.reset_prefix_cache()
    assert facts(llm.chat(messages, params)) == facts([second])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_the_server_answers_16_clients_as_it_answers_each_alone(smollm, dtype):
    if dtype == "bfloat16" and not HOST.has_bfloat16:
        pytest.skip("this processor has no bfloat16 arithmetic")

    def ask(served, number):
        content = f"Repeat after me, {number} times: " + "the tide is high and " * (number % 5 + 1)
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 6 + number, "seed": number}
        body |= {"temperature": number % 2, "logprobs": True, "top_logprobs": 3}
        return served.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]

    options = smollm, "--backend", "native", "--dtype", dtype
    with serve_model(*options, "--no-prompt-lookup", "--threads", 1) as served:
        expected = [ask(served, number) for number in range(16)]
    with serve_model(*options) as served, ThreadPoolExecutor(16) as clients:
        assert list(clients.map(ask, [served] * 16, range(16))) == expected
    assert all(choices[0]["logprobs"]["content"] for choices in expected)
