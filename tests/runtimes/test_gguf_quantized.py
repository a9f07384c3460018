"""Whole models with experts or recurrent layers, from quantized GGUF files."""

import random
import re

import numpy as np
import pytest
from architectures import IDS, assert_close, load, our_logits
from byte_model import BOS
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from gguf_cases import native_logits, save
from gguf_models import stored_as, write_gguf_model

from tokenseam import LLM, SamplingParams
from tokenseam.runtimes.interface import Chunk
from tokenseam.runtimes.native.matrices import Packer

# Rows of whole blocks, so that every matrix that llama.cpp would quantize can be.
WIDTHS = {"moe_intermediate_size": 64}
MODELS = {
    "qwen3_moe": ("Q8_0", WIDTHS),
    "gpt_oss": ("MXFP4", {}),
    "qwen3_5": ("Q8_0", {}),
    "qwen3_next": ("Q4_0", WIDTHS | {"shared_expert_intermediate_size": 32}),
    "nemotron_h with experts": ("Q5_0", WIDTHS | {"moe_shared_expert_intermediate_size": 32}),
    "gemma4 with inputs for each layer": ("Q8_0", {"hidden_size_per_layer_input": 32}),
}
_STAY_FLOATS = re.compile(r"conv|norm|ffn_gate_inp|bias|ssm_[ad]$")


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def files(case, tmp_path_factory):
    """The quantized file, and one with the same values as floats."""
    folder, (kind, changes) = tmp_path_factory.mktemp("quantized"), MODELS[case]
    save(folder, case, **changes)

    def write(name, store):
        def edit(tensors):
            matrices = {name: each for name, each in tensors.items() if each.ndim > 1 and not _STAY_FLOATS.search(name)}
            return tensors | {name: store(stored_as(each, kind)) for name, each in matrices.items()}

        return write_gguf_model(folder, folder / name, edit=edit)

    return write("blocks.gguf", lambda blocks: blocks), write("floats.gguf", lambda blocks: dequantize(*blocks))


def native(file, **options):
    return load(file, backend="native", dtype="auto", cache_size=0.1, **options)


def test_logits_are_those_of_the_dequantized_weights(files):
    quantized, expected = files[0], native_logits(files[1])
    assert_close(native_logits(quantized), expected)
    # Rounding rows to 8 bits now and then changes which expert is chosen, and such a row moves more.
    errors = np.sqrt(np.square(our_logits(native(quantized)) - expected).mean(1)) / expected.std()
    assert 0 < np.median(errors) < 0.06


def test_matrices_stay_quantized_in_memory(case, files, monkeypatch):
    counts, bytes_a_weight, pack = [], [], Packer.pack

    def measuring(packer, sources, count, is_exact):
        matrix = pack(packer, sources, count, is_exact)
        # Smaller ones are mostly padding.
        if matrix.outputs % 32 == 0:
            counts.append(count)
            bytes_a_weight.append(matrix.panels.nbytes / (count * matrix.outputs * matrix.width))
        return matrix

    monkeypatch.setattr(Packer, "pack", measuring)
    native(files[0])
    values, size = GGML_QUANT_SIZES[GGMLQuantizationType[MODELS[case][0]]]
    assert (max(counts) > 1) == (case not in ("qwen3_5", "gemma4 with inputs for each layer"))
    assert max(bytes_a_weight) < 1.1 * size / values


def test_logits_have_the_same_bits_in_any_batch_and_at_any_chunking(files):
    alone = native(files[0], threads=1)
    cache = alone.new_cache()
    assert alone.reserve(cache, len(IDS))
    expected = [alone.forward([Chunk(cache, [token], 1)])[0].logits[0].copy() for token in IDS]
    assert np.array_equal(our_logits(native(files[0], threads=3)), expected)


def test_outputs_have_the_same_bits_under_batching_caching_and_speculation(files):
    draw = random.Random(0)
    shared = [BOS, *draw.choices(range(256), k=70)]
    # Few different ids, so that prompt lookup has guesses.
    prompts = [shared[: draw.randint(30, 70)] + draw.choices(b"abc", k=draw.randint(1, 90)) for _ in range(5)]
    params = SamplingParams(max_tokens=20, temperature=0, logprobs=3, allowed_token_ids=list(b"abc"))

    def outputs(llm, prompts):
        return [(each.outputs[0].token_ids, each.outputs[0].logprobs) for each in llm.generate(prompts, params)]

    plain, expected = LLM(files[0], "native", cache_size=0.1, threads=1, prompt_lookup=False), []
    for prompt in prompts:
        plain.reset_prefix_cache()
        expected += outputs(plain, [prompt])
    llm = LLM(files[0], "native", cache_size=0.1, threads=2)
    assert outputs(llm, prompts) == expected
    assert [outputs(llm, [prompt])[0] for prompt in prompts] == expected
    assert llm.stats.cached_tokens > 0
    assert llm.stats.drafted_tokens > 0
