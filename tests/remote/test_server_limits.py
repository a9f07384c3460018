"""Servers that take no logit_bias or only short lists of ids, and what several callers get of one server."""

import random

import pytest
from byte_model import SIZE
from fakes import fake_llm
from remote.test_decoding import letters_model, random_options, summary

from tokenseam import SamplingParams, TokenseamError
from tokenseam.remote import generation


@pytest.fixture
def capped(start, monkeypatch):
    monkeypatch.setattr(generation, "MAX_LISTED_IDS", 64)
    server = start(letters_model)
    server.max_listed = 64
    return server


def assert_local_outputs(llm, options):
    params = [SamplingParams(**each | {"temperature": 0, "max_tokens": 10}) for each in options]
    prompts = [f"{number} a" for number in range(len(params))]
    expected = fake_llm(llm.codec, letters_model).generate(prompts, params)
    assert list(map(summary, llm.generate(prompts, params))) == list(map(summary, expected))


def test_a_server_that_speculates_obeys_every_rule_without_a_bias(capped, connect, caplog):
    capped.speculates, rng = True, random.Random(0)
    llm = connect(capped, max_num_seqs=8)
    assert "takes no logit_bias" in caplog.text
    assert_local_outputs(llm, [random_options(rng) | {"logit_bias": None} for _ in range(20)])
    assert any(len(body["allowed_token_ids"] or ()) == 64 for body in capped.bodies)
    assert llm.score([("a", "bc")])[0].logprob < 0
    with pytest.raises(TokenseamError, match=r"logit_bias cannot be used, since .* while speculating"):
        llm.generate("a", SamplingParams(logit_bias={1: 1}))
    with pytest.raises(TokenseamError, match="no min_p"):
        llm.generate("a", SamplingParams(min_p=0.1))


@pytest.mark.parametrize("speculates", [False, True])
def test_more_allowed_ids_than_a_server_takes_still_hold(capped, connect, speculates):
    capped.speculates = speculates
    lists = [set(range(SIZE)) - set(b"ab"), range(0, SIZE, 2), range(100, 165)]
    options = [{"allowed_token_ids": each, "bad_words": words} for each in lists for words in ([], ["d"])]
    assert_local_outputs(connect(capped), options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"logit_bias": dict.fromkeys(range(65), 1)}, "logit_bias has 65 ids, and vLLM takes 64"),
        ({"allowed_token_ids": range(65), "presence_penalty": 1}, "allowed_token_ids cannot work with presence"),
    ],
)
def test_a_long_list_that_cannot_be_kept_to_is_refused_unsent_unless_the_server_is_tokenseam(
    capped, connect, options, cause
):
    with pytest.raises(TokenseamError, match=cause):
        connect(capped).generate("a", SamplingParams(**options))
    assert not capped.bodies
    capped.cards[0]["owned_by"], capped.max_listed = "tokenseam", SIZE
    assert_local_outputs(connect(capped), [options])


def test_every_call_of_a_salted_request_carries_the_salt(capped, connect):
    llm = connect(capped)
    llm.generate("a", SamplingParams(max_tokens=9, seed=0, n=2, prompt_logprobs=1, cache_salt="mine"))
    assert len(capped.bodies) == 3
    assert {body["cache_salt"] for body in capped.bodies} == {"mine"}
    llm.generate("a", SamplingParams(max_tokens=1))
    assert "cache_salt" not in capped.bodies[-1]


def test_a_small_request_takes_the_next_free_call(server, connect):
    pipeline = connect(server, max_num_seqs=1)._pipeline
    for caller, outputs in ((1, 6), (2, 1)):
        request = pipeline.prepare([caller], SamplingParams(n=outputs, max_tokens=2)).request
        request.caller = caller
        pipeline.engine.add(request)
    while pipeline.engine.busy:
        pipeline.engine.step()
    assert [body["prompt"] for body in server.bodies] == [[1], [2], [1], [1], [1], [1], [1]]
