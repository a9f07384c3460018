"""A LoRA adapter's folder runs as PEFT runs it, unmerged."""

import json
import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers
from architectures import (
    MODELS,
    WRAPPERS,
    assert_close,
    edit_config,
    expected_logits,
    load,
    our_logits,
    quantize_to_fp8,
    reference,
    save_in_mxfp4,
    save_random,
    save_wrapped,
)
from byte_model import TEMPLATE, write_byte_model
from safetensors.torch import load_file, save_file
from serving import serve_pipeline
from targets import HOST

from tokenseam import LLM, Codec, TokenseamError
from tokenseam.checkpoint.weights import as_bfloat16
from tokenseam.pipeline import load_pipeline

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LINEAR = {"target_modules": "all-linear"}
ADAPTERS = {
    "plain": ("qwen3", {"target_modules": ["q_proj", "v_proj"]}),
    "stacked projections": ("phi3", LINEAR),
    "transposed projections": ("gpt2", LINEAR),
    "rsLoRA": ("mistral", LINEAR | {"use_rslora": True}),
    "DoRA": ("phi3", LINEAR | {"use_dora": True}),
    "DoRA, transposed": ("gpt2", LINEAR | {"use_dora": True}),
    "patterns": ("mistral", LINEAR | {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\..*_proj": 3}}),
    "trained biases": ("llama with biases", LINEAR | {"bias": "all"}),
    "a tied embedding alone": ("llama", {"target_modules": ["embed_tokens"]}),
    "a tied head alone": ("llama", {"target_modules": ["lm_head"]}),
    "tying kept": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole modules": ("gemma3", LINEAR | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "whole and tied": ("llama", LINEAR | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("qwen3", LINEAR | {"trainable_token_indices": [50, 3]}),
    "tied tokens": ("gemma3", LINEAR | {"trainable_token_indices": [50, 3]}),
    "tokens of each table": ("llama", LINEAR | {"trainable_token_indices": {"embed_tokens": [50], "lm_head": [7, 3]}}),
    "tokens of a tied head": ("llama", LINEAR | {"trainable_token_indices": {"lm_head": [7, 3]}}),
    "a matrix as a parameter": (
        "llama",
        {"target_modules": [], "target_parameters": ["up_proj.weight"], "alpha_pattern": {"up_proj.weight": 20}},
    ),
}
EXPERT_TENSORS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# For the layers that OpenVINO lacks.
ADAPTERS |= {
    "experts and routers": ("qwen3_moe", LINEAR),
    "experts by an MLP's names": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "experts' outputs alone": ("qwen3_moe", {"target_modules": ["down_proj"], "use_rslora": True}),
    "one layer's experts": ("qwen3_moe", EXPERT_TENSORS | {"target_parameters": ["2.mlp.experts.gate_up_proj"]}),
    "experts under other names": ("mixtral", LINEAR),
    "shared experts": ("glm4_moe", LINEAR),
    "transposed experts": ("gpt_oss", EXPERT_TENSORS),
    "experts with no gate": (
        "nemotron_h",
        {"target_modules": ["in_proj"], "target_parameters": ["experts.up_proj", "experts.down_proj"]},
    ),
    "experts among Mamba layers": ("granitemoehybrid", EXPERT_TENSORS | LINEAR),
    "whole experts": ("qwen3_moe", {"target_modules": ["q_proj"], "modules_to_save": ["experts", "mlp.gate"]}),
    "a delta net": ("qwen3_next", LINEAR),
}
CASES = [
    (name, backend)
    for name, (family, _) in ADAPTERS.items()
    for backend in ("native", "openvino", "torch")
    if family in MODELS or backend != "openvino"
]


def save_adapter(model, folder, **options):
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    for tensor in tuned.parameters():
        if tensor.requires_grad:
            tensor.data += 0.1 * torch.randn_like(tensor)
    tuned.save_pretrained(folder)
    return tuned


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(params=["native", "openvino"])
def backend(request):
    return request.param


@pytest.fixture
def adapter(tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(write_byte_model(tmp_path / "base"))
    save_adapter(base, tmp_path / "adapter", **LINEAR)
    return tmp_path / "adapter"


@pytest.fixture(scope="module")
def large_adapter(tmp_path_factory):
    """On 60 MiB of bfloat16 weights, which stand out from a process's other memory."""
    folder = tmp_path_factory.mktemp("large")
    base = write_byte_model(folder / "base", hidden_size=512, intermediate_size=1024, num_hidden_layers=13)
    weights = load_file(base / "model.safetensors")
    save_file({name: tensor.bfloat16() for name, tensor in weights.items()}, base / "other")
    (base / "other").replace(base / "model.safetensors")
    save_adapter(transformers.AutoModelForCausalLM.from_pretrained(base), folder / "adapter", **LINEAR)
    return folder / "adapter"


def assert_equals_pefts(base, folder, backends, **options):
    before = expected_logits(base)
    expected = expected_logits(save_adapter(base, folder / "adapter", **options))
    assert np.abs(expected - before).max() > 0.1
    for backend in backends:
        assert_close(our_logits(load(folder / "adapter", backend=backend)), expected)


@pytest.mark.parametrize(("name", "backend"), CASES)
def test_logits_equal_pefts(tmp_path, name, backend):
    family, options = ADAPTERS[name]
    assert_equals_pefts(save_random(tmp_path / "base", family), tmp_path, [backend], **options)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_all_linear_layers_of_a_wrapper(tmp_path, wrapper):
    assert_equals_pefts(save_wrapped(tmp_path / "base", wrapper), tmp_path, ["native", "torch"], **LINEAR)


@pytest.mark.parametrize("base_is_fused", [False, True])
def test_an_adapter_from_when_each_expert_was_a_module(tmp_path, base_is_fused):
    base = save_random(tmp_path / "base", "mixtral", save={"save_original_format": not base_is_fused})
    expected = expected_logits(save_adapter(base, tmp_path / "adapter", **EXPERT_TENSORS))
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    fused, apart = load_file(file), {}
    for layer, expert in np.ndindex(2, 4):
        old, new = (f"base_model.model.model.layers.{layer}.{name}.experts" for name in ("block_sparse_moe", "mlp"))
        for name, inner, rows in (
            ("w1", ".base_layer", np.s_[:96]),
            ("w3", ".base_layer", np.s_[96:]),
            ("w2", "", ...),
        ):
            apart[f"{old}.{expert}.{name}.lora_A.weight"] = fused[f"{new}{inner}.lora_A.weight"].chunk(4)[expert]
            apart[f"{old}.{expert}.{name}.lora_B.weight"] = fused[f"{new}{inner}.lora_B.weight"][rows, expert::4]
    apart = {name: tensor.contiguous().clone() for name, tensor in apart.items()}
    file.unlink()
    save_file(apart, file)
    edit_adapter(file.parent, target_parameters=None)
    assert_close(our_logits(load(file.parent, backend="native")), expected)


def test_an_adapter_on_experts_in_mxfp4(tmp_path):
    assert_equals_pefts(save_in_mxfp4(tmp_path / "base"), tmp_path, ["native", "torch"], **EXPERT_TENSORS | LINEAR)
    exact, rounded = (our_logits(load(tmp_path / "adapter", dtype=dtype)) for dtype in ("float32", "int8"))
    assert np.abs(rounded - exact).mean() < np.abs(our_logits(load(tmp_path / "base")) - exact).mean() / 5


def test_an_adapter_on_weights_in_fp8(tmp_path):
    save_random(tmp_path / "base", "ministral3")
    quantize_to_fp8(tmp_path / "base")
    options = {"target_modules": ["q_proj", "down_proj"], "use_dora": True}
    assert_equals_pefts(reference(tmp_path / "base"), tmp_path, ["native", "openvino", "torch"], **options)


@pytest.mark.parametrize("backend", ["native", "openvino", "torch"])
@pytest.mark.parametrize(
    "trained", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [98, 99]}]
)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_added_tokens(tmp_path, backend, trained, family):
    base = save_random(tmp_path / "base", family)
    base.resize_token_embeddings(100, mean_resizing=False)
    tuned = save_adapter(base, tmp_path / "adapter", **trained, **LINEAR)
    ids = [1, 99, 5, 98]
    assert_close(our_logits(load(tmp_path / "adapter", backend=backend), ids), expected_logits(tuned, ids))


def test_a_pickled_adapter(adapter, backend):
    expected = our_logits(load(adapter, backend=backend))
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    assert_close(our_logits(load(adapter, backend=backend)), expected)


def test_int8_is_made_from_the_merged_weights(adapter, backend):
    tuned = our_logits(load(adapter, backend=backend))
    base = our_logits(load(adapter.with_name("base"), backend=backend, dtype="int8"))
    for _ in ("made", "read back"):
        ours = our_logits(load(adapter, backend=backend, dtype="int8"))
        assert np.abs(ours - tuned).mean() < np.abs(base - tuned).mean() / 5


GROWTH = """
import sys, psutil
from tokenseam import LLM

def memory_after_loading(model):
    (llm := LLM(model, "native", sys.argv[1], cache_size=0.01)).score([([1], [2])])
    kept.append(llm)
    return psutil.Process().memory_info().rss

kept = []
print(*map(memory_after_loading, sys.argv[2:]))
"""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_native_keeps_no_second_copy_of_the_weights(adapter, large_adapter, dtype):
    if dtype == "bfloat16" and not HOST.has_bfloat16:
        pytest.skip("this processor has no bfloat16 arithmetic")
    # In a new process, whose memory holds nothing that was freed. The small adapter pays for imports and kernels.
    base = large_adapter.with_name("base")
    said = subprocess.check_output([sys.executable, "-c", GROWTH, dtype, adapter, base, large_adapter])
    plain, tuned = np.diff([int(each) for each in said.split()])
    weights = (base / "model.safetensors").stat().st_size / (2 if dtype == "int8" else 1)
    assert plain > 0.9 * weights
    assert tuned < plain + weights / 2


def test_merged_weights_are_rounded_to_bfloat16_as_torch_rounds():
    values = np.append(np.random.default_rng(0).normal(size=999), [1 + 2**-8, 1 + 3 * 2**-8]).astype(np.float32)
    assert (as_bfloat16(values) == torch.tensor(values).bfloat16().view(torch.uint16).numpy()).all()


def test_the_adapters_tokenizer_and_stop_ids_outrank_the_bases(adapter, backend):
    base = adapter.with_name("base")
    (base / "chat_template.jinja").write_text("base")
    assert Codec.load(adapter).chat_template == "base"
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(base / file, adapter)
    (adapter / "generation_config.json").write_text('{"eos_token_id": 10}')
    (adapter / "config.json").write_text('{"quantization_config": {"load_in_4bit": true}}')
    llm = LLM(adapter, backend, cache_size=0.01)
    assert (llm.codec.chat_template, llm.backend) == (TEMPLATE, backend)
    assert 10 in llm.codec.stop_token_ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/base"}, "Hub id with --base"),
        ({"peft_type": "IA3"}, "peft_type 'IA3', which is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_parameters": 3}, "target_parameters other than a list"),
        ({"lora_alpha": "high"}, "wrong lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern"),
    ],
)
def test_an_adapter_that_cannot_be_merged(adapter, backend, changes, message):
    edit_adapter(adapter, **changes)
    with pytest.raises(TokenseamError, match=message):
        load(adapter, backend=backend)


