"""Reduces logits on their device, so that only what a chunk asked for reaches the host."""

from collections.abc import Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from tokenseam.runtimes.interface import WHOLE_ROW, Chunk, ChunkResult, Logprob
from tokenseam.runtimes.packing import pack_step


def wanted_rows(chunks: Sequence[Chunk]) -> list[int]:
    """Rows of the chunks laid end to end: all that targets name, then all that are wanted whole."""
    step = pack_step(chunks)
    return [*chain(*step.target_rows), *chain(*step.logit_rows)]


def answer(chunks: Sequence[Chunk], logits: Tensor) -> list[ChunkResult]:
    """`logits` holds the `wanted_rows` of these chunks."""
    split = len(logits) - sum(chunk.logit_rows for chunk in chunks)
    logprobs = iter(_logprobs(chunks, logits[:split]) if split else ())
    whole = logits[split:].cpu().numpy()
    results = []
    for chunk in chunks:
        results.append(ChunkResult(whole[: chunk.logit_rows], list(islice(logprobs, len(chunk.targets)))))
        whole = whole[chunk.logit_rows :]
    return results


def _logprobs(chunks: Sequence[Chunk], logits: Tensor) -> list[Logprob]:
    numbers: dict[tuple[int, int], int] = {}
    targets = [
        (numbers.setdefault((index, row), len(numbers)), token, chunk.top)
        for index, chunk in enumerate(chunks)
        for row, token in chunk.targets
    ]
    rows, tokens, _ = torch.tensor(targets, device=logits.device).unbind(1)
    normalizers = logits.logsumexp(1)
    values = (logits[rows, tokens] - normalizers[rows]).tolist()
    greedy = (logits.argmax(1)[rows] == tokens).tolist()
    best = _best(logits, normalizers, max(1 if top == WHOLE_ROW else top for _, _, top in targets))
    return [
        Logprob(value, is_greedy, tuple(best[row][:1]), logits[row].cpu().numpy())
        if top == WHOLE_ROW
        else Logprob(value, is_greedy, tuple(best[row][:top]))
        for (row, _, top), value, is_greedy in zip(targets, values, greedy, strict=True)
    ]


def _best(logits: Tensor, normalizers: Tensor, count: int) -> list[list[tuple[int, float]]]:
    """At least `count` ids of each row, best first. 16-bit logits often tie, and then the lower id comes first."""
    best: list[list[tuple[int, float]]] = [[] for _ in range(len(logits))]
    if count:
        lowest = logits.topk(min(count, logits.shape[1])).values[:, -1:]
        rows, tokens = (logits >= lowest).nonzero().unbind(1)
        order = logits[rows, tokens].argsort(descending=True, stable=True)
        rows, tokens = rows[order], tokens[order]
        values = logits[rows, tokens] - normalizers[rows]
        for row, token, value in zip(rows.tolist(), tokens.tolist(), values.tolist(), strict=True):
            best[row].append((token, value))
    return best
