"""Runs contenders in turn and prints ratios. Timings on a shared machine drift, so only neighbouring runs compare."""

import argparse
import os
import statistics
import subprocess
import sys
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


def until_it_prints(sign, command, folder=None, **variables):
    """A contender that times Python with these arguments until it prints the sign, and then ends it."""

    def contender(round_number):
        # After the first run has filled the caches, none waits for the network.
        settings = {"HF_HUB_OFFLINE": "1"} if round_number else {}
        environment = os.environ | variables | settings | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        start, printed = time.perf_counter(), b""
        with subprocess.Popen(
            [sys.executable, *command],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            while sign not in printed:
                if not (more := process.stdout.read1()):
                    raise SystemExit(f"the command ended before it printed {sign}:\n{printed.decode()[-2000:]}")
                printed += more
            seconds = time.perf_counter() - start
            process.kill()
        return seconds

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
    """Print each other's median cost over the first one's, and the rounds' ratios. Above 1×, the first is ahead.

    The ratio of each one's best round is the one that a busy host disturbs least.
    """
    (ours, our_costs), *peers = costs.items()
    for peer, peer_costs in peers:
        ratios = [theirs / mine for mine, theirs in zip(our_costs, peer_costs, strict=True)]
        mine, theirs = statistics.median(our_costs), statistics.median(peer_costs)
        print(
            f"{work}: {theirs / mine:.2f}×, best rounds {min(peer_costs) / min(our_costs):.2f}× "
            f"({min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} rounds, median "
            f"{statistics.median(ratios):.2f}); {ours} {mine:.4g} {unit}, {peer} {theirs:.4g} {unit}",
            flush=True,
        )
