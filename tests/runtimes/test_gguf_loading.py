"""Which backend a GGUF file goes to, what native refuses, and what works without llama.cpp."""

import json
import logging
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from byte_model import write_byte_model
from gguf import GGMLQuantizationType, GGUFEndian, LlamaFileType
from gguf_models import stored_as, write_gguf, write_gguf_model
from serving import serve_model

from tokenseam import LLM, SamplingParams, TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.checkpoint.gguf_file_type import file_type
from tokenseam.checkpoint.gguf_header import Header, read_header
from tokenseam.errors import UnsupportedError
from tokenseam.model.gguf.parts import open_gguf_parts
from tokenseam.runtimes import backends
from tokenseam.runtimes.loading import load_runtime

ONES = np.ones(8, np.float32)
# Two rows of one block, in a type that nothing is planned for.
TERNARY = np.zeros((2, 54), np.uint8), GGMLQuantizationType.TQ1_0
# llama.cpp runs a file with this key, and native does not.
ONLY_LLAMA_CPP = {"llama.attention.sliding_window": 4096}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("source"))


@pytest.fixture
def write(source, tmp_path):
    """Writes the tiny Llama with other keys and tensors. One that is None is left out."""

    def write(metadata=None, tensors=None, **options):
        def edit(own):
            return {name: tensor for name, tensor in (own | (tensors or {})).items() if tensor is not None}

        return write_gguf_model(source, tmp_path / "model.gguf", metadata, edit, **options)

    return write


@pytest.fixture
def no_llama_cpp(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)


def load(file, *arguments, **options):
    return load_runtime(find_checkpoint(file), *arguments, **{"cache_size": 0.01, "threads": 1} | options)


def refusal(file):
    with pytest.raises(TokenseamError) as caught:
        open_gguf_parts(file.name, read_header(file), None, {"F32", "Q8_0"})
    assert re.fullmatch(r".*model\.gguf.*", str(caught.value))
    assert "config.json" not in str(caught.value)
    return caught


def own(keys):
    return {f"llama.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is none of llama, qwen2"),
        ({"general.type": "adapter"}, {}, "a LoRA adapter"),
        ({"general.type": "mmproj"}, {}, "of the type 'mmproj'"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        (own({"expert_count": 8}), {}, "expert_count of 8 without a router"),
        (own({"expert_shared_count": 1}), {}, "'llama.expert_shared_count', set to 1"),
        (own({"attention.causal": False}), {}, "attention.causal"),
        (own({"attention.max_alibi_bias": 8.0}), {}, "alibi"),
        (own({"attention.sliding_window": 8}), {}, "sliding_window"),
        (own({"final_logit_softcapping": 8.0}), {}, "softcapping"),
        (own({"pooling_type": 1}), {}, "pooling_type"),
        (own({"new\nkey": "x"}), {}, r"llama.new\\nkey"),
        (own({"feed_forward_length": [96, 64]}), {}, "feed_forward_length differs between layers"),
        (own({"attention.head_count_kv": [2, 0]}), {}, "head_count_kv differs between layers"),
        (own({"attention.value_length": 8}), {}, "keys and values differ"),
        (own({"rope.dimension_count": 8}), {}, "a part of each head"),
        (own({"rope.scaling.type": "new"}), {}, "scaling of type 'new'"),
        (own({"rope.scaling.type": "longrope"}), {}, "longrope scaling without stored factors"),
        (own({"rope.scaling.type": "yarn"}), {"rope_freqs.weight": ONES}, "yarn scaling with stored factors"),
        (own({"rope.scaling.yarn_attn_factor": 0.9}), {}, "yarn_attn_factor"),
        ({}, {"rope_freqs.weight": ONES, "rope_factors_long.weight": ONES}, "two kinds of RoPE factors"),
        ({}, {"blk.0.ffn_gate_inp.weight": TERNARY}, "tensor 'blk.0.ffn_gate_inp.weight'"),
        ({}, {"blk.1.attn_norm.bias": ONES}, "tensor 'blk.1.attn_norm.bias'"),
        ({}, {"blk.2.attn_norm.weight": ONES}, "tensor 'blk.2.attn_norm.weight'"),
        ({}, {"blk.1.ffn_up.weight": stored_as(np.ones((96, 64), np.float32), "Q4_0")}, "Q4_0, .* for matrices"),
        ({}, {"output_norm.weight": stored_as(np.ones(64, np.float32), "Q8_0")}, "Q8_0, .* for vectors"),
    ],
)
def test_what_is_not_implemented_is_refused_from_the_header(write, metadata, tensors, message):
    caught = refusal(write(metadata, tensors))
    assert caught.type is UnsupportedError
    assert caught.match(message)


