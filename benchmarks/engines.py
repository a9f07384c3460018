"""tokenseam, OpenVINO GenAI and llama.cpp behind one call: `generate(prompts, tokens)` gives each prompt's greedy ids.

Libraries are imported where they are used, so that a process that measures one engine's memory holds only that one.
"""

import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import harness  # noqa: F401  It turns usage reports off, which must come before the peers are imported.
import numpy as np

BLOCK = 32
BATCH_TOKENS = 512
# For each kind of weights: tokenseam's dtype, GenAI's folder with the types that it may hold, and llama.cpp's file.
WEIGHTS = {
    "16-bit": ("auto", "ir-fp16", ("f16", "bf16"), "16-bit.gguf"),
    "int8": ("int8", "ir-int8", ("u8", "i8"), "q8_0.gguf"),
}
_LLAMACPP_THREAD = ThreadPoolExecutor(1)
EXPORTS = "a folder with the model as the peers read it; docs/benchmarks.md says how to make it"


def exported(folder, name):
    if folder is None or not (folder / name).exists():
        raise SystemExit(f"{name} is missing. --exports takes {EXPORTS}.")
    return folder / name


def ir_folder(exports, weights="16-bit"):
    """Stops unless its weights are of the kind that ours are."""
    import openvino

    _, name, types, _ = WEIGHTS[weights]
    folder, sizes = exported(exports, name), Counter()
    for node in openvino.Core().read_model(folder / "openvino_model.xml").get_ops():
        if node.get_type_name() == "Constant":
            sizes[node.get_element_type().get_type_name()] += node.get_byte_size()
    if (kind := max(sizes, key=sizes.get)) not in types:
        raise SystemExit(f"The weights in {folder} are {kind}, not {weights}.")
    return folder


def precision_of(weights):
    from tokenseam.runtimes.openvino.precision import choose_precision

    return choose_precision(WEIGHTS[weights][0])


def shape_of(model):
    from tokenseam.checkpoint.files import find_checkpoint
    from tokenseam.model.architecture import read_architecture

    return read_architecture(find_checkpoint(model))


def token_bytes(shape, weights, backend):
    """What a token takes in the cache. For int8, only openvino's is float32 where the processor lacks bfloat16."""
    is_16_bit = weights == "int8" and backend != "openvino"
    return shape.cached_values * (2 if is_16_bit else precision_of(weights).element_type.size)


def plain_llm(model, backend="auto", weights="16-bit", **options):
    """Without prompt lookup, so that a token is a step, as it is for the peers."""
    from tokenseam import LLM

    return LLM(model, backend, WEIGHTS[weights][0], prompt_lookup=False, **options)


def load_llm(model, weights, threads, cache_tokens, backend="auto"):
    shape = shape_of(model)
    cache_size = cache_tokens * token_bytes(shape, weights, backend) / 2**30
    window = min(cache_tokens, shape.window)
    return settled(plain_llm(model, backend, weights, threads=threads, cache_size=cache_size, max_model_len=window))


def settled(llm):
    """The model once openvino has moved its weights into huge pages, which a short run does not wait for."""
    if llm.backend == "openvino":
        from tokenseam.runtimes.openvino.runtime import STEPS_BEFORE_HUGE_PAGES

        ours(llm)([[100]], STEPS_BEFORE_HUGE_PAGES)
        for thread in threading.enumerate():
            if thread.name == "tokenseam-huge-pages":
                thread.join()
    return llm


def ours(llm):
    from tokenseam import SamplingParams

    def generate(prompts, tokens):
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        return [result.outputs[0].token_ids for result in llm.generate(prompts, params)]

    return generate


def genai_settings(weights, threads):
    # By default GenAI quantizes its cache and activations to 8 bits, so it is given our precisions.
    return precision_of(weights).settings() | {"INFERENCE_NUM_THREADS": threads}


