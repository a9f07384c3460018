"""Through a stand-in for vLLM, the remote engine writes and scores what the local one does with the same model."""

import random
import re
from collections import Counter

import numpy as np
import pytest
from byte_model import BOS, END, LO, SIZE
from fakes import fake_llm, random_model

from tokenseam import SamplingParams, StructuredOutputsParams, TokenseamError
from tokenseam.remote import generation

LETTERS = list(b"abc ")


def letters_model(ids):
    """Writes short words of a few letters, so that stops and bans strike often."""
    logits = random_model(SIZE, spread=1.0)(ids)
    logits[LETTERS] += 6
    logits[END] += 4
    return logits


def fixed_model(weights):
    logits = np.full(SIZE, -40, np.float32)
    logits[[ord(letter) for letter in weights]] = np.log(list(weights.values()))
    return lambda ids: logits


def summary(result):
    def numbers(entries):
        return entries and [
            each and [(one.token_id, one.bytes, pytest.approx(one.logprob, abs=1e-4)) for one in (each, *each.top)]
            for each in entries
        ]

    outputs = [
        (each.text, each.token_ids, each.text_offsets, each.finish_reason, each.stop_reason, numbers(each.logprobs))
        for each in result.outputs
    ]
    return outputs, numbers(result.prompt_logprobs)


def random_options(rng):
    def word():
        return "".join(rng.choices("abc", k=rng.randint(1, 3)))

    shapes = [{"regex": "[ab]{2,9}x[0-9]c*"}, {"choice": ["cab", "dog"]}, {"json_object": True}]
    options = {
        "n": 2,
        "stop": [word() + " "],
        "stop_token_ids": [ord("c")],
        "include_stop_str_in_output": True,
        "bad_words": [word(), word()],
        "bad_words_match_inside": True,
        "min_tokens": 8,
        "ignore_eos": True,
        "no_repeat_ngram_size": rng.randint(1, 3),
        "logit_bias": {ord("a"): rng.choice([-100, 1.5, 100])},
        "allowed_token_ids": [*b"abxd1{}", END],
        "structured_outputs": StructuredOutputsParams(**rng.choice(shapes)),
        "logprobs": rng.randint(0, 3),
        "prompt_logprobs": rng.randint(0, 2),
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.3}
    if "structured_outputs" in options:
        options = {name: value for name, value in options.items() if name not in ("min_tokens", "ignore_eos")}
    # With top_k at 1, sampling is greedy too, but takes the way that tells the server of every mask.
    return options | rng.choice([{"temperature": 0}, {"temperature": 1, "top_k": 1}])


@pytest.mark.parametrize("max_listed", [1024, 24])
def test_any_mix_of_rules_gives_the_local_output(start, connect, codec, monkeypatch, max_listed):
    monkeypatch.setattr(generation, "MAX_LISTED_IDS", max_listed)
    server = start(letters_model)
    server.max_listed = max_listed
    rng = random.Random(max_listed)
    options = [random_options(rng) for _ in range(60)]
    if max_listed < SIZE:
        options = [each | {"temperature": 0} for each in options]
    params = [SamplingParams(max_tokens=14, **each) for each in options]
    prompts = [f"{number} a" for number in range(len(params))]
    ours = connect(server, max_num_seqs=8).generate(prompts, params)
    for each, result, expected in zip(
        options, ours, fake_llm(codec, letters_model).generate(prompts, params), strict=True
    ):
        assert summary(result) == summary(expected), each