def test_big_endian_files_and_alibi_are_refused(write, tmp_path):
    assert refusal(write(endianess=GGUFEndian.BIG)).match("big-endian")
    keys = {"block_count": 1, "context_length": 4096, "embedding_length": 5120, "feed_forward_length": 64}
    keys |= {"attention.head_count": 40, "attention.layer_norm_rms_epsilon": 1e-6, "vocab_size": 8}
    metadata = {f"baichuan.{key}": value for key, value in keys.items()}
    caught = refusal(write_gguf(tmp_path / "13b-model.gguf", metadata, {"a": ONES}, "baichuan"))
    assert caught.type is UnsupportedError
    assert caught.match("ALiBi")


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"block_count": 4_000_000_000, "expert_count": 8}, {}, "block_count must be .* to 1024"),
        ({"block_count": 500}, {}, "21 tensors, too few for 500 layers"),
        ({"block_count": 3}, {}, "head_count_kv must list 3 layers"),
        ({"attention.key_length": 4_000_000_000}, {}, "key_length must be .* to 4096"),
        ({"embedding_length": 4_000_000_000}, {}, r"token_embd.weight .* implies \[262, 4000000000\]"),
        ({"embedding_length": "wide"}, {}, "embedding_length must be a whole number"),
        ({"attention.head_count": 0}, {}, "head_count must be"),
        ({"attention.layer_norm_rms_epsilon": None}, {}, "layer_norm_rms_epsilon must be"),
        ({"rope.freq_base": float("nan")}, {}, "freq_base must be"),
        ({"rope.dimension_count": 18}, {}, "cannot turn 18 of a head's 16"),
        ({"feed_forward_length": 97}, {}, r"shape \[96, 64\], but its metadata implies \[97, 64\]"),
        ({}, {"blk.1.ffn_down.weight": None}, "lacks the tensor blk.1.ffn_down.weight"),
        ({}, {"blk.1.attn_q.bias": ONES}, r"attn_q.bias .* has shape \[8\]"),
        ({}, {"rope_freqs.weight": ONES[:3]}, r"rope_freqs.weight .* has shape \[3\]"),
        ({}, {"rope_freqs.weight": 0 * ONES}, "positive numbers"),
        ({}, {"rope_factors_long.weight": ONES}, "lacks the tensor rope_factors_short"),
    ],
)
def test_an_inconsistent_file_is_an_error_and_goes_to_no_other_backend(write, keys, tensors, message):
    caught = refusal(write(own(keys), tensors))
    assert caught.type is TokenseamError
    assert caught.match(message)


def test_auto_takes_native_and_a_small_cache_cuts_the_window(write):
    assert (load(write()).backend, load(write()).window) == ("native", 2048)
    assert load(write(own({"context_length": 4_000_000_000}))).window < 100_000


def test_auto_gives_the_rest_to_llama_cpp_and_says_why(write, caplog):
    with caplog.at_level(logging.INFO):
        assert load(write(ONLY_LLAMA_CPP)).backend == "llamacpp"
    assert re.search(r"runs on llamacpp in F32, because native cannot run the model .*sliding_window", caplog.text)


def test_a_type_that_native_lacks_goes_to_llama_cpp(write, caplog, monkeypatch):
    monkeypatch.setattr("tokenseam.runtimes.native.loading.GGUF_MATRIX_TYPES", {"F32"})
    with caplog.at_level(logging.INFO):
        file = write(tensors={"output.weight": stored_as(np.ones((262, 64), np.float32), "Q8_0")})
        assert load(file).backend == "llamacpp"
    assert "is Q8_0, which is not supported" in caplog.text


def test_without_the_extra_the_error_gives_the_reason_and_what_to_install(write, no_llama_cpp):
    with pytest.raises(TokenseamError, match=r"native cannot run .*sliding_window.*pip install '\.\[llamacpp\]'"):
        load(write(ONLY_LLAMA_CPP))
    with pytest.raises(TokenseamError, match=r"sliding_window.*: try --backend llamacpp"):
        load(write(ONLY_LLAMA_CPP), "native")


