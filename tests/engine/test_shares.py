"""What one caller's work costs another, counted in steps."""

import random

import numpy as np
import pytest
from fakes import FakeHybridRuntime, FakeRuntime, IdWatcher, run

from tokenseam.engine.beams import BeamOptions, BeamSearch
from tokenseam.engine.completion import Completion
from tokenseam.engine.generation import Generation, OutputOptions
from tokenseam.engine.local import LocalEngine
from tokenseam.engine.sampling import Sampling
from tokenseam.engine.shares import MIN_SHORT_STEP_TOKENS, SHORT_STEP_SECONDS

LOGITS = np.zeros(64, np.float32)
# Chats begin alike, so a small one shares a prefix with a long one that is still running.
TEMPLATE = list(range(40, 60))
POOLS = {
    "attention": {},
    "recurrent": {"state_slots": 32},
    "sliding": {"sliding_window": 12, "sliding_block_count": 90},
}


def ids(length, seed):
    return random.Random(seed).choices(range(40), k=length)


def generation(caller, prompt, max_tokens=1, n=1):
    completions = [Completion(index, IdWatcher(max_tokens)) for index in range(n)]
    request = Generation(prompt, Sampling(temperature=1), completions, OutputOptions(max_tokens))
    request.caller = caller
    return request


def written(request):
    return sum(len(each.watcher.token_ids) for each in request.completions)


