"""How many tokens the engine runs on models that cannot resume at every position."""

import random

import pytest
from byte_model import SIZE, write_byte_model
from fakes import FakeHybridRuntime, IdWatcher, fake_llm, random_model, run

from tokenseam import Codec, SamplingParams
from tokenseam.engine.beams import BeamOptions, BeamSearch
from tokenseam.engine.completion import Completion
from tokenseam.engine.generation import Generation, OutputOptions
from tokenseam.engine.local import LocalEngine
from tokenseam.engine.sampling import Sampling
from tokenseam.engine.scoring import Scoring
from tokenseam.engine.speculation import DraftModel
from tokenseam.engine.state_policy import LAST_MESSAGES, REWIND_STRIDE, message_ends
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.pool_sizes import pool_sizes

MODEL = random_model(64)
PROMPT = list(range(1, 61))
RECURRENT = {"state_slots": 16}
SLIDING = {"sliding_window": 12, "sliding_block_count": 96}


@pytest.fixture(params=[RECURRENT, SLIDING, RECURRENT | SLIDING], ids=["recurrent", "sliding", "both"])
def pools(request):
    return request.param


def engine_with(pools, model=MODEL, **options):
    return LocalEngine(FakeHybridRuntime(model, 64, **pools), **options)


def generation(prompt, max_tokens=1, n=1, **rules):
    completions = [Completion(index, IdWatcher(max_tokens, **rules)) for index in range(n)]
    return Generation(prompt, Sampling(temperature=1), completions, OutputOptions(max_tokens))


def computed(engine, *requests):
    before = engine.stats.computed_tokens
    run(engine, *requests)
    return engine.stats.computed_tokens - before


TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}MARKER\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: THINK{% endif %}"
)


@pytest.mark.parametrize("marker", ["<|end|>", ""])
@pytest.mark.parametrize("think", ["", "<t>"])
def test_each_chat_turn_runs_little_more_than_what_follows_the_last_prompt(tmp_path, pools, marker, think):
    (template := tmp_path / "own.jinja").write_text(TEMPLATE.replace("MARKER", marker).replace("THINK", think))
    llm = fake_llm(Codec.load(write_byte_model(tmp_path), template), random_model(SIZE), **pools)
    messages, last = [{"role": "system", "content": "Be brief. " * 9}], None
    for turn in range(8):
        messages.append({"role": "user", "content": f"Question {turn} is a long one. " * 2})
        before = llm.stats.computed_tokens
        (result,) = llm.chat(messages, SamplingParams(seed=0, max_tokens=5, ignore_eos=True))
        length = len(result.prompt_token_ids)
        assert llm.stats.computed_tokens - before == length - result.num_cached_tokens + 4
        assert not last or result.num_cached_tokens >= last - (16 if think else 1)
        messages.append({"role": "assistant", "content": "A reply that the template wrote otherwise."})
        last = length


def test_chats_that_take_turns_keep_their_latest_states_in_few_slots():
    rng, engine = random.Random(0), engine_with(RECURRENT)
    chats = [[*PROMPT, 0] for _ in range(4)]
    for turn in range(5):
        for chat in chats:
            chat += [*rng.choices(PROMPT, k=30), 0]
            request = generation([*chat, 61, 62, 63], 10)
            request.prompt_seq.snapshot_at.update(message_ends(request.prompt, {0}, is_chat=True))
            assert computed(engine, request) <= 21 + 34 + 9 or not turn
            chat += [*rng.choices(PROMPT, k=20), 0]


def test_a_long_chat_keeps_its_first_message_and_its_last_few():
    ends = message_ends(([1] * 18 + [0, 0]) * 50, {0}, is_chat=True)
    assert ends == [19, *range(19, 1000, 20)[-LAST_MESSAGES:]]


@pytest.mark.parametrize("seed", range(5))
def test_scoring_runs_every_prefix_once(pools, seed):
    rng = random.Random(seed)
    contexts = [PROMPT[: rng.choice([20, 40])] + rng.choices(range(60), k=rng.randint(1, 9)) for _ in range(60)]
    pairs = [(context, rng.choices(range(3), k=rng.randint(1, 4))) for context in contexts for _ in range(4)]
    inputs = [(context + choice)[:-1] for context, choice in pairs]
    prefixes = {tuple(ids[: end + 1]) for ids in inputs for end in range(len(ids))}
    assert computed(engine_with(pools), Scoring(pairs)) == len(prefixes)


@pytest.mark.parametrize("budget", [16, 512])
def test_prompts_that_arrive_together_share_their_prefix(pools, budget):
    requests = [generation([*PROMPT, last, last, last], 3) for last in range(40)]
    assert computed(engine_with(pools, token_budget=budget), *requests) == len(PROMPT) + 40 * 5


