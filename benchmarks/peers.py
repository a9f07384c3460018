"""What the comparisons with other engines share: their options, trials, and transformers and lm-eval as peers.

Libraries are imported where they are used, so that a process that measures one engine's memory holds only that one.
"""

import argparse
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from engines import EXPORTS

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def options(description, rows, exported=False):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False), help="for every engine")
    if exported:
        parser.add_argument("--exports", type=Path, metavar="DIR", help=EXPORTS)
    return parser


def add_backend_option(parser):
    parser.add_argument("--backend", default="auto", choices=["auto", "native", "openvino"], help="tokenseam's")


def add_data_option(parser):
    parser.add_argument("--data", type=Path, metavar="DIR", help="as for `tokenseam eval`; the default is the Hub")


def cold(llm, contender):
    """The contender, with nothing left in the prefix cache from an earlier round."""

    def run(round_number):
        llm.reset_prefix_cache()
        return contender(round_number)

    return run


def fastest(what, trials, repeats=1):
    """The key of the quickest trial."""
    seconds = {}
    for key, trial in [*trials.items()] * repeats:
        start = time.perf_counter()
        trial()
        seconds[key] = min(time.perf_counter() - start, seconds.get(key, float("inf")))
    best = min(seconds, key=seconds.get)
    print(f"{what}: {best} ({', '.join(f'{key} took {value:.3g} s' for key, value in seconds.items())})", flush=True)
    return best


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_mib():
    # getrusage would report the parent's peak, which a child inherits.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def transformers_model(name, threads, dtype):
    import torch
    import transformers

    torch.set_num_threads(threads)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()


def fastest_transformers_model(name, threads, shape):
    """In float32 or bfloat16, whichever this processor runs faster on a batch of ids of that shape."""
    import torch

    ids = torch.ones(shape, dtype=torch.long)
    models = {dtype: transformers_model(name, threads, dtype) for dtype in ("float32", "bfloat16")}
    with torch.inference_mode():
        for model in models.values():
            model(ids)
        trials = {dtype: lambda model=model: [model(ids) for _ in range(2)] for dtype, model in models.items()}
        return models[fastest("transformers computes in", trials)]


def lm_eval_hf(name, model, batch_size):
    """lm-eval's hf backend with the model's tokenizer.json as it is, since AutoTokenizer may split text otherwise."""
    from lm_eval.models.huggingface import HFLM
    from transformers import PreTrainedTokenizerFast

    return HFLM(model, tokenizer=PreTrainedTokenizerFast.from_pretrained(name), batch_size=batch_size)


def lm_eval_documents(names, shots, count, data):
    """For each task, the requests of each of its first `count` documents."""
    from tokenseam.evaluation.settings import EvalSettings
    from tokenseam.evaluation.suites.task_loading import load_tasks

    documents = {}
    for name, task in load_tasks(names, EvalSettings(num_fewshot=shots, data=data))["tasks"].items():
        task.build_all_requests(limit=count)
        by_id = {}
        for request in task.instances:
            by_id.setdefault(request.doc_id, []).append(request)
        documents[name] = list(by_id.values())
    return documents


def describe(model, dtype, threads, engines="tokenseam"):
    print(f"{model}, {threads} threads. {engines}: 16-bit weights; arithmetic and cache in {dtype}", flush=True)
