"""Measures how a model shares the processor: beside a second process on the same cores, and while it is idle."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import cache

import engines
import peers

from tokenseam import SamplingParams

DECODE_SECONDS = 2
IDLE_SECONDS = 3


@cache
def loaded(model, backend, threads):
    return engines.load_llm(model, "16-bit", threads, 2048, backend)


def tokens_a_second(args):
    llm = loaded(args.model, args.backend, args.threads)
    llm.reset_prefix_cache()
    before, start = llm.stats.generated_tokens, time.perf_counter()
    with closing(llm.generate_stream([100], SamplingParams(temperature=0, ignore_eos=True))) as stream:
        for _ in stream:
            if time.perf_counter() - start > DECODE_SECONDS:
                break
        return (llm.stats.generated_tokens - before) / (time.perf_counter() - start)


def contention(args):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:

        def at_once(*processes):
            return [each.result() for each in [process.submit(tokens_a_second, args) for process in processes]]

        at_once(first, second)
        rounds = [[*at_once(first), *at_once(second), *at_once(first, second)] for _ in range(args.rounds)]
    speeds = [statistics.median(each) for each in zip(*rounds, strict=True)]
    for number, (alone, together) in enumerate(zip(speeds[:2], speeds[2:], strict=True), 1):
        print(
            f"process {number} of 2, {args.threads} threads each: {together / alone:.2f} of its lone speed, "
            f"{together:.3g} and {alone:.3g} tokens a second",
            flush=True,
        )


def idle_seconds(args):
    tokens_a_second(args)
    start = time.process_time()
    time.sleep(IDLE_SECONDS)
    return time.process_time() - start


def idle(args):
    used = peers.in_new_process(idle_seconds, args)
    print(f"in the {IDLE_SECONDS} s after its last token, a loaded model used {used * 1e3:.1f} ms of CPU", flush=True)


ROWS = {"contention": contention, "idle": idle}


def main():
    parser = peers.options(__doc__, ROWS)
    peers.add_backend_option(parser)
    args = parser.parse_args()
    for name in args.rows:
        ROWS[name](args)


if __name__ == "__main__":
    main()
