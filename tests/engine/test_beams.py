"""Diverse groups and rules in beam search. Plain beams are compared with references elsewhere."""

import copy
from itertools import pairwise

import numpy as np
from fakes import FakeRuntime, IdWatcher, random_model, run

from tokenseam.engine.beams import MAX_TRIES, BeamOptions, BeamSearch
from tokenseam.engine.generation import OutputOptions
from tokenseam.engine.local import LocalEngine
from tokenseam.engine.sampling import Sampling
from tokenseam.watcher import Verdict

LENGTH = 8


def search(options, model=None, banned=(), **sampling):
    request = BeamSearch([1, 2], Sampling(**sampling), IdWatcher(LENGTH, banned=banned), options, OutputOptions(LENGTH))
    run(LocalEngine(FakeRuntime(model or random_model(12), 12)), request)
    return [completion.watcher.token_ids for completion in request.completions]


def test_a_high_diversity_penalty_keeps_groups_apart_at_every_position():
    outputs = search(BeamOptions(3, results=3, groups=3, diversity_penalty=100))
    assert [len(set(tokens)) for tokens in zip(*outputs, strict=True)] == [3] * LENGTH


def test_the_first_group_is_a_plain_search():
    plain = search(BeamOptions(2, results=2))
    diverse = search(BeamOptions(6, results=6, groups=3, diversity_penalty=1))
    assert all(output in diverse for output in plain)


def test_no_ngram_repeats():
    def repeats(outputs):
        return any(len(set(pairwise(ids))) < LENGTH - 1 for ids in outputs)

    loops = random_model(12, memory=1, spread=5)
    assert repeats(search(BeamOptions(4, results=4), loops))
    assert not repeats(search(BeamOptions(4, results=4), loops, no_repeat_ngram_size=2))


def test_a_banned_candidate_gives_its_place_to_the_next():
    best = search(BeamOptions(3, results=3))[0]
    outputs = search(BeamOptions(3, results=3), banned=best[2:4])
    assert [len(ids) for ids in outputs] == [LENGTH] * 3
    assert all(ids[start : start + 2] != best[2:4] for ids in outputs for start in range(LENGTH))


def test_one_beams_refusals_do_not_end_the_others():
    size = 4 * MAX_TRIES

    class NothingAfterZero(IdWatcher):
        def push(self, token):
            return Verdict.REWIND if self.token_ids == [0] else super().push(token)

        def copy(self):
            return copy.deepcopy(self)

    def model(ids):
        return np.float32([40, 20] + [0] * (size - 2) if len(ids) == 1 else [0] * size)

    request = BeamSearch([1], Sampling(), NothingAfterZero(3), BeamOptions(2), OutputOptions(3))
    run(LocalEngine(FakeRuntime(model, size)), request)
    assert request.completions[0].watcher.token_ids == [1, 0, 0]
