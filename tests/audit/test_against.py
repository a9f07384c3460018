"""A model against its source, with one difference planted in each case."""

import pytest
from byte_model import write_byte_model
from gguf_models import byte_metadata, write_gguf
from planted import (
    CHATML,
    END,
    adding_bos,
    compared,
    edit_tokenizer,
    found,
    swap_two_words,
    with_a_token_more,
    write_model,
)

from tokenseam.audit.report import probes_of


def drop_a_marker(content):
    content["added_tokens"] = [each for each in content["added_tokens"] if each["content"] != "<|endoftext|>"]


def rename_a_special(content):
    content["added_tokens"][0]["content"] = "<|mine|>"
    content["model"]["vocab"]["<|mine|>"] = content["model"]["vocab"].pop("<|endoftext|>")


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source")


def test_a_twin_with_another_padding_passes(tmp_path, source):
    report = compared(write_model(tmp_path / "twin", config={"vocab_size": 512}), source)
    assert report.passed == sorted({each.code for each in probes_of("against")})


@pytest.mark.parametrize(
    ("changes", "codes"),
    [
        ({"tokenizer": with_a_token_more()}, {"note against-vocabulary"}),
        ({"tokenizer": adding_bos()}, {"error against-special-ids"}),
        ({"generation_config": {"eos_token_id": END}}, {"warning against-special-ids"}),
        (
            {"config": {"eos_token_id": 0}, "generation_config": {"eos_token_id": 0}, "eos_token": None},
            {"error against-special-ids"},
        ),
        ({"chat_template": CHATML.replace("<|im_end|>\n", "<|im_end|>")}, {"error against-chat"}),
        ({"chat_template": None}, {"error against-chat"}),
    ],
)
def test_changed_configs(tmp_path, source, changes, codes):
    assert found(compared(write_model(tmp_path / "model", **changes), source)) == codes


@pytest.mark.parametrize(
    ("change", "codes"),
    [
        (swap_two_words, {"error against-vocabulary", "error against-ids"}),
        (
            lambda content: content["pre_tokenizer"].update(add_prefix_space=True),
            {"error against-ids", "error against-chat"},
        ),
        (rename_a_special, {"warning against-vocabulary"}),
        (drop_a_marker, {"error against-special-ids"}),
    ],
)
def test_a_changed_vocabulary(tmp_path, source, change, codes):
    assert found(compared(edit_tokenizer(write_model(tmp_path / "model"), change), source)) == codes


def test_lost_tokens(tmp_path, source):
    assert found(compared(source, write_model(tmp_path / "more", with_a_token_more()))) == {"error against-vocabulary"}


def test_a_base_model_has_no_chats_to_compare(tmp_path, source):
    report = compared(source, write_model(tmp_path / "base", chat_template=None))
    assert (report.findings, [each.code for each in report.skipped]) == ([], ["against-chat"])
    assert not report.fails(strict=True)
    assert compared(source, write_model(tmp_path / "broken", chat_template="{% if")).unchecked == {"against-chat"}


def test_a_gguf_file(tmp_path):
    source = write_byte_model(tmp_path / "source")
    metadata = byte_metadata(source)
    report = compared(write_gguf(tmp_path / "twin.gguf", metadata), source)
    assert (report.findings, report.skipped) == ([], [])
    without_bos = write_gguf(tmp_path / "wrong.gguf", metadata | {"tokenizer.ggml.add_bos_token": False})
    assert found(compared(without_bos, source)) == {"error against-special-ids"}
