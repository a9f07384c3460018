"""Times prefill and decode, and measures peak memory, for 16-bit weights, int8 and any exports of the same model.

A ratio above 1× means that 16 bits are ahead. Perplexity comes from `tokenseam eval --tasks wikitext`.
"""

from functools import partial

import peers
from engines import ours, settled
from generation import ROWS, work
from harness import alternate, report, timed

from tokenseam import LLM

WINDOW = 1024


def load(model, dtype, threads):
    # llama.cpp takes its whole cache at once, so a large one would count against it alone.
    return LLM(model, dtype=dtype, threads=threads, max_model_len=WINDOW, cache_size=0.125)


def peak_mib(loader, round_number):
    run = ours(loader())
    for row in ("prefill", "decode"):
        work(run, ROWS[row]._replace(output=min(ROWS[row].output, 8)), round_number)
    return peers.peak_mib()


def main():
    parser = peers.options(__doc__, ["prefill", "decode", "memory"])
    parser.add_argument("--others", nargs="+", default=[], metavar="MODEL", help="IR folders and GGUF files")
    args = parser.parse_args()
    models = [(args.model, "auto"), (args.model, "int8"), *((export, "auto") for export in args.others)]
    loaders = [partial(load, model, dtype, args.threads) for model, dtype in models]
    llms = [settled(loader()) for loader in loaders]
    names = [f"{number}: {llm.backend} {llm.dtype}" for number, llm in enumerate(llms, 1)]
    for row in args.rows:
        if row == "memory":
            contenders = [partial(peers.in_new_process, peak_mib, loader) for loader in loaders]
            report("peak memory", alternate(dict(zip(names, contenders, strict=True)), 1, warm_up=False), "MiB")
        else:
            contenders = [peers.cold(llm, timed(partial(work, ours(llm), ROWS[row]))) for llm in llms]
            report(f"{row}, {ROWS[row]}", alternate(dict(zip(names, contenders, strict=True)), args.rounds))


if __name__ == "__main__":
    main()
