"""Random requests over a tiny vocabulary, each with a function that compares its results with the slow reference's."""

import pytest
import slow_reference
from fakes import IdWatcher, random_model

from tokenseam.engine.beams import BeamOptions, BeamSearch
from tokenseam.engine.completion import Completion
from tokenseam.engine.generation import Generation, OutputOptions
from tokenseam.engine.sampling import Sampling
from tokenseam.engine.scoring import Scoring
from tokenseam.engine.speculation import DraftModel

VOCABULARY = 6
STOP = 0
LONGEST = 48
MODEL = random_model(VOCABULARY)


def some_ids(rng, stems, longest=12):
    stem = rng.choice(stems)
    return stem[: rng.randint(0, len(stem))] + rng.choices(range(VOCABULARY), k=rng.randint(1, longest))


def generation(rng, stems):
    prompt, max_tokens = some_ids(rng, stems), rng.randint(0, 12)
    sampling = Sampling(seed=rng.randrange(99), temperature=rng.choice([0, 1]), frequency_penalty=rng.choice([0, 0.5]))
    watcher = IdWatcher(max_tokens, rng.choice([STOP, None]), rng.choices(range(1, VOCABULARY), k=rng.randint(0, 3)))
    top, prompt_top = rng.choice([None, 2]), rng.choice([None, None, 0, 3])
    completions = [Completion(index, watcher.copy()) for index in range(rng.randint(1, 3))]
    request = Generation(prompt, sampling, completions, OutputOptions(max_tokens, top, prompt_top))

    def check():
        if prompt_top is not None:
            assert request.prompt_seq.target_logprobs == slow_reference.logprobs(MODEL, prompt, 1, prompt_top)
        for each in completions:
            ids = slow_reference.generate(MODEL, prompt, sampling, watcher.copy(), each.index) if max_tokens else []
            assert each.watcher.token_ids == ids
            if top:
                assert each.logprobs == slow_reference.logprobs(MODEL, prompt + ids, len(prompt), top)

    return request, check


def beams(rng, stems):
    prompt, width, max_tokens = some_ids(rng, stems), rng.randint(2, 3), rng.randint(1, 8)
    penalty = rng.choice([0, 1, 2])
    options = BeamOptions(width, results=width, length_penalty=penalty)
    request = BeamSearch(prompt, Sampling(), IdWatcher(max_tokens, STOP), options, OutputOptions(max_tokens))

    def check():
        expected = slow_reference.beam_search(MODEL, prompt, width, max_tokens, STOP, penalty)
        assert [each.watcher.token_ids for each in request.completions] == [ids for _, ids in expected]
        assert [each.beam_score for each in request.completions] == pytest.approx([s for s, _ in expected], abs=1e-4)

    return request, check


def scoring(rng, stems):
    contexts = [some_ids(rng, stems) for _ in range(rng.randint(1, 3))]
    pairs = [(rng.choice(contexts), rng.choices(range(2), k=rng.randint(0, 5))) for _ in range(rng.randint(1, 8))]
    request = Scoring(pairs)

    def check():
        for item, (context, continuation) in zip(request.items, pairs, strict=True):
            expected = slow_reference.logprobs(MODEL, context + continuation, len(context))
            assert item.logprob == pytest.approx(sum(each.value for each in expected))
            assert item.is_greedy == all(each.is_greedy for each in expected)

    return request, check


def run_and_check(rng, engine, arriving, cancel_chance):
    """Add and cancel the requests at random steps, and check each one that was not cancelled."""
    checks, callers = {}, range(rng.choice([1, 3, 100]))
    for _ in range(20_000):
        while arriving and rng.random() < 0.4:
            request, checks[request] = arriving.pop()
            request.caller = rng.choice(callers)
            engine.add(request)
        unfinished = [request for request in checks if not request.done]
        if unfinished and rng.random() < cancel_chance:
            engine.cancel(cancelled := rng.choice(unfinished))
            del checks[cancelled]
        engine.step()
        engine.check_integrity()
        if isinstance(engine.speculator, DraftModel):
            engine.speculator._engine.check_integrity()
        if not arriving and not engine.busy:
            break
    for request, check in checks.items():
        assert (request.done, request.error) == (True, None)
        check()
