"""Random arrivals and cancellations over a tiny cache: every output equals the slow reference's, and nothing leaks."""

import random

import pytest
from fakes import FakeRuntime, random_model
from traffic import LONGEST, MODEL, VOCABULARY, beams, generation, run_and_check, scoring

from tokenseam.engine.local import LocalEngine
from tokenseam.engine.speculation import DraftModel, PromptLookup


def tiny_engine(rng):
    block_size = rng.choice([1, 3, 8])
    runtime = FakeRuntime(MODEL, VOCABULARY, -(-LONGEST * rng.choice([1, 1, 2, 8]) // block_size), block_size)
    draft = FakeRuntime(rng.choice([MODEL, random_model(VOCABULARY, 1)]), VOCABULARY, 8, 8, parameters=1)
    speculator = rng.choice([None, PromptLookup(0.04), DraftModel(draft, LONGEST, runtime, 0.04)])
    return LocalEngine(runtime, speculator, token_budget=rng.choice([1, 7, 64]), max_sequences=rng.choice([1, 3, 16]))


def drive(seed):
    rng = random.Random(seed)
    engine = tiny_engine(rng)
    stems = [rng.choices(range(VOCABULARY), k=24) for _ in range(2)]
    arriving = [rng.choice([generation, generation, beams, scoring])(rng, stems) for _ in range(12)]
    run_and_check(rng, engine, arriving, cancel_chance=0.03)
    assert max(engine.runtime.step_sizes, default=0) <= engine._scheduler.token_budget
    while engine._scheduler.tree.evict():
        pass
    assert engine.runtime.free_tokens == engine.runtime.capacity
    return engine.stats


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_outputs_equal_the_reference_and_no_block_leaks(first_seed):
    stats = [drive(seed) for seed in range(first_seed, first_seed + 50)]
    for event in ("preemptions", "cached_tokens", "accepted_tokens"):
        assert any(getattr(each, event) for each in stats), f"the traffic never led to {event}"