@pytest.mark.parametrize("backend", ["native", "openvino", "torch"])
@pytest.mark.parametrize(
    ("other", "message"),
    [({"num_hidden_layers": 1}, r"changes layers\.1\..* which the base lacks"), ({"intermediate_size": 32}, "factors")],
)
def test_the_wrong_base(adapter, backend, other, message):
    write_byte_model(adapter.with_name("base"), **other)
    with pytest.raises(TokenseamError, match=f"does not fit .*{message}"):
        load(adapter, backend=backend)


@pytest.mark.parametrize("indices", [None, [3], [3, 97], [3, "4"], {"lm_head": [3, 4]}])
def test_token_indices_that_do_not_fit_the_trained_rows(tmp_path, indices):
    save_adapter(save_random(tmp_path / "base", "qwen3"), tmp_path / "new", trainable_token_indices=[3, 4], **LINEAR)
    edit_adapter(tmp_path / "new", trainable_token_indices=indices)
    with pytest.raises(TokenseamError, match=r"does not fit .*token"):
        load(tmp_path / "new", backend="native")


def test_a_given_base_replaces_the_one_that_the_adapter_names(adapter):
    pairs, options = [("Hello", " there")], {"dtype": "float32", "cache_size": 0.01}
    expected = LLM(adapter, **options).score(pairs)
    moved = adapter.with_name("base").rename(adapter.with_name("moved"))
    edit_adapter(adapter, revision="of the base that it names")
    assert LLM(adapter, base=moved, **options).score(pairs) == expected
    assert LLM(moved, **options).score(pairs) != expected
    with pytest.raises(TokenseamError, match="no LoRA adapter, so it takes no base"):
        LLM(moved, base=moved)


def test_an_adapter_beside_whole_weights_is_not_applied_twice(adapter, backend):
    shutil.copy(adapter.with_name("base") / "model.safetensors", adapter)
    with pytest.raises(TokenseamError, match="merged in already"):
        load(adapter, backend=backend)


def test_a_quantized_base_is_refused_before_it_loads(adapter, backend):
    edit_config(adapter.with_name("base"), quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(TokenseamError, match="16-bit original"):
        load(adapter, backend=backend)


def test_dora_on_an_embedding_is_refused_by_name(tmp_path, backend):
    save_adapter(
        save_random(tmp_path / "base", "qwen3"), tmp_path / "dora", target_modules=["embed_tokens"], use_dora=True
    )
    with pytest.raises(TokenseamError, match="DoRA on an embedding"):
        load(tmp_path / "dora", backend=backend)


def test_a_server_of_the_base_is_not_taken_for_the_adapter(adapter):
    with (
        serve_pipeline(load_pipeline(adapter.with_name("base"), cache_size=0.01)) as served,
        pytest.raises(TokenseamError, match="name one of them as backend_model"),
    ):
        LLM(adapter, served.url)
