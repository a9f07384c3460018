"""Measures peak memory, Python's share of a step, and how time and memory grow with context and streams (on Linux).

Each load runs in a new process, with the default cache. Memory is compared with an allowance: the weights, the cache
in use, and 300 MB.
"""

import statistics
import time
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import engines
import hardware
import peers
from generation import ROWS as LOADS
from generation import Load, least_seconds, work
from harness import alternate, report

from tokenseam import LLM, SamplingParams

MIB = 2**20
ALLOWED_BYTES = 300e6
STEPS = 16
GROWTH = {
    "context": [Load(1, context - STEPS, STEPS + 1) for context in (512, 2000, 4000, 8000)],
    "streams": [Load(streams, 32, STEPS + 1) for streams in (1, 4, 16, 64)],
}


def allowance_mib(args, weights, load):
    shape = engines.shape_of(args.model)
    cache_bytes = load.requests * (load.prompt + load.output) * engines.token_bytes(shape, weights, args.backend)
    return (shape.parameters * (1 if weights == "int8" else 2) + cache_bytes + ALLOWED_BYTES) / MIB


def peak_mib(engine, args, weights, load, round_number):
    if engine == "tokenseam":
        generate = engines.ours(engines.plain_llm(args.model, args.backend, weights, threads=args.threads))
    else:
        folder = engines.exported(args.exports, engines.WEIGHTS[weights][1])
        generate = engines.genai_paged(folder, engines.genai_settings(weights, args.threads), load.cache_tokens)
    # One request first, since a lone stream and a batch may each need their own layout of the weights.
    work(generate, Load(1, 4, 2), round_number)
    work(generate, load, round_number)
    return peers.peak_mib()


def memory(args):
    # The same tokens as the concurrent load, in fewer steps.
    load = LOADS["concurrent"]
    load = load._replace(prompt=load.prompt + load.output - 4, output=4)
    for weights in engines.WEIGHTS:
        names = ["tokenseam", "GenAI"] if args.exports else ["tokenseam"]
        contenders = {name: partial(peers.in_new_process, peak_mib, name, args, weights, load) for name in names}
        costs = alternate(contenders, 1, warm_up=False)
        report(f"peak memory, {weights}, {load}", costs, "MiB")
        (ours,), allowed = costs["tokenseam"], allowance_mib(args, weights, load)
        print(f"  tokenseam's {ours:.0f} MiB are {ours / allowed:.2f}× the allowance of {allowed:.0f} MiB", flush=True)


def peak_after_every_size(args):
    llm = engines.plain_llm(args.model, args.backend, threads=args.threads, cache_size=0.05, max_model_len=1024)
    generate = engines.ours(llm)
    for size in range(1, engines.BATCH_TOKENS + 1):
        work(generate, Load(1, size, 1), 0)
    return peers.peak_mib()


def sizes(args):
    """A server meets every size of step in time, and OpenVINO makes kernels for each."""
    peak = peers.in_new_process(peak_after_every_size, args)
    allowed = allowance_mib(args, "16-bit", Load(1, 1024, 0))
    print(f"after a step of each size: {peak:.0f} MiB, {peak / allowed:.2f}× the allowance", flush=True)


@contextmanager
def kernel_clock(llm):
    """A function that gives the seconds which the backend's kernels took in the step just made."""
    runtime = llm._pipeline.engine.runtime
    if llm.backend == "openvino":
        yield lambda: runtime._request.latency / 1000
        return
    run, calls = type(runtime._program).run, []

    def timed_run(*arguments, **keywords):
        start = time.perf_counter()
        result = run(*arguments, **keywords)
        calls.append(time.perf_counter() - start)
        return result

    def take():
        seconds = sum(calls)
        calls.clear()
        return seconds

    with patch.object(type(runtime._program), "run", timed_run):
        yield take


def python_share(args):
    """All that is not the kernels' own time counts as Python's, the search of prompt lookup included."""
    for weights, (dtype, *_) in engines.WEIGHTS.items():
        llm = engines.settled(LLM(args.model, args.backend, dtype, threads=args.threads))
        params = SamplingParams(temperature=0.8, top_p=0.95, seed=0, max_tokens=128, ignore_eos=True)
        stream = llm.generate_stream("Once upon a time", params)
        next(stream)
        with kernel_clock(llm) as kernel_seconds:
            steps, start = [], time.perf_counter()
            for _ in stream:
                now = time.perf_counter()
                steps.append((now - start, now - start - kernel_seconds()))
                start = now
        step, python = map(statistics.median, zip(*steps, strict=True))
        print(f"Python's share, {weights}: {python / step:.1%}, {python * 1e3:.2f} of {step * 1e3:.1f} ms", flush=True)


def timed_steps(args, load):
    """The seconds until every stream has its first token, the median seconds of a step after that, and the peak."""
    llm = engines.settled(engines.plain_llm(args.model, args.backend, threads=args.threads))
    work(engines.ours(llm), Load(load.requests, 4, 3), 0)
    ends, begun = {}, set()

    def generate(prompts, tokens):
        outputs = [[] for _ in prompts]
        for piece in llm.generate_stream(prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)):
            outputs[piece.prompt_index] += piece.outputs[0].token_ids
            begun.add(piece.prompt_index)
            if len(begun) == len(prompts):
                ends.setdefault(llm.stats.steps, time.perf_counter())
        return outputs

    start = time.perf_counter()
    work(generate, load, 1)
    steps = [(ends[b] - ends[a]) / (b - a) for a, b in zip(ends, list(ends)[1:], strict=False)]
    return min(ends.values()) - start, statistics.median(steps), peers.peak_mib()


def growth(row, args):
    limits = hardware.measure(args.threads, engines.precision_of("16-bit").name)
    print(f"The machine's limits: {limits}")
    least = partial(least_seconds, limits, engines.shape_of(args.model), "16-bit", backend=args.backend)
    for load in GROWTH[row]:
        prefill, step, peak = peers.in_new_process(timed_steps, args, load)
        least_prefill = least(load._replace(output=1))
        least_step = (least(load) - least_prefill) / (load.output - 1)
        print(
            f"{load}: prefill {prefill:.3g} s ({least_prefill / prefill:.0%} of the limit), "
            f"a step {step * 1e3:.0f} ms ({least_step / step:.0%}), "
            f"{peak:.0f} MiB ({peak / allowance_mib(args, '16-bit', load):.2f}× the allowance)",
            flush=True,
        )


ROWS = {"memory": memory, "sizes": sizes, "python": python_share, **{row: partial(growth, row) for row in GROWTH}}


def main():
    parser = peers.options(__doc__, ROWS, exported=True)
    peers.add_backend_option(parser)
    args = parser.parse_args()
    for name in args.rows:
        ROWS[name](args)


if __name__ == "__main__":
    main()
