"""Runs contenders in turn and prints ratios. Timings on a shared machine drift, so only neighbouring runs compare."""

import argparse
import os
import statistics
import time

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def models_and_rounds(description):
    """The command line of a benchmark that takes only those."""
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"], metavar="MODEL")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    return arguments.models, arguments.rounds


def timed(work):
    """Turn `work(round)` into a contender that returns its seconds."""

    def contender(round_number):
        start = time.perf_counter()
        work(round_number)
        return time.perf_counter() - start

    return contender


def alternate(contenders, rounds, warm_up=True):
    """Each contender's cost in every round. A contender takes the round's number, 0 being the unreported warm-up."""
    costs = {name: [] for name in contenders}
    for round_number in range(0 if warm_up else 1, rounds + 1):
        for name in list(contenders)[:: 1 if round_number % 2 else -1]:
            cost = contenders[name](round_number)
            if round_number:
                costs[name].append(cost)
    return costs


def report(work, costs, unit="s"):
    """Print every other contender's cost over the first one's: above 1×, the first is ahead."""
    (ours, our_costs), *peers = costs.items()
    for peer, peer_costs in peers:
        ratios = [theirs / mine for mine, theirs in zip(our_costs, peer_costs, strict=True)]
        print(
            f"{work}: {statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f}, {len(ratios)} rounds); "
            f"{ours} {statistics.median(our_costs):.4g} {unit}, {peer} {statistics.median(peer_costs):.4g} {unit}",
            flush=True,
        )
