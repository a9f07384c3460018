import random
import weakref

import numpy as np
import pytest
from fakes import FakeHybridRuntime, FakeRuntime, random_model

from tokenseam.engine.local import LocalEngine
from tokenseam.engine.token_scoring import TokenScoring, in_order
from tokenseam.runtimes.interface import MAX_STEP_TOKENS, WHOLE_ROW

VOCABULARY = 11
SHARED = [1, 2, 3] * 10
MODEL = random_model(VOCABULARY)


def sequence(draw, longest):
    ids = SHARED + draw.choices(range(VOCABULARY), k=draw.randint(6, longest))
    return ids, [range(len(SHARED) + 1, len(SHARED) + 3), range(len(SHARED) + 5, len(ids))]


@pytest.mark.parametrize("blocks", [12, 1024])
@pytest.mark.parametrize("make", [FakeRuntime, lambda *given: FakeHybridRuntime(*given, state_slots=6)])
def test_rows_come_whole_and_in_order(make, blocks):
    draw, engine = random.Random(0), LocalEngine(make(MODEL, VOCABULARY, blocks), token_budget=50)
    groups = [[sequence(draw, 60) for _ in range(draw.randint(0, 3))] for _ in range(20)]
    requests = [TokenScoring(group, WHOLE_ROW) for group in groups]
    updates = list(in_order(engine, requests))
    assert [request for request, _ in updates] == sorted((request for request, _ in updates), key=requests.index)
    assert {request for request, _ in updates} == set(requests)
    expected = [MODEL(ids[:at]) for group in groups for ids, spans in group for span in spans for at in span]
    scored = [each for _, logprobs in updates for each in logprobs]
    np.testing.assert_array_equal([each.logits for each in scored], np.float32(expected))
    assert [each.top[0][0] for each in scored] == np.argmax(expected, axis=1).tolist()
    engine.check_integrity()


def test_neither_rows_nor_the_cache_pile_up_and_a_shared_start_is_reused():
    draw, engine, alive = random.Random(0), LocalEngine(FakeRuntime(MODEL, VOCABULARY, 4096)), []
    for _, logprobs in in_order(engine, (TokenScoring([sequence(draw, 100)], WHOLE_ROW) for _ in range(100))):
        alive = [row for row in alive if row() is not None] + [weakref.ref(each.logits) for each in logprobs]
        assert len(alive) <= MAX_STEP_TOKENS
        assert engine.load().used_tokens <= 2 * MAX_STEP_TOKENS
    assert engine.stats.prompt_tokens - engine.stats.computed_tokens >= 90 * len(SHARED)
