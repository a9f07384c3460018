"""What following an output costs for each token: late in a long output against early, and with 10,000 bans.

Only the watcher runs, so no weights are needed, and the times are its thread's processor time.
"""

import argparse
import itertools
import random
import statistics
import time
from pydoc_data.topics import topics

from harness import alternate, report

from tokenseam import Codec, SamplingParams
from tokenseam.text.watch.rules import compile_rules
from tokenseam.text.watch.watcher import TextWatcher
from tokenseam.watcher import Verdict

# Real prose and code that every Python has, and characters that span tokens.
TEXT = " naïve 猫 🦜 ".join(topics.values())
EARLY = 100
WINDOW = 100
STEP_SECONDS = 0.025


def start(codec, **options):
    rules = compile_rules(codec, SamplingParams(**options), codec.stop_token_ids)
    return TextWatcher(rules, codec.encode("Explain Python."), 10**9)


def follow(watcher, ids):
    for token in ids:
        watcher.mask()
        if watcher.push(token) is not Verdict.GO_ON:
            raise SystemExit("a rule fired, so this run measures something else")
        watcher.take()


def phrases_that_never_fire(count, seed):
    """Each starts with a word of the text, so that the search always has a partial match to follow."""
    words = sorted({word for word in TEXT.split() if word.isalpha()})
    rng = random.Random(seed)
    return [f"{rng.choice(words)} {rng.choice(words)}zq{number}" for number in range(count)]


def after(codec, ids, length, options):
    """A contender: the microseconds for each of the same tokens, in an output that already has `length`."""
    begun = start(codec, **options)
    follow(begun, itertools.islice(itertools.cycle(ids), length))

    def contender(_):
        seconds = []
        for first in range(0, 20 * WINDOW, WINDOW):
            watcher = begun.copy()
            # The first pushes make a fresh copy's lists grow, and release what the long run held back.
            follow(watcher, ids[first : first + 10])
            began = time.thread_time()
            follow(watcher, ids[first + 10 : first + 10 + WINDOW])
            seconds.append(time.thread_time() - began)
        return statistics.mean(seconds) / WINDOW * 1e6

    return contender


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    codec = Codec.load(options.model)
    ids = codec.encode_literal(TEXT[:100_000])

    ruled = {"stop": ["\n\nUser:", "the end of it"], "bad_words": phrases_that_never_fire(10_000, 0)}
    for name, rules in {"no rules": {}, "2 stop strings and 10,000 bans": ruled}.items():
        contenders = {f"at {length:,}": after(codec, ids, length, rules) for length in (EARLY, options.tokens)}
        report(f"streaming, {name}", alternate(contenders, options.rounds), "µs a token")

    def request(count, is_new):
        def contender(round_number):
            phrases = phrases_that_never_fire(count, 1 + round_number * is_new)
            began = time.thread_time()
            follow(start(codec, bad_words=phrases), ids[:128])
            return (time.thread_time() - began) / 128

        return contender

    for name, is_new in {"a list seen before": False, "a new list": True}.items():
        costs = alternate({"free": request(0, is_new), "banned": request(10_000, is_new)}, options.rounds)
        extra = statistics.median(costs["banned"]) - statistics.median(costs["free"])
        print(
            f"10,000 bans, {name}, over a request of 128 tokens: {extra * 1e6:.0f} µs a token, "
            f"{extra / STEP_SECONDS:.2%} of a {STEP_SECONDS * 1e3:.0f} ms step"
        )


if __name__ == "__main__":
    main()
