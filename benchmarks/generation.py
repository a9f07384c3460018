"""Times prefill, decode and concurrent requests against OpenVINO GenAI, and compares peak memory (on Linux).

Both engines get the same random ids, new in each round, and the same threads, precision and number of cache blocks.
Decoding is greedy and goes on past the end of sequence. The memory row runs the concurrent load, which fills most of
the cache, in a new process for each engine and round.
"""

import multiprocessing
import random
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import peers
from harness import alternate, report, timed


class Load(NamedTuple):
    requests: int
    prompt: int
    output: int

    def __str__(self):
        return f"{self.requests} × ({self.prompt} in, {self.output} out)"


ROWS = {
    "prefill": Load(1, 512, 1),
    "decode": Load(1, 4, 64),
    "concurrent": Load(16, 128, 64),
    "memory": Load(16, 128, 64),
}


def load_llm(args, cache_tokens):
    from tokenseam import LLM
    from tokenseam.checkpoint.architecture import read_architecture
    from tokenseam.checkpoint.files import find_checkpoint
    from tokenseam.runtimes.loading import GIB
    from tokenseam.runtimes.openvino.precision import choose_precision

    shape = read_architecture(find_checkpoint(args.model))
    cache_size = cache_tokens * shape.cached_values * choose_precision("auto").element_type.size / GIB
    return LLM(args.model, threads=args.threads, cache_size=cache_size, max_model_len=min(cache_tokens, shape.window))


def run_ours(llm, prompts, tokens):
    from tokenseam import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    return [result.outputs[0].token_ids for result in llm.generate(prompts, params)]


def run_genai(generate, prompts, tokens):
    return generate(prompts, max_new_tokens=tokens, ignore_eos=True)


def work(run, load, round_number):
    draw = random.Random(f"{load} {round_number}")
    prompts = [draw.choices(range(100, 30_000), k=load.prompt) for _ in range(load.requests)]
    lengths = [len(output) for output in run(prompts, load.output)]
    if lengths != [load.output] * load.requests:
        raise SystemExit(f"{load} gave outputs of {lengths} tokens, so the times do not compare")


def cache_tokens_for(loads):
    """Room for the largest load, with a spare block for each request."""
    block = peers.GENAI_BLOCK
    return max(load.requests * (-(-(load.prompt + load.output) // block) + 1) * block for load in loads)


def peak_mib(engine, args, dtype, load, round_number):
    cache_tokens = cache_tokens_for([load])
    if engine == "tokenseam":
        run = partial(run_ours, load_llm(args, cache_tokens))
    else:
        run = partial(run_genai, peers.genai_paged(args.ir, dtype, args.threads, cache_tokens))
    work(run, load, round_number)
    return peak_so_far()


def peak_so_far():
    # getrusage would report the parent's peak, which a child inherits.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare_speed(loads, args, dtype):
    cache_tokens = cache_tokens_for(loads.values())
    llm = load_llm(args, cache_tokens)
    paged = {"GenAI": peers.genai_paged(args.ir, dtype, args.threads, cache_tokens)}
    stateful = {}
    if any(load.requests == 1 for load in loads.values()):
        stateful["GenAI stateful"] = peers.genai_stateful(args.ir, dtype, args.threads)
    for name, load in loads.items():
        contenders = {"tokenseam": peers.cold(llm, timed(partial(work, partial(run_ours, llm), load)))}
        for peer, generate in (paged | stateful if load.requests == 1 else paged).items():
            contenders[peer] = timed(partial(work, partial(run_genai, generate), load))
        report(f"{name}, {load}", alternate(contenders, args.rounds))


def main():
    parser = peers.options(__doc__, ROWS, exported=True)
    parser.add_argument("--requests", type=int, help="in the concurrent and memory rows")
    parser.add_argument("--prompt-tokens", type=int, help="in every row but decode")
    parser.add_argument("--output-tokens", type=int, help="in every row but prefill")
    args = parser.parse_args()
    peers.check_export(args.ir)
    from tokenseam.runtimes.openvino.precision import choose_precision

    dtype = choose_precision("auto").name
    peers.describe(args.model, dtype, args.threads, "tokenseam and GenAI")
    loads = {}
    for name in args.rows:
        load = ROWS[name]
        loads[name] = Load(
            (load.requests > 1 and args.requests) or load.requests,
            (name != "decode" and args.prompt_tokens) or load.prompt,
            (name != "prefill" and args.output_tokens) or load.output,
        )
    memory = loads.pop("memory", None)
    if loads:
        compare_speed(loads, args, dtype)
    if memory:
        contenders = {
            name: partial(in_new_process, peak_mib, name, args, dtype, memory) for name in ("tokenseam", "GenAI")
        }
        costs = alternate(contenders, args.rounds, warm_up=False)
        report(f"peak memory, {memory}, a cache of {cache_tokens_for([memory])} tokens", costs, "MiB")


if __name__ == "__main__":
    main()