def test_the_header_is_refused_before_llvm_is_imported(write):
    script = (
        "import sys; from tokenseam import LLM, TokenseamError\n"
        "try: LLM(sys.argv[1], 'native')\n"
        "except TokenseamError: print({'llvmlite', 'llama_cpp'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, write(ONLY_LLAMA_CPP)], text=True) == "set()\n"


def test_an_evaluation_from_before_native_stays_on_llama_cpp(write):
    assert load(write(), backends.AUTO_BEFORE_NATIVE).backend == "llamacpp"


@pytest.mark.parametrize(
    ("library", "backend"),
    [("libggml-cuda.so.0", "llamacpp"), ("ggml-vulkan.dll", "llamacpp"), ("libggml-blas.so", "native")],
)
def test_a_build_of_llama_cpp_for_a_gpu_leads(write, tmp_path, monkeypatch, library, backend):
    # Once it is imported, only tokenseam looks in the other folder.
    __import__("llama_cpp")
    (tmp_path / library).touch()
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    assert load(write()).backend == backend


@pytest.mark.parametrize("backend", ["native", "llamacpp"])
def test_dtype_means_the_same_on_both_backends(write, backend):
    file = write({"general.file_type": int(LlamaFileType.MOSTLY_Q4_K_M)})
    names = [load(file, backend, dtype).dtype for dtype in ("auto", "half", "float32")]
    assert names == ["Q4_K_M", "Q4_K_M with a float16 cache", "Q4_K_M with a float32 cache"]
    with pytest.raises(TokenseamError, match="dtype 'int8' is no precision for its cache"):
        load(file, backend, "int8")


def test_file_types_have_llama_cpps_names():
    constants = vars(__import__("llama_cpp")).items()
    names = {number: name for name, number in constants if re.match("LLAMA_FTYPE_(ALL|MOSTLY)_", name)}
    for number, name in (names | {999: "___GGUF type 999"}).items():
        assert file_type(Header({"general.file_type": number}, {}, False)) == name.split("_", 3)[3]


def test_a_file_that_names_no_type_goes_by_its_commonest(tmp_path):
    blocks = np.zeros((1, 144), np.uint8), GGMLQuantizationType.Q4_K
    file = write_gguf(tmp_path / "a.gguf", {}, {"a": ONES, "b": blocks, "c": blocks})
    assert file_type(read_header(file)) == "Q4_K_M"


def test_native_runs_the_weights_of_a_vocabulary_that_only_llama_cpp_encodes(write, source, monkeypatch):
    file = write({"tokenizer.ggml.pre": "viking"})
    assert LLM(file, cache_size=0.01).generate("Hi", SamplingParams(max_tokens=2))[0].outputs[0].token_ids
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(TokenseamError, match=r"'viking'.*pip install '\.\[llamacpp\]'.*--tokenizer"):
        LLM(file, cache_size=0.01).generate("Hi", SamplingParams(max_tokens=2))
    assert LLM(file, tokenizer=source, cache_size=0.01).backend == "native"


def test_the_commands_need_no_llama_cpp(write, source, tmp_path, monkeypatch):
    (hiding := tmp_path / "hiding").mkdir()
    (hiding / "llama_cpp.py").write_text("raise ModuleNotFoundError('llama_cpp')")
    monkeypatch.setenv("PYTHONPATH", str(hiding), prepend=os.pathsep)

    def command(*arguments):
        line = [sys.executable, "-m", "tokenseam", *map(str, arguments)]
        process = subprocess.run(line, input="Hi\n", capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stderr
        return process.stdout

    file, questions = write(), tmp_path / "questions.jsonl"
    questions.write_text(json.dumps({"question": "What do bees make?", "choices": ["silk", "honey"], "answer": "B"}))
    assert command("chat", file, "--max-tokens", 4)
    assert command("check", file, "--against", source)
    report = json.loads(
        command("eval", file, "--questions", questions, "--against", source, "--dtype=float32", "--json")
    )
    assert report["comparisons"][0]["changes"][0]["logprob_gap"] < 0.002
    with serve_model(file, "--served-model-name", "tiny") as served:
        assert served.openai.completions.create(model="tiny", prompt="Hi", max_tokens=1).usage.completion_tokens == 1