def genai_paged(folder, settings, cache_tokens, prefix_cache=False):
    """GenAI's continuous batching. Further options of its GenerationConfig may be passed."""
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.num_kv_blocks = cache_tokens // BLOCK
    scheduler.max_num_batched_tokens = BATCH_TOKENS
    scheduler.enable_prefix_caching = prefix_cache
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", settings)

    def generate(prompts, tokens, **options):
        configs = [genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True, **options)] * len(prompts)
        return [result.m_generation_ids[0] for result in pipeline.generate([_tensor([p]) for p in prompts], configs)]

    return generate


def genai_stateful(folder, settings):
    """The same for GenAI's other pipeline, which has no paged cache and can be quicker for one request."""
    import openvino_genai as genai

    pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **settings)

    def generate(prompts, tokens, **options):
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True, **options)
        return pipeline.generate(_tensor(prompts), config).tokens

    return generate


def _on_llamacpp_thread(function):
    """llama.cpp shapes AMX's registers once for each thread, and crashes on one where OpenVINO has reset them.

    All of it runs there, since OpenMP's threads stop spinning once a second thread has a team of them.
    """
    return lambda *arguments: _LLAMACPP_THREAD.submit(function, *arguments).result()


@_on_llamacpp_thread
def llamacpp_model(file):
    import llama_cpp

    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    params = llama_cpp.llama_model_default_params()
    # Mapped pages could be reclaimed while the other engines have their turns.
    params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    return llama_cpp.llama_model_load_from_file(os.fsencode(file), params)


@_on_llamacpp_thread
def llamacpp(model, threads, sequences, tokens_each, prefix, flash_attention, one_pool):
    """llama.cpp's own batches, with no server around them. Every prompt starts with `prefix`, which runs only once."""
    import llama_cpp

    params = llama_cpp.llama_context_default_params()
    params.n_seq_max, params.kv_unified = sequences, one_pool
    params.n_ctx = sequences * tokens_each + len(prefix) * (1 if one_pool else sequences)
    params.n_batch = params.n_ubatch = BATCH_TOKENS
    params.n_threads = params.n_threads_batch = threads
    params.flash_attn_type = int(flash_attention)
    context = llama_cpp.llama_init_from_model(model, params)
    memory, batch = llama_cpp.llama_get_memory(context), llama_cpp.llama_batch_init(BATCH_TOKENS, 0, 1)
    vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def run(rows):
        """The best id after each (id, position, sequence, wanted) that is wanted."""
        best = []
        for start in range(0, len(rows), BATCH_TOKENS):
            part = rows[start : start + BATCH_TOKENS]
            batch.n_tokens = len(part)
            for row, values in enumerate(part):
                batch.token[row], batch.pos[row], batch.seq_id[row][0], batch.logits[row] = values
                batch.n_seq_id[row] = 1
            if llama_cpp.llama_decode(context, batch):
                raise SystemExit("llama.cpp failed a step")
            logits = (llama_cpp.llama_get_logits_ith(context, row) for row, values in enumerate(part) if values[3])
            best += [int(np.ctypeslib.as_array(each, [vocab_size]).argmax()) for each in logits]
        return best

    run([(token, position, 0, False) for position, token in enumerate(prefix)])
    for sequence in range(1, sequences if prefix else 0):
        llama_cpp.llama_memory_seq_cp(memory, 0, sequence, -1, -1)

    @_on_llamacpp_thread
    def generate(prompts, tokens):
        for sequence in range(sequences):
            llama_cpp.llama_memory_seq_rm(memory, sequence, len(prefix), -1)
        rows = [
            (prompt[position], position, sequence, position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position in range(len(prefix), len(prompt))
        ]
        steps = [run(rows)]
        for step in range(tokens - 1):
            steps.append(run([(last, len(prompts[n]) + step, n, True) for n, last in enumerate(steps[-1])]))
        return list(zip(*steps, strict=True))

    return generate


def _tensor(rows):
    import openvino

    return openvino.Tensor(np.array(rows, np.int64))
