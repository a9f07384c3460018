"""What the comparisons with other engines share: their options, and each peer at our precision and threads.

Libraries are imported where they are used, so that a process that measures one engine's memory holds only that one.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import harness  # noqa: F401  It turns usage reports off, which must come before the peers are imported.
import psutil

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EXPORT = (
    "OpenVINO GenAI needs an export. In an environment of its own, run `pip install optimum-intel` and `optimum-cli "
    "export openvino -m MODEL --weight-format fp16 --task text-generation-with-past DIR`, then pass --ir DIR."
)
GENAI_BLOCK = 32


def options(description, rows, exported=False):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False), help="for every engine")
    if exported:
        parser.add_argument("--ir", type=Path, metavar="DIR", help=EXPORT)
    return parser


def add_data_option(parser):
    parser.add_argument("--data", type=Path, metavar="DIR", help="as for `tokenseam eval`; the default is the Hub")


def cold(llm, contender):
    """The contender, with nothing left in the prefix cache from an earlier round."""

    def run(round_number):
        llm.reset_prefix_cache()
        return contender(round_number)

    return run


def fastest(what, trials):
    """The key of the quickest trial."""
    seconds = {}
    for key, trial in trials.items():
        start = time.perf_counter()
        trial()
        seconds[key] = time.perf_counter() - start
    best = min(seconds, key=seconds.get)
    print(f"{what}: {best} ({', '.join(f'{key} took {value:.3g} s' for key, value in seconds.items())})", flush=True)
    return best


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
    from tokenseam.evaluation.settings import Settings
    from tokenseam.evaluation.tasks import load_tasks

    documents = {}
    for name, task in load_tasks(names, Settings(num_fewshot=shots, data=data))["tasks"].items():
        task.build_all_requests(limit=count)
        by_id = {}
        for request in task.instances:
            by_id.setdefault(request.doc_id, []).append(request)
        documents[name] = list(by_id.values())
    return documents


def check_export(folder):
    """Stop unless the folder holds an export with 16-bit weights, as ours are."""
    if folder is None or not (folder / "openvino_model.xml").is_file():
        raise SystemExit(EXPORT)
    import openvino

    sizes = Counter()
    for node in openvino.Core().read_model(folder / "openvino_model.xml").get_ops():
        if node.get_type_name() == "Constant":
            sizes[node.get_element_type().get_type_name()] += node.get_byte_size()
    if (kind := max(sizes, key=sizes.get)) not in ("f16", "bf16"):
        raise SystemExit(f"The weights in {folder} are {kind}, not 16-bit. {EXPORT}")


def genai_paged(folder, dtype, threads, cache_tokens):
    """GenAI's continuous batching, as a function of (prompts, options) that gives each prompt's best ids."""
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.num_kv_blocks = cache_tokens // GENAI_BLOCK
    scheduler.max_num_batched_tokens = 512
    scheduler.enable_prefix_caching = False
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", _genai_settings(dtype, threads))

    def generate(prompts, **options):
        configs = [genai.GenerationConfig(**options)] * len(prompts)
        return [result.m_generation_ids[0] for result in pipeline.generate([_tensor([p]) for p in prompts], configs)]

    return generate


def genai_stateful(folder, dtype, threads):
    """The same for GenAI's other pipeline, which has no paged cache and can be quicker for one request."""
    import openvino_genai as genai

    pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **_genai_settings(dtype, threads))
    return lambda prompts, **options: pipeline.generate(_tensor(prompts), genai.GenerationConfig(**options)).tokens


def describe(model, dtype, threads, engines="tokenseam"):
    print(f"{model}, {threads} threads. {engines}: 16-bit weights; arithmetic and cache in {dtype}", flush=True)


def _genai_settings(dtype, threads):
    # By default GenAI quantizes its cache and activations to 8 bits, which we never do unasked.
    precision = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}[dtype]
    return {
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "INFERENCE_NUM_THREADS": threads,
    }


def _tensor(rows):
    import numpy as np
    import openvino

    return openvino.Tensor(np.array(rows, np.int64))