def test_a_plain_output_takes_one_request_that_names_every_field_and_holds_no_text(server, connect, local):
    params = SamplingParams(temperature=0, max_tokens=30, stop=["never"], presence_penalty=1, frequency_penalty=0.5)
    assert summary(connect(server).generate("Hi", params)[0]) == summary(local.generate("Hi", params)[0])
    (body,) = server.bodies
    assert (body["prompt"], body["stop"], body["stop_token_ids"]) == ([BOS, *b"Hi"], [], [END])
    assert {"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "min_tokens", "seed"} <= set(body)


def test_a_rewind_is_one_id_under_a_bias_and_then_a_continuation(start, connect):
    def model(ids):
        logits = np.zeros(SIZE, np.float32)
        written = ids[2:]
        for script, logit in ((b"a dog ran", 5), (b"a cat sat", 9)):
            if list(script[: len(written)]) == written:
                logits[[*script, END][len(written)]] = logit
        return logits

    server = start(model)
    params = SamplingParams(temperature=0, max_tokens=20, bad_words=["cat"])
    pieces = [piece.outputs[0].text for piece in connect(server).generate_stream(">", params)]
    assert "".join(pieces) == "a dog ran"
    assert [(bytes(body["prompt"][2:]), body["max_tokens"], body["logit_bias"]) for body in server.bodies] == [
        (b"", 20, None),
        (b"a ", 1, {str(ord("c")): -100}),
        (b"a d", 17, None),
    ]


def test_a_ban_holds_where_the_bias_is_too_weak(start, connect, codec):
    logits = np.full(SIZE, -500, np.float32)
    logits[list(b"xy")] = 0, -200
    params = SamplingParams(temperature=0, max_tokens=3, bad_words=["x"], bad_words_match_inside=True)
    assert connect(start(lambda ids: logits)).generate("a", params)[0].outputs[0].text == "yyy"


@pytest.mark.parametrize(
    ("options", "share_of_b"),
    [
        ({"structured_outputs": StructuredOutputsParams(choice=["b", "c", "d"])}, 0.6),
        ({"bad_words": ["a"]}, 0.6),
        # Cutting to two before the mask would leave b alone.
        ({"structured_outputs": StructuredOutputsParams(choice=["b", "c", "d"]), "top_k": 2}, 2 / 3),
    ],
)
def test_sampling_under_a_mask_keeps_the_odds(start, connect, options, share_of_b):
    llm = connect(start(fixed_model({"a": 10, "b": 6, "c": 3, "d": 1})), max_num_seqs=8)
    results = llm.generate([">"] * 2, [SamplingParams(n=128, seed=seed, max_tokens=1, **options) for seed in (1, 2)])
    counts = Counter(output.text for result in results for output in result.outputs)
    assert set(counts) == set("bc" if "top_k" in options else "bcd")
    assert counts["b"] / 256 == pytest.approx(share_of_b, abs=0.09)


def test_a_mask_too_wide_to_send_still_holds_and_is_warned_of(start, connect, monkeypatch, caplog):
    monkeypatch.setattr(generation, "MAX_LISTED_IDS", 20)
    generation._warn_of_inexact_sampling.cache_clear()
    server = start()
    server.max_listed = 20
    shape = StructuredOutputsParams(regex="[a-z]{5}")
    params = SamplingParams(n=4, seed=0, top_p=0.9, max_tokens=9, structured_outputs=shape)
    assert all(re.fullmatch("[a-z]{5}", output.text) for output in connect(server).generate("a", params)[0].outputs)
    assert caplog.text.count("other odds") == 1


def test_min_tokens_with_top_k_does_not_cost_a_request_for_each_token(server, connect):
    params = SamplingParams(seed=0, top_k=5, min_tokens=30, max_tokens=40, logit_bias={END: 50})
    assert len(connect(server).generate("a", params)[0].outputs[0].token_ids) == 31
    assert len(server.bodies) == 3


def test_a_seed_repeats_and_outputs_differ(server, connect):
    llm = connect(server)

    def outputs(seed):
        params = SamplingParams(n=3, seed=seed, max_tokens=8, top_k=np.int64(50), temperature=np.float32(1))
        return [tuple(output.token_ids) for output in llm.generate("a", params)[0].outputs]

    assert outputs(2**64 - 1) == outputs(2**64 - 1)
    assert len({*outputs(2**64 - 1), *outputs(-5)}) == 6


def test_scores_are_the_local_ones_up_to_the_edge_of_the_window(server, connect, local):
    llm = connect(server)
    greedy = local.generate([5], SamplingParams(temperature=0, max_tokens=3))[0].outputs[0].token_ids
    pairs = [("ab", "c"), ("ab", "cdé"), ("", "x"), ("a", ""), ("x" * 300, "yz"), ([5], greedy), ([5], [7, END, 9])]
    progress = []
    scores = llm.score(pairs, progress.append)
    assert [(each.logprob, each.is_greedy, each.dropped_tokens) for each in scores] == [
        (pytest.approx(each.logprob, abs=1e-4), each.is_greedy, each.dropped_tokens) for each in local.score(pairs)
    ]
    assert scores[5].is_greedy and scores[4].dropped_tokens and sum(progress) == len(pairs)
    # vLLM bypasses its prefix cache for these, so a continuation of one token does without.
    assert sum(body["prompt_logprobs"] is None for body in server.bodies) == 2


@pytest.mark.parametrize("length", [1, 127])
def test_a_prompt_alone(server, connect, local, length):
    for options in ({}, {"prompt_logprobs": 2}):
        params = SamplingParams(max_tokens=0, **options)
        assert summary(connect(server).generate([7] * length, params)[0]) == summary(
            local.generate([7] * length, params)[0]
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "num_beams cannot work with a remote backend"),
        ({"logprobs": 0, "logprob_token_ids": [1]}, "logprob_token_ids cannot work with a remote backend"),
        ({"bad_words": ["a"], "presence_penalty": 1}, "bad_words cannot work with presence_penalty"),
        ({"min_tokens": 2, "frequency_penalty": 1}, "min_tokens cannot work with frequency_penalty"),
        ({"no_repeat_ngram_size": 2, "frequency_penalty": 1}, "no_repeat_ngram_size cannot work"),
        (
            {"structured_outputs": StructuredOutputsParams(json_object=True), "presence_penalty": 1},
            "structured_outputs",
        ),
    ],
)
def test_what_cannot_be_exact_is_refused_before_anything_is_sent(server, connect, options, cause):
    with pytest.raises(TokenseamError, match=cause):
        connect(server).generate("a", SamplingParams(**options))
    assert not server.bodies


@pytest.mark.parametrize("options", [{}, {"logit_bias": {LO: 50}}, {"logit_bias": {LO: 50}, "bad_words": ["hello"]}])
def test_token_healing_is_as_on_a_local_backend(server, connect, local, options):
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=1, token_healing=True, **options)
    (remote,), (expected,) = connect(server).generate("hell", params), local.generate("hell", params)
    assert (remote.prompt_token_ids, summary(remote)) == ([BOS, *b"hel"], summary(expected))


def test_token_healing_is_refused_with_a_penalty_that_would_lose_count(server, connect):
    with pytest.raises(TokenseamError, match="token_healing cannot work with presence_penalty"):
        connect(server).generate("hell", SamplingParams(token_healing=True, presence_penalty=1))
