"""Measures `tokenseam eval` as a whole.

startup: from the command to its first request, against the `lm_eval` command, each on a second run.
gsm8k:   generation against lm-eval's hf backend at each of several batch sizes. The lowest ratio is the one to quote.
memory:  what the engine takes to score a tenth of MMLU and all of it, on a tiny random model with --model's vocabulary.
         The process also grows by the kernels that OpenVINO keeps for each shape of batch, until its caches are full.
"""

import ctypes
import gc
import shutil
import sys
import tempfile
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import peers
import psutil
from harness import alternate, report, timed, until_it_prints

from tokenseam import LLM, Codec, TokenseamLM
from tokenseam.evaluation.execution.request_runner import RequestRunner
from tokenseam.evaluation.execution.work import local_model
from tokenseam.evaluation.settings import EvalSettings
from tokenseam.evaluation.suites.task_suite import TaskSuite

MIB = 2**20
# Some 20,000 of the tiny model's tokens, which is what the default cache holds of a small real one.
TINY_CACHE_GIB = 0.01


def startup(args):
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model
    task = ["--tasks", "arc_easy", "--limit", "100"]
    ours = ["-m", "tokenseam", "eval", model, *task, "--dtype", "float32", *(["--data", "."] if args.data else [])]
    theirs = [
        "-m",
        "lm_eval",
        "--model",
        "hf",
        "--model_args",
        f"pretrained={model},dtype=float32",
        "--device",
        "cpu",
        *task,
    ]
    # In that folder, lm-eval finds the data sets under their Hub names.
    contenders = {
        "tokenseam": until_it_prints(b"Scoring:", ours, args.data),
        "lm_eval": until_it_prints(b"Running loglikelihood requests", theirs, args.data),
    }
    report("start-up to the first request", alternate(contenders, args.rounds or 3))


def gsm8k(args):
    llm = LLM(args.model, threads=args.threads, prompt_lookup=False)
    peers.describe(args.model, llm.dtype, args.threads)
    model = peers.fastest_transformers_model(args.model, args.threads, (2, 32))
    requests = list(chain(*peers.lm_eval_documents(["gsm8k"], args.shots, args.documents, args.data)["gsm8k"]))
    for request in requests:
        request.args[1]["max_gen_toks"] = args.max_gen_toks
    generators = {"tokenseam": TokenseamLM(llm, progress=False).generate_until} | {
        f"lm-eval hf, batch size {size}": partial(
            peers.lm_eval_hf(args.model, model, size).generate_until, disable_tqdm=True
        )
        for size in args.batch_sizes
    }
    texts = {}
    contenders = {
        name: peers.cold(llm, timed(lambda _, name=name: texts.update({name: generators[name](requests)})))
        for name in generators
    }
    llm.score([("Warm", " up")])
    before, rounds = llm.stats, args.rounds or 1
    report(f"gsm8k, {args.shots}-shot, {len(requests)} documents", alternate(contenders, rounds, warm_up=False))
    read, wrote = (
        (getattr(llm.stats, name) - getattr(before, name)) // rounds for name in ("prompt_tokens", "generated_tokens")
    )
    same = sum(len(set(outputs)) == 1 for outputs in zip(*texts.values(), strict=True))
    print(f"  {read:,} prompt tokens and {wrote:,} generated; {same} of {len(requests)} outputs are the same in all")


def memory_of(folder, task, settings, threads):
    """The documents, the most that the engine held to answer them, how far the process grew, and its size then."""
    model = local_model(LLM(folder, dtype="float32", threads=threads, cache_size=TINY_CACHE_GIB))
    process, sizes, documents, held = psutil.Process(), [], [], []

    def answer(work, on_progress):
        # The answers get their room beforehand, and what encoding has freed goes back, or it would hide growth.
        scores = np.ones((len(work), max(each.size for each in work), 2))
        gc.collect()
        if sys.platform == "linux":
            ctypes.CDLL(None).malloc_trim(0)
        sizes.append(process.memory_info().rss)
        tracemalloc.start()
        for index, answered in model.answer(work, lambda _: sizes.append(process.memory_info().rss)):
            scores[index, : len(answered)] = answered
        held.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        documents.append(len(work))
        return ((index, scores[index, : each.size].tolist()) for index, each in enumerate(work))

    TaskSuite([task], settings).grade(RequestRunner(replace(model, answer=answer), progress=False))
    return sum(documents), max(held) / MIB, (max(sizes) - sizes[0]) / MIB, max(sizes) / MIB


def memory(args):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny_model import write_tiny_llama

    codec = Codec.load(args.model)
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_tiny_llama(scratch, len(codec.table.token_bytes))
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(codec.files.source.path(file), folder)
        for limit in (0.1, None):
            settings = EvalSettings(limit=limit, num_fewshot=args.memory_shots, data=args.data)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                measured = fresh.submit(memory_of, folder, args.memory_task, settings, args.threads)
            count, held, growth, size = measured.result()
            print(
                f"{args.memory_task}, {args.memory_shots}-shot, {count:,} documents: the engine held {held:.1f} MiB "
                f"at most; meanwhile the process grew by {growth:.0f} MiB, to {size:.0f} MiB",
                flush=True,
            )


ROWS = {"startup": startup, "gsm8k": gsm8k, "memory": memory}


def main():
    parser = peers.options(__doc__, ROWS)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct", rounds=None)
    parser.add_argument("--documents", type=int, default=16, help="of gsm8k")
    parser.add_argument("--shots", type=int, default=5, help="for gsm8k; its own default is 5")
    parser.add_argument("--max-gen-toks", type=int, default=256, help="for gsm8k; its own default is 256")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16], help="for lm-eval on gsm8k")
    parser.add_argument("--memory-task", default="mmlu")
    parser.add_argument("--memory-shots", type=int, default=0)
    peers.add_data_option(parser)
    args = parser.parse_args()
    for name in args.rows:
        ROWS[name](args)


if __name__ == "__main__":
    main()
