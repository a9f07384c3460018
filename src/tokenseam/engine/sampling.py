"""From logits to one id. Nothing here keeps state, so a rewind has nothing to undo."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tokenseam.errors import TokenseamError
from tokenseam.runtimes.interface import Logits

_RACE_WIDTH = 256
# Below this, dividing by the temperature overflows long before sampling differs from greedy decoding.
_MIN_TEMPERATURE = 1e-5


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The options that act on ids, with every default filled in."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed: NDArray[np.bool_] | None = None

    @cached_property
    def output_penalty(self) -> str | None:
        """The name of a penalty in use that counts only the output's ids."""
        return next((name for name in ("presence_penalty", "frequency_penalty") if getattr(self, name)), None)

    @cached_property
    def bias_arrays(self) -> tuple[NDArray[np.intp], Logits]:
        return np.array(list(self.logit_bias), np.intp), np.array(list(self.logit_bias.values()), np.float32)


def adjust(
    logits: Logits, sampling: Sampling, ids: list[int], prompt_length: int, mask: NDArray[np.bool_] | None
) -> Logits:
    """A copy with the bias and the penalties applied, and -inf for what is not allowed after `ids`."""
    logits = logits.copy()
    if sampling.logit_bias:
        tokens, biases = sampling.bias_arrays
        logits[tokens] += biases
    if sampling.repetition_penalty != 1:
        seen = np.array(ids)
        values = logits[seen]
        logits[seen] = np.where(values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty)
    if sampling.output_penalty and len(ids) > prompt_length:
        seen, counts = np.unique(ids[prompt_length:], return_counts=True)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if 0 < (size := sampling.no_repeat_ngram_size) <= len(ids):
        ngrams = sliding_window_view(np.array(ids), size)
        logits[ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1]] = -np.inf
    for allowed in (sampling.allowed, mask):
        if allowed is not None:
            np.putmask(logits[: len(allowed)], ~allowed[: len(logits)], -np.inf)
            logits[len(allowed) :] = -np.inf
    return logits


def best_id(logits: Logits) -> int | None:
    """The likeliest id, or None if none is allowed."""
    best = int(logits.argmax())
    if not logits[best] < np.inf:
        raise TokenseamError("the model's logits are not finite: check its weights, or run it in float32")
    return best if logits[best] > -np.inf else None


def sample(logits: Logits, sampling: Sampling, noise_key: tuple[int, int, int]) -> int | None:
    """One id, or None if none is allowed. The noise depends only on the seed and (sample, position, retry)."""
    best = best_id(logits)
    if best is None or sampling.temperature < _MIN_TEMPERATURE:
        return best
    weights = np.zeros(-(-len(logits) // _RACE_WIDTH) * _RACE_WIDTH, np.float32)
    scaled = np.subtract(logits, logits[best], out=weights[: len(logits)])
    scaled /= np.float32(sampling.temperature)
    np.exp(scaled, out=scaled)
    if floor := _min_kept_weight(weights, sampling):
        weights *= weights >= floor
    # An exponential race, as in Gumbel-max sampling. Unlike a draw along the cumulative sum it is robust to rounding,
    # so a draft with the same noise mostly agrees. Picking a group of ids first saves drawing a number for every id.
    noise = np.random.default_rng([sampling.seed % 2**64, *noise_key])
    groups = weights.reshape(-1, _RACE_WIDTH)
    times = noise.standard_exponential(_RACE_WIDTH + len(groups))
    group = int((groups.sum(axis=1) / times[_RACE_WIDTH:]).argmax())
    return group * _RACE_WIDTH + int((groups[group] / times[:_RACE_WIDTH]).argmax())


def _min_kept_weight(weights: Logits, sampling: Sampling) -> float:
    """The smallest weight that passes top-k, then top-p and min-p. The best id has weight 1."""
    floor = 0.0
    if 0 < sampling.top_k < len(weights):
        floor = float(np.partition(weights, -sampling.top_k)[-sampling.top_k])
        weights = weights[weights >= floor]
    if sampling.top_p < 1:
        total = float(weights.sum())
        # Ids lighter than this cannot add up to the mass that is cut, so they need no sorting.
        heavy = np.sort(weights.compress(weights >= min(total * (1 - sampling.top_p) / len(weights), 1)))[::-1]
        last = int(np.searchsorted(np.cumsum(heavy, dtype=np.float64), total * sampling.top_p))
        floor = float(heavy[min(last, len(heavy) - 1)])
    return max(floor, sampling.min_p)
