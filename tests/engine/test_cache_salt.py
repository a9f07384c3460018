"""Requests with different salts share no computed work, and those with the same salt share as much as unsalted ones."""

import pytest
from byte_model import SIZE, write_byte_model
from fakes import fake_llm, random_model

from tokenseam import Codec, SamplingParams, TokenseamError

MODEL = random_model(SIZE)
PROMPT = list(range(40, 80))
POOLS = {
    "attention": {},
    "recurrent": {"state_slots": 16},
    "sliding": {"sliding_window": 12, "sliding_block_count": 96},
}


@pytest.fixture
def codec(tmp_path):
    return Codec.load(write_byte_model(tmp_path))


def salted(salt, **options):
    return SamplingParams(**{"max_tokens": 1, "seed": 0, "ignore_eos": True, "cache_salt": salt} | options)


@pytest.mark.parametrize("prompt_logprobs", [None, 2])
@pytest.mark.parametrize("kind", POOLS)
def test_a_prompt_is_cached_only_for_its_own_salt(codec, kind, prompt_logprobs):
    llm = fake_llm(codec, MODEL, **POOLS[kind])
    results = [llm.generate(PROMPT, salted(salt, prompt_logprobs=prompt_logprobs))[0] for salt in [None, "a", "b"] * 2]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 39, 39, 39]
    assert llm.stats.computed_tokens == 3 * 40 + 3
    assert all(
        (each.outputs, each.prompt_logprobs) == (results[0].outputs, results[0].prompt_logprobs) for each in results
    )
    llm.reset_prefix_cache()
    llm._pipeline.engine.runtime.check_integrity([])


def test_a_prompt_does_not_wait_for_one_with_another_salt(codec):
    llm = fake_llm(codec, MODEL)
    llm.generate([PROMPT] * 3, [salted("a"), salted("b"), salted("a")])
    assert llm._pipeline.engine.runtime.step_sizes == [80, 1]


def test_a_draft_model_keeps_salts_apart(codec):
    llm = fake_llm(codec, MODEL, MODEL)
    draft, counts = llm._pipeline.engine.speculator._engine.stats, []
    for salt in "aba":
        before = draft.computed_tokens
        llm.generate(PROMPT, salted(salt, max_tokens=8))
        counts.append(draft.computed_tokens - before)
    assert counts[2] < len(PROMPT) < counts[0] == counts[1]


@pytest.mark.parametrize("salt", ["", "x" * 1025, 7, b"a"])
def test_a_salt_is_a_short_string(salt):
    with pytest.raises(TokenseamError, match="cache_salt must be a string of 1 to 1,024"):
        salted(salt)
