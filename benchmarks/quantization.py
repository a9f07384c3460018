"""Times prefill and decode, and measures peak memory, for 16-bit weights, int8 and any exports of the same model.

A ratio above 1× means that 16 bits are ahead. Perplexity comes from `tokenseam eval --tasks wikitext`. The `kl` row is
the mean divergence of int8's next-token distribution from float32's on the same backend, over WikiText's first tokens.
"""

from functools import partial

import numpy as np
import peers
from engines import ours, settled
from generation import ROWS, work
from harness import alternate, report, timed

from tokenseam import LLM
from tokenseam.runtimes.interface import Chunk

WINDOW = 1024
KL_TOKENS = 256
KL_BACKENDS = ["native", "openvino"]


def load(model, dtype, threads, backend="auto", cache_size=0.125):
    # llama.cpp takes its whole cache at once, so a large one would count against it alone.
    return LLM(model, backend, dtype, threads=threads, max_model_len=WINDOW, cache_size=cache_size, prompt_lookup=False)


def peak_mib(loader, round_number):
    run = ours(loader())
    for row in ("prefill", "decode"):
        work(run, ROWS[row]._replace(output=min(ROWS[row].output, 8)), round_number)
    return peers.peak_mib()


def log_probabilities(llm, ids):
    """Of every id, after each of these."""
    runtime = llm._pipeline.engine.runtime
    cache = runtime.new_cache()
    if not runtime.reserve(cache, len(ids)):
        raise SystemExit(f"the cache has no room for {len(ids)} tokens")
    logits = runtime.forward([Chunk(cache, ids, logit_rows=len(ids))])[0].logits.astype(np.float64)
    runtime.release(cache)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def divergence(args, backend, texts):
    exact, rounded = (load(args.model, dtype, args.threads, backend, cache_size=0.5) for dtype in ("float32", "int8"))
    divergences, same = [], []
    for text in texts:
        ids = exact.codec.encode(text)[:KL_TOKENS]
        expected, found = log_probabilities(exact, ids), log_probabilities(rounded, ids)
        divergences += (np.exp(expected) * (expected - found)).sum(axis=1).tolist()
        same += (expected.argmax(axis=1) == found.argmax(axis=1)).tolist()
    print(
        f"KL of int8 from float32 on {backend}: {np.mean(divergences):.4f} over {len(same):,} tokens, "
        f"with the same best id after {np.mean(same):.1%}",
        flush=True,
    )


def kl(args):
    documents = peers.lm_eval_documents(["wikitext"], 0, args.documents, args.data)["wikitext"]
    for backend in args.kl_backends:
        peers.in_new_process(divergence, args, backend, [request.args[0] for (request,) in documents])


def costs(args, rows):
    models = [(args.model, "auto"), (args.model, "int8"), *((export, "auto") for export in args.others)]
    loaders = [partial(load, model, dtype, args.threads) for model, dtype in models]
    llms = [settled(loader()) for loader in loaders]
    names = [f"{number}: {llm.backend} {llm.dtype}" for number, llm in enumerate(llms, 1)]
    for row in rows:
        if row == "memory":
            contenders = [partial(peers.in_new_process, peak_mib, loader) for loader in loaders]
            report("peak memory", alternate(dict(zip(names, contenders, strict=True)), 1, warm_up=False), "MiB")
        else:
            contenders = [peers.cold(llm, timed(partial(work, ours(llm), ROWS[row]))) for llm in llms]
            report(f"{row}, {ROWS[row]}", alternate(dict(zip(names, contenders, strict=True)), args.rounds))


def main():
    parser = peers.options(__doc__, ["prefill", "decode", "memory", "kl"])
    parser.add_argument("--others", nargs="+", default=[], metavar="MODEL", help="IR folders and GGUF files")
    parser.add_argument("--kl-backends", nargs="+", choices=KL_BACKENDS, default=KL_BACKENDS)
    parser.add_argument("--documents", type=int, default=8, help=f"for kl, which takes {KL_TOKENS} tokens of each")
    peers.add_data_option(parser)
    args = parser.parse_args()
    if rows := [row for row in args.rows if row != "kl"]:
        costs(args, rows)
    if "kl" in args.rows:
        kl(args)


if __name__ == "__main__":
    main()
