"""Runs GGUF files on the native runtime and in llama.cpp: their speed, accuracy, memory and first token.

The loads are generation.py's. `kl` is each engine's mean divergence from the file's weights, dequantized by the `gguf`
package and run in float32. The memory allowed is the file's size, the most cache in use and 200 MB. `start` times
each engine's Python interface.
"""

import statistics
from functools import partial
from pathlib import Path
from unittest.mock import patch

import engines
import hardware
import numpy as np
import peers
from generation import SHORT_ROWS, Load, quickest_llamacpp, work
from harness import alternate, report, timed, until_it_prints
from quantization import KL_TOKENS, log_probabilities
from startup import ANSWER, PROMPT

from tokenseam import LLM

LOADS = ["prefill", "decode", "concurrent"]
ALLOWED_BYTES = 200e6
TOKENSEAM = """
import sys, tokenseam
file, prompt, threads = sys.argv[1:]
llm = tokenseam.LLM(file, threads=int(threads))
print(llm.generate(prompt, tokenseam.SamplingParams(max_tokens=1, temperature=0))[0].outputs[0].text, flush=True)
"""
LLAMACPP = """
import sys, llama_cpp
file, prompt, threads = sys.argv[1:]
model = llama_cpp.Llama(file, n_threads=int(threads), n_threads_batch=int(threads), verbose=False)
print(model(prompt, max_tokens=1, temperature=0)["choices"][0]["text"], flush=True)
"""


def load(file, threads, backend="native", dtype="auto"):
    return LLM(file, backend, dtype, threads=threads, max_model_len=1024, cache_size=1, prompt_lookup=False)


def speed(args, file, bandwidth):
    llm, model = load(file, args.threads), engines.llamacpp_model(file)
    for name in (name for name in LOADS if name in args.rows):
        job = SHORT_ROWS[name]
        generators = {"tokenseam": engines.ours(llm), "llama.cpp": quickest_llamacpp(model, args.threads, job)}
        for generate in generators.values():
            work(generate, job._replace(prompt=4, output=min(job.output, 3)), 0)
        contenders = {engine: timed(partial(work, generate, job)) for engine, generate in generators.items()}
        contenders["tokenseam"] = peers.cold(llm, contenders["tokenseam"])
        costs = alternate(contenders, args.rounds * (3 if name == "decode" else 1), warm_up=False)
        report(f"{name}, {job}", costs)
        if name == "decode":
            rate = job.output * file.stat().st_size / statistics.median(costs["tokenseam"])
            print(f"  if each step read the whole file, that is {rate / bandwidth:.0%} of the bandwidth", flush=True)


def dequantized(file, threads):
    from gguf import GGMLQuantizationType, quants

    from tokenseam.checkpoint.gguf_types import block_type
    from tokenseam.checkpoint.gguf_weights import GgufWeights

    stored = GgufWeights.tensor

    def widened(*arguments):
        tensor = stored(*arguments)
        kind = block_type(tensor)
        return quants.dequantize(tensor.view(np.uint8), GGMLQuantizationType[kind.name]) if kind else tensor

    with patch.object(GgufWeights, "tensor", widened):
        return load(file, threads, dtype="float32")


def kl(args, file, texts):
    exact = dequantized(file, args.threads)
    passages = [exact.codec.encode(text)[:KL_TOKENS] for text in texts]
    expected = np.concatenate([log_probabilities(exact, ids) for ids in passages])
    means = {}
    for backend in ("native", "llamacpp"):
        llm = load(file, args.threads, backend)
        found = np.concatenate([log_probabilities(llm, ids) for ids in passages])
        means[backend] = (np.exp(expected) * (expected - found)).sum(axis=1).mean()
    ours, theirs = means.values()
    print(
        f"KL over {len(expected):,} tokens: {ours / theirs:.2f}× llama.cpp's, {ours:.5f} and {theirs:.5f}", flush=True
    )


def memory(args, file):
    llm, job = load(file, args.threads), Load(16, 60, 4)
    runtime, free = llm._pipeline.engine.runtime, []
    forward = runtime.forward
    runtime.forward = lambda chunks: free.append(runtime.free_tokens) or forward(chunks)
    work(engines.ours(llm), job, 0)
    cache_bytes = (1 - min(free) / runtime.capacity) * 2**30
    peak, allowed = peers.peak_mib(), (file.stat().st_size + cache_bytes + ALLOWED_BYTES) / 2**20
    print(f"peak memory, {job}: {peak:.0f} MiB, {peak / allowed:.2f}× the allowance of {allowed:.0f} MiB", flush=True)


def start(args, file):
    commands = {"tokenseam": ["-c", TOKENSEAM, file, PROMPT], "llama.cpp": ["-c", LLAMACPP, file, PROMPT]}
    contenders = {name: until_it_prints(ANSWER, [*command, str(args.threads)]) for name, command in commands.items()}
    report("from the start to the first token", alternate(contenders, args.rounds))


def main():
    parser = peers.options(__doc__, [*LOADS, "kl", "memory", "start"])
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--documents", type=int, default=4, help=f"for kl, which takes {KL_TOKENS} tokens of each")
    peers.add_data_option(parser)
    args = parser.parse_args()
    limits = hardware.measure(args.threads, "int8")
    print(f"{args.threads} threads. The machine's limits: {limits}")
    if "kl" in args.rows:
        documents = peers.lm_eval_documents(["wikitext"], 0, args.documents, args.data)["wikitext"]
    for file in args.files:
        print(f"\n{file.parent.name}/{file.name}", flush=True)
        if set(LOADS) & set(args.rows):
            peers.in_new_process(speed, args, file, limits.bytes_a_second)
        if "kl" in args.rows:
            peers.in_new_process(kl, args, file, [request.args[0] for (request,) in documents])
        if "memory" in args.rows:
            peers.in_new_process(memory, args, file)
        if "start" in args.rows:
            start(args, file)


if __name__ == "__main__":
    main()
