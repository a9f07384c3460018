"""How many tokens the engine runs, and in how many steps."""

import random

import pytest
from fakes import FakeRuntime, IdWatcher, random_model, run

from tokenseam import TokenseamError
from tokenseam.engine.beams import BeamOptions, BeamSearch
from tokenseam.engine.completion import Completion
from tokenseam.engine.generation import Generation, OutputOptions
from tokenseam.engine.local import LocalEngine
from tokenseam.engine.sampling import Sampling
from tokenseam.engine.scoring import Scoring

PROMPT = list(range(1, 38))


def engine_with(blocks=1024, **options):
    return LocalEngine(FakeRuntime(random_model(64), 64, blocks), **options)


def generation(prompt, max_tokens=1, n=1, **options):
    completions = [Completion(index, IdWatcher(max_tokens)) for index in range(n)]
    return Generation(prompt, Sampling(temperature=1), completions, OutputOptions(max_tokens, **options))


def computed(engine, *requests):
    before = engine.stats.computed_tokens
    run(engine, *requests)
    return engine.stats.computed_tokens - before


@pytest.mark.parametrize("seed", range(10))
def test_scoring_runs_every_prefix_once(seed):
    rng = random.Random(seed)
    contexts = [PROMPT[: rng.randint(1, 37)] + rng.choices(range(3), k=rng.randint(0, 6)) for _ in range(20)]
    pairs = [(context, rng.choices(range(3), k=rng.randint(1, 4))) for context in contexts for _ in range(4)]
    inputs = [(context + choice)[:-1] for context, choice in pairs]
    prefixes = {tuple(ids[: end + 1]) for ids in inputs for end in range(len(ids))}
    assert computed(engine_with(token_budget=32), Scoring(pairs)) == len(prefixes)


def test_a_cached_prefix_counts_to_the_token():
    engine = engine_with()
    run(engine, generation(PROMPT))
    assert computed(engine, generation([*PROMPT[:21], 50, 51])) == 2
    assert computed(engine, generation(PROMPT)) == 1


def test_prompts_that_arrive_together_share_their_prefix():
    assert computed(engine_with(), *(generation([*PROMPT, last, last]) for last in range(8))) == len(PROMPT) + 8 * 2


def test_echoed_prompts_that_arrive_apart_share_their_logprobs():
    engine = engine_with()
    run(engine, generation([*PROMPT, 50], prompt_logprobs=1))
    assert computed(engine, generation([*PROMPT, 51], prompt_logprobs=1)) == 2
    assert computed(engine, generation([*PROMPT, 52], prompt_logprobs=5)) == len(PROMPT) + 1


def test_samples_and_beams_run_their_prompt_once():
    assert computed(engine_with(), generation(PROMPT, 5, n=4)) == len(PROMPT) + 4 * 4
    assert (
        computed(engine_with(), BeamSearch(PROMPT, Sampling(), IdWatcher(5), BeamOptions(4), OutputOptions(5)))
        == len(PROMPT) + 16
    )


def test_the_least_recently_used_prefix_is_forgotten_first():
    engine = engine_with(blocks=4)
    first, second, third = ([token] * 16 for token in (1, 2, 3))
    run(engine, generation(first))
    run(engine, generation(second))
    run(engine, generation(first[:9]))
    run(engine, generation(third))
    assert engine._scheduler.tree.match(second, None) < engine._scheduler.tree.match(first, None)


def test_a_long_prompt_runs_in_chunks_beside_a_stream():
    engine = engine_with(token_budget=8)
    stream = generation([60], 20)
    engine.add(stream)
    engine.step()
    engine.add(generation(PROMPT))
    for _ in range(5):
        engine.step()
    assert engine.runtime.step_sizes == [1, 8, 8, 8, 8, 8]
    assert len(stream.completions[0].watcher.token_ids) == 6


def test_a_sequence_that_can_never_fit_is_an_error_and_the_engine_goes_on():
    engine = engine_with(blocks=2)
    with pytest.raises(TokenseamError, match="longer than the whole cache"):
        run(engine, generation(PROMPT))
    assert computed(engine, generation(PROMPT[:5])) == 5


def test_a_request_that_fails_harms_no_other():
    engine = engine_with()
    broken, sound = generation(PROMPT, 5), generation(PROMPT, 5)
    broken.completions[0].watcher.push = lambda token: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run(engine, sound, broken)
    assert len(sound.completions[0].watcher.token_ids) == 5
