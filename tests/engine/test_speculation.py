"""What guessing saves. That it changes no output is in test_random_traffic."""

import numpy as np
import pytest
from fakes import FakeRuntime, IdWatcher, random_model, run

from tokenseam.engine.engine import Engine
from tokenseam.engine.generation import Completion, Generation
from tokenseam.engine.sampling import Sampling
from tokenseam.engine.speculation import DraftModel, PromptLookup

SIZE = 200
LENGTH = 100
MODEL = random_model(SIZE)


def stats_with(draft_model, streams=1, temperature=0.0, draft_size=SIZE, dtype="bfloat16"):
    runtime = FakeRuntime(MODEL, SIZE)
    engine = Engine(runtime, DraftModel(FakeRuntime(draft_model, draft_size, parameters=10), 999, runtime, dtype))
    sampling = Sampling(temperature=temperature)
    run(engine, *(Generation([n], sampling, [Completion(0, IdWatcher(LENGTH))], LENGTH) for n in range(streams)))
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


def test_drafts_are_shorter_in_float32():
    assert stats_with(half_right, dtype="float32").drafted_tokens < stats_with(half_right).drafted_tokens


def test_drafts_shrink_under_load():
    assert stats_with(half_right, streams=32).drafted_tokens / 32 < stats_with(half_right).drafted_tokens * 0.8


def test_a_draft_may_be_padded_differently():
    assert stats_with(lambda ids: np.append(MODEL(ids), [-99] * 8), draft_size=SIZE + 8).accepted_tokens > LENGTH / 2
    assert stats_with(lambda ids: np.append(MODEL(ids), [99] * 8), draft_size=SIZE + 8).accepted_tokens == 0
    assert stats_with(lambda ids: MODEL(ids)[:-8], draft_size=SIZE - 8).accepted_tokens > 0


def test_prompt_lookup_copies_in_long_strides():
    engine = Engine(FakeRuntime(lambda ids: np.eye(SIZE)[(ids[-1] + 1) % SIZE], SIZE), PromptLookup("float32"))
    request = Generation([*range(SIZE), 0], Sampling(), [Completion(0, IdWatcher(LENGTH))], LENGTH)
    run(engine, request)
    assert request.completions[0].watcher.token_ids == list(range(1, LENGTH + 1))
    assert engine.stats.steps < LENGTH / 5
