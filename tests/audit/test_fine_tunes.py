"""A fine-tune that added tokens, with the tokenizer that it was trained with and with its base's."""

import json
import shutil

import pytest
from numpy import float32, zeros
from planted import checked, compared, finding, found, splitting_otherwise, with_a_token_more, write_model
from safetensors.numpy import save_file
from tiny_model import write_tiny_llama
from vocabularies import byte_level_tokenizer

from tokenseam import TokenseamError

SIZE = byte_level_tokenizer().get_vocab_size()
TABLE = "base_model.model.model.embed_tokens"


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base", config={"vocab_size": SIZE})


def write_adapter(base, tokenizer, shapes, **config):
    folder = write_model(base.with_name("adapter"), tokenizer)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base), **config}))
    save_file({name: zeros(shape, float32) for name, shape in shapes.items()}, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("shapes", "config"),
    [
        ({f"{TABLE}.weight": (SIZE + 1, 2)}, {}),
        ({f"{TABLE}.modules_to_save.weight": (SIZE + 1, 2), f"{TABLE}.original_module.weight": (SIZE, 2)}, {}),
        ({f"{TABLE}.lora_embedding_A": (2, SIZE + 1)}, {}),
        ({f"{TABLE}.token_adapter.trainable_tokens_delta": (1, 2)}, {"trainable_token_indices": [SIZE]}),
        ({"other": (1, 2)}, {"trainable_token_indices": {"embed_tokens": [SIZE]}}),
    ],
)
def test_an_adapters_added_token_has_a_row_and_its_row_needs_the_token(base, shapes, config):
    lacks_table = {"note vocab-size"} if config else set()
    assert found(checked(write_adapter(base, with_a_token_more(), shapes, **config))) == lacks_table
    report = checked(write_adapter(base, byte_level_tokenizer(), shapes, **config))
    assert (found(report), finding(report, "vocab-size").evidence.input) == ({"error vocab-size"}, f"the ids [{SIZE}]")


def test_an_added_token_that_the_adapter_has_no_row_for(base):
    adapter = write_adapter(base, with_a_token_more(), {"other": (1, 2)}, trainable_token_indices=[5])
    assert "beyond" in finding(checked(adapter), "vocab-size").message
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    report = checked(adapter)
    assert (report.findings, "vocab-size" in report.passed) == ([], False)


@pytest.mark.parametrize("indices", [["5"], [5.0], [None], 5, {"embed_tokens": 5}], ids=str)
def test_token_indices_that_are_no_ids_are_refused(base, indices):
    with pytest.raises(TokenseamError, match="no list of ids"):
        checked(write_adapter(base, None, {"other": (1, 2)}, trainable_token_indices=indices))


def test_rows_that_only_round_the_table_up_need_no_token(base):
    assert checked(write_adapter(base, byte_level_tokenizer(), {f"{TABLE}.weight": (384, 2)})).findings == []


def test_a_merged_fine_tune_with_its_bases_tokenizer(base, tmp_path):
    for tokenizer, codes in ((with_a_token_more(), {"note against-vocabulary"}), (None, {"error against-vocabulary"})):
        assert found(compared(write_model(tmp_path / "merged", tokenizer, {"vocab_size": SIZE + 1}), base)) == codes


def test_a_fine_tune_is_told_to_keep_its_tokenizer(base):
    adapter = write_adapter(base, splitting_otherwise(with_a_token_more()), {f"{TABLE}.weight": (SIZE + 1, 2)})
    assert "not with the source's, which lacks its '<|tool|>'" in finding(compared(adapter, base), "against-ids").fix


@pytest.mark.parametrize(
    "options", [{"trainable_token_indices": [SIZE]}, {"modules_to_save": ["embed_tokens", "lm_head"]}], ids=str
)
def test_what_peft_saves(base, tmp_path, options):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(write_tiny_llama(base, SIZE))
    model.resize_token_embeddings(SIZE + 1, mean_resizing=False)
    adapter = write_model(tmp_path / "adapter", with_a_token_more())
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **options)).save_pretrained(adapter)
    assert "vocab-size" in checked(adapter).passed
    shutil.copy(base / "tokenizer.json", adapter)
    assert "no token of tokenizer.json reaches" in finding(checked(adapter), "vocab-size").message
