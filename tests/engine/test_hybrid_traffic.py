"""The random traffic of test_random_traffic, over few or many state slots and sliding blocks."""

import random

import pytest
from fakes import FakeHybridRuntime, random_model
from traffic import LONGEST, MODEL, VOCABULARY, beams, generation, run_and_check, scoring

from tokenseam.engine.generation import Generation, PromptRequest
from tokenseam.engine.local import LocalEngine
from tokenseam.engine.speculation import DraftModel, PromptLookup

KINDS = ("recurrent", "sliding", "both")


def tiny_runtime(rng, kind, model, budget, parameters):
    block_size, pools = rng.choice([1, 3, 8]), {}
    if kind != "sliding":
        pools["state_slots"] = rng.choice([1, 2, 3, 6, 12, 200])
    if kind != "recurrent":
        window = pools["sliding_window"] = rng.choice([1, 4, 11])
        fewest = -(-min(window + budget, LONGEST) // block_size) + 1
        pools["sliding_block_count"] = fewest * rng.choice([1, 2, 20])
    blocks = -(-(LONGEST + 12) * rng.choice([1, 2, 8]) // block_size)
    return FakeHybridRuntime(model, VOCABULARY, blocks, block_size, parameters, **pools)


def drive(seed, kind):
    rng = random.Random(seed)
    budget = rng.choice([1, 7, 64])
    runtime = tiny_runtime(rng, kind, MODEL, budget, 100)
    draft = tiny_runtime(rng, kind, rng.choice([MODEL, random_model(VOCABULARY, 1)]), LONGEST, 1)
    speculator = rng.choice([None, PromptLookup(0.04), DraftModel(draft, LONGEST, runtime, 0.04)])
    engine = LocalEngine(runtime, speculator, token_budget=budget, max_sequences=rng.choice([1, 3, 16]))
    stems = [rng.choices(range(VOCABULARY), k=24) for _ in range(2)]
    arriving = [rng.choice([generation, generation, beams, scoring])(rng, stems) for _ in range(10)]
    for request, _ in arriving:
        if isinstance(request, PromptRequest):
            request.prompt_seq.snapshot_at.update(rng.choices(range(len(request.prompt)), k=2))
        if isinstance(request, Generation):
            request.can_rewind = rng.random() < 0.7
    run_and_check(rng, engine, arriving, cancel_chance=0.02)
    assert max(runtime.step_sizes, default=0) <= budget
    assert sum(runtime.step_sizes) == engine.stats.computed_tokens
    engine.reset_prefix_cache()
    runtime.check_integrity([])
    return engine.stats


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_equal_the_reference_and_nothing_leaks(kind):
    stats = [drive(seed, kind) for seed in range(40)]
    for event in ("preemptions", "cached_tokens", "accepted_tokens", "replayed_tokens"):
        assert any(getattr(each, event) for each in stats), f"the traffic never led to {event}"