def test_a_prefix_that_matched_without_a_state_gets_one(pools):
    engine = engine_with(pools)
    counts = [computed(engine, generation([*PROMPT[:30], *[last] * 30])) for last in range(3)]
    assert counts == [60, 60, 30]
    assert (engine.stats.cached_tokens, engine.stats.replayed_tokens) == (30, 30)


def test_the_same_prompt_runs_its_last_token_again(pools):
    engine = engine_with(pools)
    assert [computed(engine, generation(PROMPT, 20)) for _ in range(2)] == [len(PROMPT) + 19, 20]


def test_samples_and_beams_run_their_prompt_once(pools):
    assert computed(engine_with(pools), generation(PROMPT, 5, n=20)) == len(PROMPT) + 20 * 4
    search = BeamSearch(PROMPT, Sampling(), IdWatcher(5), BeamOptions(8), OutputOptions(5))
    assert computed(engine_with(pools), search) == len(PROMPT) + 8 * 4


@pytest.mark.parametrize("start", [0, 1, 30, 31, 32, 33])
def test_a_rewind_replays_a_few_tokens(pools, start):
    run(engine_with(pools), free := generation(PROMPT, 50))
    banned = generation(PROMPT, 50, banned=free.completions[0].watcher.token_ids[start : start + 6])
    banned.can_rewind = True
    run(engine := engine_with(pools), banned)
    assert banned.completions[0].rewinds == 1
    assert engine.stats.replayed_tokens < REWIND_STRIDE
    assert engine.stats.computed_tokens == len(PROMPT) + 49 + 6 + engine.stats.replayed_tokens


def test_a_replay_counts_in_the_budget_of_its_steps():
    run(engine_with(RECURRENT), free := generation(PROMPT, 50))
    engine = engine_with(RECURRENT, token_budget=8)
    run(engine, generation(PROMPT, 50, banned=free.completions[0].watcher.token_ids[40:43]))
    assert engine.stats.replayed_tokens == 39
    assert max(engine.runtime.step_sizes) == 8
    assert sum(engine.runtime.step_sizes) == engine.stats.computed_tokens


@pytest.mark.parametrize("splits_chunks", [False, True])
def test_a_rejected_guess_replays_nothing_but_accepted_ones_where_chunks_are_split(pools, splits_chunks):
    runtime = FakeHybridRuntime(MODEL, 64, splits_chunks=splits_chunks, **pools)
    draft = FakeHybridRuntime(lambda ids: MODEL(ids) if sum(ids) % 4 else -MODEL(ids), 64, parameters=1, **pools)
    engine = LocalEngine(runtime, DraftModel(draft, 999, runtime, 0.04))
    run(engine, generation(PROMPT, 100))
    stats = engine.stats
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.replayed_tokens <= (stats.accepted_tokens + stats.steps if splits_chunks else 0)
    wasted = stats.drafted_tokens - stats.accepted_tokens + stats.replayed_tokens
    assert stats.computed_tokens <= len(PROMPT) + 99 + wasted
    assert sum(draft.step_sizes) <= len(PROMPT) + 2 * 100 + stats.drafted_tokens


def test_a_long_sequence_holds_only_its_window_and_its_kept_positions():
    engine = engine_with({"sliding_window": 12, "sliding_block_count": 5}, token_budget=16)
    assert computed(engine, generation(PROMPT * 5, 50)) == 349


def test_a_fork_where_no_state_was_kept_is_refused():
    runtime = FakeHybridRuntime(MODEL, 64, **RECURRENT)
    cache = runtime.new_cache()
    assert runtime.reserve(cache, 20)
    runtime.forward([Chunk(cache, PROMPT[:20], snapshot_at=[5])])
    with pytest.raises(ValueError, match="cannot resume at 9, but at 5"):
        runtime.fork(cache, 9)
    runtime.check_integrity([cache])


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ((32768, 32768, 0, 4096, 0, 0), (1024, 0, 0)),
        ((32768, 32768, 1024, 1024, 5120, 0), (1024, 280, 0)),
        ((8192, 8192, 4096, 2048, 2048, 0), (256, 0, 0)),
        ((32768, 512, 1024, 1024, 5120, 0), (1024, 0, 0)),
        ((131072, 131072, 0, 12288, 0, 19 * 2**20), (4096, 0, 40)),
        ((4096, 4096, 0, 0, 0, 2**20), (128, 0, 16)),
    ],
)
def test_pool_sizes(model, sizes):
    assert pool_sizes(*model) == sizes
