"""Times prefill, decode, concurrent requests and chats with one system prompt against OpenVINO GenAI and llama.cpp.

All engines get the same random ids, new in each round, and the same threads. Decoding is greedy and goes on past the
end of sequence. llama.cpp gets the settings that are quickest for it in a trial, and keeps its own 16-bit cache.
"""

import random
import statistics
from functools import partial
from itertools import product
from typing import NamedTuple

import engines
import hardware
import peers
from harness import alternate, report, timed

TRIAL_TOKENS = 6


class Load(NamedTuple):
    requests: int
    prompt: int
    output: int
    shared: int = 0
    """The tokens before each prompt that all have in common. An earlier request has left them in the cache."""

    def __str__(self):
        return f"{self.requests} × ({f'{self.shared} shared, ' * bool(self.shared)}{self.prompt} in, {self.output} out)"

    @property
    def prefix(self):
        return _random_ids(random.Random(0), self.shared)

    @property
    def cache_tokens(self):
        """With a spare block for each request."""
        blocks = -(-self.shared // engines.BLOCK) + self.requests * (
            -(-(self.prompt + self.output) // engines.BLOCK) + 1
        )
        return blocks * engines.BLOCK


ROWS = {
    "prefill": Load(1, 512, 1),
    "decode": Load(1, 4, 64),
    "concurrent": Load(16, 128, 64),
    "shared": Load(16, 32, 32, shared=1000),
}
# Where the host takes the processor away at times, some of many short rounds are left alone.
SHORT_ROWS = ROWS | {
    "decode": Load(1, 4, 16),
    "concurrent": Load(16, 32, 16),
    "shared": Load(16, 8, 8, shared=1000),
}
PEERS = ["genai", "llamacpp"]


def _random_ids(draw, count):
    return draw.choices(range(100, 30_000), k=count)


def work(generate, load, round_number):
    draw = random.Random(f"{load} {round_number}")
    prompts = [load.prefix + _random_ids(draw, load.prompt) for _ in range(load.requests)]
    lengths = [len(output) for output in generate(prompts, load.output)]
    if lengths != [load.output] * load.requests:
        raise SystemExit(f"{load} gave outputs of {lengths} tokens, so the times do not compare")


def least_seconds(limits, shape, weights, load, backend):
    """What the machine's limits allow, if each step reads all weights and the cache once."""
    weight_bytes = 1 if weights == "int8" else 2
    token_bytes = engines.token_bytes(shape, weights, backend)
    steps = [(0, load.prompt), *((load.prompt + done, 1) for done in range(load.output - 1))]
    return sum(
        limits.least_seconds(
            shape,
            weight_bytes,
            (load.shared + load.requests * own) * token_bytes,
            load.requests,
            load.shared + own,
            new,
        )
        for own, new in steps
    )


def quickest_llamacpp(model, threads, load):
    trial = load._replace(prompt=min(load.prompt, 512 // load.requests**2), output=min(load.output, TRIAL_TOKENS))
    if load.requests == 1 or load.shared:
        trial = trial._replace(prompt=min(trial.prompt, 128))
    contexts = {
        f"flash attention {'on' if flash else 'off'}, {'one pool' if one_pool else 'a pool each'}": engines.llamacpp(
            model, threads, load.requests, load.prompt + load.output, load.prefix, flash, one_pool
        )
        for flash, one_pool in product((True, False), (True, False)[: load.requests])
    }
    trials = {name: partial(work, generate, trial, 0) for name, generate in contexts.items()}
    return contexts[peers.fastest("  llama.cpp", trials, repeats=2)]


def genai_pipelines(args, weights, load, cache_tokens):
    """Each of GenAI's ways to run the load that may be its quickest."""
    folder, settings = engines.ir_folder(args.exports, weights), engines.genai_settings(weights, args.threads)
    pipelines = {"GenAI": engines.genai_paged(folder, settings, cache_tokens, prefix_cache=bool(load.shared))}
    if load.requests == 1:
        pipelines["GenAI stateful"] = engines.genai_stateful(folder, settings)
    if weights == "int8" and load.requests == 1:
        # Rounding the activations helps a batch, and slows a lone stream.
        unrounded = settings | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        pipelines["GenAI, unrounded"] = engines.genai_paged(folder, unrounded, cache_tokens)
        pipelines["GenAI stateful, unrounded"] = engines.genai_stateful(folder, unrounded)
    return pipelines


def compare(args, weights, loads, limits):
    cache_tokens = max(load.cache_tokens for load in (*loads.values(), ROWS["prefill"]))
    llm = engines.load_llm(args.model, weights, args.threads, cache_tokens, args.backend)
    print(f"tokenseam runs on {llm.backend} in {llm.dtype}", flush=True)
    if "llamacpp" in args.peers:
        gguf = engines.llamacpp_model(engines.exported(args.exports, engines.WEIGHTS[weights][3]))
    for name, load in loads.items():
        # The last row's peers are freed before this row's are built.
        generators, contenders, generate = {"tokenseam": engines.ours(llm)}, None, None
        if "genai" in args.peers:
            generators |= genai_pipelines(args, weights, load, cache_tokens)
        if "llamacpp" in args.peers:
            generators["llama.cpp"] = quickest_llamacpp(gguf, args.threads, load)
        llm.reset_prefix_cache()
        for generate in generators.values():
            # The first call caches what is shared, and the second prepares the kernels of this many streams.
            work(generate, load._replace(requests=1, output=1), 0)
            work(generate, load._replace(prompt=min(load.prompt, 4), output=min(load.output, 3)), 0)
        contenders = {engine: timed(partial(work, generate, load)) for engine, generate in generators.items()}
        costs = alternate(contenders, args.rounds, warm_up=False)
        report(f"{name}, {weights}, {load}", costs)
        least = least_seconds(limits, engines.shape_of(args.model), weights, load, llm.backend)
        print(
            f"  tokenseam is at {least / statistics.median(costs['tokenseam']):.0%} of the machine's limit", flush=True
        )


def main():
    parser = peers.options(__doc__, ROWS, exported=True)
    parser.add_argument("--weights", nargs="+", choices=engines.WEIGHTS, default=list(engines.WEIGHTS))
    parser.add_argument("--prompt-tokens", type=int, help="in the concurrent row")
    parser.add_argument("--output-tokens", type=int, help="in every row but prefill")
    parser.add_argument("--short", action="store_true", help="less work in a round, for many --rounds")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="only these are loaded")
    peers.add_backend_option(parser)
    args = parser.parse_args()
    loads = {
        name: load._replace(
            prompt=(name == "concurrent" and args.prompt_tokens) or load.prompt,
            output=(name != "prefill" and args.output_tokens) or load.output,
        )
        for name, load in (SHORT_ROWS if args.short else ROWS).items()
        if name in args.rows
    }
    for weights in args.weights:
        arithmetic = engines.precision_of(weights).name
        limits = hardware.measure(args.threads, arithmetic)
        print(f"{args.model}, {weights}, {args.threads} threads, in {arithmetic}. The machine's limits: {limits}")
        # A process each, so that one set of engines is in memory at a time.
        peers.in_new_process(compare, args, weights, loads, limits)


if __name__ == "__main__":
    main()
