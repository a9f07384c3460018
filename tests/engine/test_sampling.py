import numpy as np
import pytest

from tokenseam import TokenseamError
from tokenseam.engine.sampling import Sampling, adjust, sample

DRAWS = 6000
# Spread over several of the sampler's groups, and uneven within them.
IDS = np.array([0, 1, 2, 255, 256, 300, 700, 999])
SHARES = np.array([0.3, 0.05, 0.02, 0.13, 0.2, 0.04, 0.16, 0.1])
LOGITS = np.full(1000, -np.inf, np.float32)
LOGITS[IDS] = np.log(SHARES)
# Chi-squared with at most 7 degrees of freedom exceeds this once in 10,000 times.
CRITICAL = 29.9


def chi_squared(tokens, weights):
    counts = np.bincount(tokens, minlength=len(LOGITS))[IDS]
    kept = weights > 0
    expected = weights[kept] / weights.sum() * len(tokens)
    return ((counts[kept] - expected) ** 2 / expected).sum() if counts[kept].sum() == len(tokens) else np.inf


def draws(**options):
    return [sample(LOGITS, Sampling(seed=7, **options), (0, position, 0)) for position in range(DRAWS)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 2}, SHARES**0.5),
        ({"temperature": 1, "top_k": 3}, SHARES * (SHARES >= 0.16)),
        ({"temperature": 1, "top_p": 0.7}, SHARES * (SHARES >= 0.13)),
        ({"temperature": 1, "min_p": 0.3}, SHARES * (SHARES >= 0.1)),
        ({"temperature": 1, "top_k": 4, "top_p": 0.7}, SHARES * (SHARES >= 0.16)),
    ],
)
def test_draws_follow_the_distribution(options, weights):
    assert chi_squared(draws(**options), weights) < CRITICAL


def test_the_statistic_catches_biased_samplers():
    assert chi_squared(draws(temperature=1.2), SHARES) > CRITICAL
    racing_on_uniform_times = IDS[(SHARES / np.random.default_rng(0).random((DRAWS, len(IDS)))).argmax(axis=1)]
    assert chi_squared(racing_on_uniform_times, SHARES) > CRITICAL


@pytest.mark.parametrize("varied", range(4))
def test_seed_sample_position_and_retry_each_give_fresh_noise(varied):
    keys = [[value if part == varied else 1 for part in range(4)] for value in range(1500)]
    tokens = [sample(LOGITS, Sampling(seed=seed, temperature=1), tuple(key)) for seed, *key in keys]
    assert chi_squared(tokens, SHARES) < CRITICAL


@pytest.mark.parametrize("options", [{"temperature": 1e-30}, {"top_p": 1e-9}, {"min_p": 1}, {"top_k": 1}])
def test_extreme_options_are_greedy(options):
    sampling = Sampling(**{"temperature": 1} | options)
    assert {sample(LOGITS, sampling, (0, position, 0)) for position in range(50)} == {0}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"repetition_penalty": 2}, [1, -4, 1, 2]),
        ({"presence_penalty": 0.5}, [2, -2.5, 1.5, 2]),
        ({"frequency_penalty": 0.5}, [2, -3, 1.5, 2]),
        ({"no_repeat_ngram_size": 2}, [2, -2, -np.inf, 2]),
        ({"logit_bias": {3: 5}}, [2, -2, 2, 7]),
        ({"allowed": np.array([True, False, False, True])}, [2, -np.inf, -np.inf, 2]),
    ],
)
def test_penalties_after_the_prompt_0_and_the_output_1_2_1(options, expected):
    assert adjust(np.float32([2, -2, 2, 2]), Sampling(**options), [0, 1, 2, 1], 1, None).tolist() == expected


def test_nothing_allowed_gives_no_id_and_broken_logits_an_error():
    assert sample(np.full(4, -np.inf, np.float32), Sampling(temperature=1), (0, 0, 0)) is None
    with pytest.raises(TokenseamError, match="not finite"):
        sample(np.float32([0, np.nan]), Sampling(), (0, 0, 0))