@pytest.fixture
def engine_with(monkeypatch):
    """Makes an engine whose clock counts tokens. By default the model is so slow that a short step is the shortest."""

    def make(tokens=16_384, pools=None, seconds_per_token=1.0, **options):
        runtime = (FakeHybridRuntime if pools else FakeRuntime)(lambda ids: LOGITS, 64, tokens // 8, **pools or {})
        monkeypatch.setattr("tokenseam.engine.local.perf_counter", lambda: sum(runtime.step_sizes) * seconds_per_token)
        return LocalEngine(runtime, **options)

    return make


def start(engine, requests, steps=0):
    for request in requests:
        engine.add(request)
    for _ in range(steps):
        engine.step()
    return requests


def steps_until(engine, condition):
    for steps in range(2000):
        if condition():
            engine.check_integrity()
            return steps
        engine.step()
    raise AssertionError("it never happened")


def beam_search():
    request = BeamSearch([1, 2], Sampling(), IdWatcher(200), BeamOptions(64), OutputOptions(200))
    request.caller = "heavy"
    return request


HEAVY = {
    "a long prompt": lambda: [generation("heavy", TEMPLATE + ids(2020, 0), 8)],
    "many outputs": lambda: [generation("heavy", prompt, 2000, n=128) for prompt in ([1, 2], [3, 4])],
    "many prompts": lambda: [generation("heavy", TEMPLATE + ids(20, seed), 2000) for seed in range(300)],
    "many beams": lambda: [beam_search()],
}


@pytest.mark.parametrize("head_start", [0, 3])
@pytest.mark.parametrize("cache_tokens", [16_384, 2048], ids=["roomy", "tight"])
@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("heavy", HEAVY)
def test_a_small_request_gets_a_token_within_three_steps_and_in_each_after(
    engine_with, heavy, kind, cache_tokens, head_start
):
    engine = engine_with(cache_tokens, POOLS[kind])
    start(engine, HEAVY[heavy](), head_start)
    (small,) = start(engine, [generation("small", TEMPLATE + ids(4, -1), 4)])
    assert steps_until(engine, lambda: written(small)) <= 3
    assert steps_until(engine, lambda: small.done) == 3
    assert max(engine.runtime.step_sizes[head_start:]) <= 2 * len(small.prompt)


def test_a_lone_caller_gets_full_steps_again_once_it_is_alone(engine_with):
    engine = engine_with()
    start(engine, [generation("heavy", ids(3000, 0))], 1)
    start(engine, [generation("small", [63], 2)], 4)
    assert engine.runtime.step_sizes == [512, 2 + MIN_SHORT_STEP_TOKENS, 2 + MIN_SHORT_STEP_TOKENS, 512, 512]


@pytest.mark.parametrize("short_step", [50, 200])
def test_a_step_is_sized_by_time_beside_a_stream(engine_with, short_step):
    engine = engine_with(seconds_per_token=SHORT_STEP_SECONDS / short_step)
    start(engine, [generation("stream", [63], 100), generation("heavy", ids(4000, 0))], 12)
    assert engine.runtime.step_sizes[-1] == pytest.approx(2 + short_step, abs=1)


def test_the_shorter_prompt_goes_first_and_the_longer_keeps_a_quarter_of_its_share(engine_with):
    engine = engine_with()
    longer, shorter = start(engine, [generation(length, ids(length, length)) for length in (2001, 2000)], 3)
    assert (longer.prompt_seq.computed, shorter.prompt_seq.computed) == (3 * 64, 3 * 448)


def test_equal_prompts_that_arrive_together_finish_one_after_another(engine_with):
    engine, waits = engine_with(), []
    for request in start(engine, [generation(caller, ids(500, caller)) for caller in range(8)]):
        steps_until(engine, lambda request=request: request.done)
        waits.append(engine.stats.computed_tokens)
    assert np.mean(waits) < 0.7 * 8 * 500


def test_a_flow_of_shorter_prompts_cannot_hold_up_a_long_one(engine_with):
    engine = engine_with()
    (long,) = start(engine, [generation("long", ids(1500, 99))])
    for step in range(1500 // 64 + 1):
        start(engine, [generation(step, ids(448, step))], 1)
    assert long.done


def test_a_small_request_that_waits_for_the_longest_prompts_prefix_is_not_put_last(engine_with):
    engine = engine_with()
    start(engine, [generation("shorter", ids(1000, 0)), generation("longest", TEMPLATE + ids(2000, 1))])
    (small,) = start(engine, [generation("small", TEMPLATE + ids(4, 2))])
    assert steps_until(engine, lambda: small.done) <= 3


def test_a_batch_keeps_its_share_beside_prompts(engine_with):
    engine = engine_with()
    batch = [generation("batch", ids(3000, seed)) for seed in (1, 2)]
    start(engine, [*batch, *(generation(caller, ids(2000, caller)) for caller in (3, 4, 5))], 2)
    assert batch[0].prompt_seq.computed == 2 * 512 // 4


def test_many_streams_leave_a_prompt_a_short_step(engine_with):
    engine = engine_with()
    start(engine, [generation(caller, [caller % 64], 50) for caller in range(100)], 1)
    (long,) = start(engine, [generation("long", ids(2000, 0))], 3)
    assert long.prompt_seq.computed >= 3 * MIN_SHORT_STEP_TOKENS


def test_callers_come_to_hold_equally_many_slots_and_then_keep_them(engine_with):
    engine = engine_with(max_sequences=12)
    for caller in range(3):
        start(engine, [generation(caller, [caller], 100, n=20)], 4)
    preemptions = engine.stats.preemptions
    start(engine, [], 10)
    assert [len(queue.running) for queue in engine._scheduler.queues.values()] == [4, 4, 4]
    assert engine.stats.preemptions == preemptions


def test_with_one_slot_a_batch_takes_turns_with_others(engine_with):
    engine = engine_with(max_sequences=1)
    start(engine, [generation("batch", [token], 5) for token in range(30)], 1)
    (small,) = start(engine, [generation("small", [63])])
    assert steps_until(engine, lambda: small.done) == 5
    assert engine.stats.preemptions == 0


def test_small_requests_overtake_a_prompt_that_waits_for_room_but_cannot_keep_it_out(engine_with):
    engine = engine_with(800)
    (first,) = start(engine, [generation("first", ids(400, 0), 20)], 1)
    (large,) = start(engine, [generation("large", ids(760, 1))])
    smalls = []
    while not first.done:
        smalls += start(engine, [generation(len(smalls), [63, len(smalls)], 300)], 1)
        assert written(smalls[-1]) == 1
    assert steps_until(engine, lambda: large.done) <= 760 // MIN_SHORT_STEP_TOKENS + 1
    assert not any(small.done for small in smalls)


def test_a_request_that_gave_way_passes_no_waiting_prompt_again(engine_with):
    engine = engine_with(800)
    start(engine, [generation("first", ids(400, 0), 200)], 1)
    (large,) = start(engine, [generation("large", ids(760, 1))])
    smalls = start(engine, [generation(caller, ids(20, caller), 300) for caller in range(2, 12)])
    steps_until(engine, lambda: large.done)
    assert all(map(written, smalls))
    assert 0 < engine.stats.preemptions <= len(smalls)


def test_a_prompt_that_fills_the_cache_runs_once_beside_a_flow_of_small_ones(engine_with):
    engine = engine_with(2048)
    (long,) = start(engine, [generation("long", ids(2040, 0))], 1)
    smalls = []
    while not long.done:
        smalls += start(engine, [generation(len(smalls), [63, len(smalls) % 64], 2)], 1)
    assert engine.stats.computed_tokens <= 2040 + 4 * len(smalls)
    assert sum(small.done for small in smalls) >= len(smalls) - 3


@pytest.mark.parametrize("kind", POOLS)
def test_callers_that_arrive_together_compute_their_prefix_once(engine_with, kind):
    engine, prefix = engine_with(pools=POOLS[kind]), ids(300, 0)
    run(engine, *(generation(caller, [*prefix, 40 + caller, *ids(99, caller)]) for caller in range(6)))
    assert engine.stats.computed_tokens == 300 + 6 * 100


@pytest.mark.parametrize("caller", ["first", "another"])
@pytest.mark.parametrize("kind", POOLS)
def test_a_prompt_that_cannot_be_admitted_evicts_and_displaces_nothing(engine_with, kind, caller):
    engine, earlier = engine_with(400, POOLS[kind]), ids(100, 0)
    run(engine, generation("first", earlier))
    start(engine, [generation("first", ids(100, 1), 20, n=2)], 1)
    (refused,) = start(engine, [generation(caller, ids(350, 2))], 5)
    assert (refused.prompt_seq.computed, engine.stats.preemptions) == (0, 0)
    engine.cancel(refused)
    run(engine, again := generation("first", earlier))
    assert again.prompt_seq.num_cached_tokens == 99
