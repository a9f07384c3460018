"""Reduces a row of logits to the few log-probabilities that are wanted."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from tokenseam.runtimes.interface import WHOLE_ROW, Logits, Logprob


def log_normalizer(logits: Logits) -> np.float32:
    best = logits.max()
    shifted = logits - best
    return np.float32(best + np.log(np.exp(shifted, out=shifted).sum()))


def best_ids(values: Logits, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, best first, and the lower index first among equals."""
    if count <= 0:
        return np.empty(0, np.intp)
    if count == 1:
        return np.array([values.argmax()])
    count = min(count, len(values))
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


def logprobs_of(
    logits: Logits, tokens: Iterable[int], top: int, normalizer: np.float32 | None = None, greedy: int | None = None
) -> list[Logprob]:
    """`normalizer` and `greedy` are computed here unless the caller already has them."""
    normalizer = log_normalizer(logits) if normalizer is None else normalizer
    greedy = int(logits.argmax()) if greedy is None else greedy
    likeliest = [greedy] if top in (1, WHOLE_ROW) else best_ids(logits, top)
    best = tuple((int(token), float(logits[token] - normalizer)) for token in likeliest)
    row = logits.copy() if top == WHOLE_ROW else None
    return [Logprob(float(logits[token] - normalizer), token == greedy, best, row) for token in tokens]


def reduce_targets(rows: Logits, targets: Sequence[tuple[int, int]], top: int) -> list[Logprob]:
    """Answer a chunk's targets. `rows` starts with the logits of each row that they name, in order."""
    by_row = groupby(targets, key=lambda target: target[0])
    return [
        logprob
        for (_, group), logits in zip(by_row, rows, strict=False)
        for logprob in logprobs_of(logits, (token for _, token in group), top)
    ]
