"""Compares every scored log-probability with that of lm-eval's hf backend, both in float32.

Two scores are equal when they are within 0.002, plus 0.0001 for each scored token. Exits with 1 if any pair is not.
"""

import argparse
from itertools import chain
from typing import NamedTuple

import peers
import psutil

from tokenseam import LLM, TokenseamLM

TASKS = ["arc_easy", "arc_challenge", "mmlu_anatomy"]


class Parity(NamedTuple):
    scores: int
    largest_gap: float
    unequal: int
    greedy_differs: int


def compare(llm, peer, requests):
    ours = TokenseamLM(llm, progress=False).loglikelihood(requests)
    theirs = peer.loglikelihood(requests, disable_tqdm=True)
    gaps = [abs(mine[0] - other[0]) for mine, other in zip(ours, theirs, strict=True)]
    allowed = [0.002 + 0.0001 * len(llm.codec.encode_pair(*request.args)[1]) for request in requests]
    unequal = sum(not gap <= limit for gap, limit in zip(gaps, allowed, strict=True))
    greedy_differs = sum(mine[1] != other[1] for mine, other in zip(ours, theirs, strict=True))
    return Parity(len(gaps), max(gaps), unequal, greedy_differs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--documents", type=int, default=100)
    peers.add_data_option(parser)
    args = parser.parse_args()

    llm = LLM(args.model, dtype="float32")
    model = peers.transformers_model(args.model, psutil.cpu_count(logical=False), "float32")
    peer = peers.lm_eval_hf(args.model, model, batch_size=8)
    unequal = 0
    for task, documents in peers.lm_eval_documents(args.tasks, 0, args.documents, args.data).items():
        parity = compare(llm, peer, list(chain.from_iterable(documents)))
        unequal += parity.unequal
        print(
            f"{task}: {len(documents)} documents, {parity.scores} scores, largest gap {parity.largest_gap:.2g}, "
            f"{parity.unequal} unequal, is_greedy differs in {parity.greedy_differs}",
            flush=True,
        )
    raise SystemExit(bool(unequal))


if __name__ == "__main__":
    main()
