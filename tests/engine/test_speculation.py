"""What guessing saves. That it changes no output is in test_random_traffic."""

import random
import tracemalloc

import numpy as np
import pytest
from fakes import FakeRuntime, IdWatcher, random_model, run

from tokenseam.engine.completion import Completion
from tokenseam.engine.generation import Generation, OutputOptions
from tokenseam.engine.local import LocalEngine
from tokenseam.engine.requests import SequenceState
from tokenseam.engine.sampling import Sampling
from tokenseam.engine.speculation import DraftModel, PromptLookup, draft_length

SIZE = 200
LENGTH = 100
MODEL = random_model(SIZE)


def stats_with(draft_model, streams=1, temperature=0.0, draft_size=SIZE, token_cost=0.04):
    runtime = FakeRuntime(MODEL, SIZE)
    engine = LocalEngine(
        runtime, DraftModel(FakeRuntime(draft_model, draft_size, parameters=10), 999, runtime, token_cost)
    )
    sampling = Sampling(temperature=temperature)
    run(
        engine,
        *(Generation([n], sampling, [Completion(0, IdWatcher(LENGTH))], OutputOptions(LENGTH)) for n in range(streams)),
    )
    assert engine.stats.generated_tokens == streams * LENGTH
    return engine.stats


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_perfect_draft_is_always_accepted_even_when_sampling(temperature):
    stats = stats_with(MODEL, temperature=temperature)
    assert stats.accepted_tokens == stats.drafted_tokens
    assert stats.steps < LENGTH / 4


def test_a_useless_draft_is_soon_asked_for_little():
    assert stats_with(random_model(SIZE, memory=1)).drafted_tokens < LENGTH


def half_right(ids):
    return MODEL(ids) if sum(ids) % 4 else -MODEL(ids)


def test_a_weak_match_is_not_drafted_from_where_arithmetic_is_slow():
    assert [draft_length(0.3, 1, 0, 12, token_cost) for token_cost in (0.04, 0.25, 0.5)] == [2, 2, 0]


def test_drafts_are_shorter_where_a_token_costs_more():
    assert stats_with(half_right, token_cost=0.12).drafted_tokens < stats_with(half_right).drafted_tokens


def test_drafts_shrink_under_load():
    assert stats_with(half_right, streams=32).drafted_tokens / 32 < stats_with(half_right).drafted_tokens * 0.8


def test_a_draft_may_be_padded_differently():
    assert stats_with(lambda ids: np.append(MODEL(ids), [-99] * 8), draft_size=SIZE + 8).accepted_tokens > LENGTH / 2
    assert stats_with(lambda ids: np.append(MODEL(ids), [99] * 8), draft_size=SIZE + 8).accepted_tokens == 0
    assert stats_with(lambda ids: MODEL(ids)[:-8], draft_size=SIZE - 8).accepted_tokens > 0


def test_prompt_lookup_copies_in_long_strides():
    engine = LocalEngine(FakeRuntime(lambda ids: np.eye(SIZE)[(ids[-1] + 1) % SIZE], SIZE), PromptLookup(0.12))
    request = Generation([*range(SIZE), 0], Sampling(), [Completion(0, IdWatcher(LENGTH))], OutputOptions(LENGTH))
    run(engine, request)
    assert request.completions[0].watcher.token_ids == list(range(1, LENGTH + 1))
    assert engine.stats.steps < LENGTH / 5


def decoding(prompt):
    completion = Completion(0, IdWatcher(10**6))
    return SequenceState(Generation(prompt, Sampling(), [completion], OutputOptions(10**6)), list(prompt), completion)


def guess(seq):
    seq.draft, seq.computed = [], len(seq.ids) - 1
    PromptLookup(0.04).propose([seq])
    return seq.draft


def what_followed(ids):
    for size in (6, 3, 2):
        for end in range(len(ids) - 1, size - 1, -1):
            if ids[end - size : end] == ids[-size:]:
                return ids[end:]
    return []


@pytest.mark.parametrize("seed", range(10))
def test_prompt_lookup_takes_the_latest_of_the_longest_matches_after_any_rewind(seed):
    draw = random.Random(seed)
    # As characters these are of every width, a surrogate, and beyond the last.
    alphabet = draw.sample([0, 1, 256, 0xD800, 0xDC00, 70_000, 2_000_000], 3)
    seq = decoding(draw.choices(alphabet, k=draw.randint(1, 30)))
    output = seq.data.watcher.token_ids
    for _ in range(200):
        if output and draw.random() < 0.2:
            count = draw.randint(1, min(len(output), 5))
            del output[-count:], seq.ids[-count:]
            seq.data.rewinds += 1
        more = draw.choices(alphabet, k=draw.randint(0, 4))
        output += more
        seq.ids += more
        draft, expected = guess(seq), what_followed(seq.ids)
        assert (draft, bool(draft)) == (expected[: len(draft)], bool(expected))


def test_prompt_lookup_keeps_a_few_bytes_for_each_id():
    seq = decoding(list(range(100_000)))
    tracemalloc.start()
    guess(seq)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 5 * len(seq.ids)
