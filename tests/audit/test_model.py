"""Each fault, planted in a model that is otherwise found healthy, gives its code and no other."""

import json
import logging
import sys

import pytest
from byte_model import write_byte_model
from gguf_models import byte_metadata, sentencepiece_metadata, write_gguf, write_gguf_model
from numpy import float32, zeros
from planted import (
    ALPACA,
    CHATML,
    END,
    ROLE_IDS,
    START,
    TEXT_END,
    TURNS,
    WRONG_EOS,
    adding_bos,
    checked,
    edit_tokenizer,
    finding,
    found,
    sides,
    splitting_otherwise,
    swap_two_words,
    write_model,
)
from safetensors.numpy import save_file
from tokenizers import normalizers
from vocabularies import byte_level_tokenizer, write_sentencepiece

from tokenseam import TokenseamError
from tokenseam.audit.checked_model import open_checked_model
from tokenseam.audit.report import probes_of

NO_EOS = {"config": {"eos_token_id": None}, "generation_config": {"eos_token_id": None}, "eos_token": None}
BOS = "{{ bos_token }}"
PROMPT = "{{% if add_generation_prompt %}}{}{{% endif %}}".format


THINKING = TURNS.replace(
    "{{ m.content", "{{ '(aside)' ~ m.reasoning_content ~ '(end)' if m.reasoning_content }}{{ m.content"
)


def skipping(role):
    return CHATML.replace("in messages", f"in messages if m.role != '{role}'")


def changed(**steps):
    tokenizer = byte_level_tokenizer()
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    return tokenizer


PLANTED = {
    "BOS twice in the template": ({"chat_template": BOS * 2 + CHATML}, {"error bos-doubled"}),
    "BOS from both": (
        {"tokenizer": adding_bos(), "chat_template": BOS + CHATML},
        {"warning bos-doubled", "warning ban-special-tokens"},
    ),
    "BOS in text only": ({"tokenizer": adding_bos()}, {"warning bos-missing", "warning ban-special-tokens"}),
    "BOS in chats only": ({"chat_template": BOS + CHATML}, {"warning bos-missing"}),
    "BOS asked for and not added": ({"add_bos_token": True}, {"warning bos-missing"}),
    "no EOS": (NO_EOS | {"chat_template": None}, {"error eos-missing", "note template-missing"}),
    "an EOS id beyond the vocabulary": ({"generation_config": {"eos_token_id": [END, 999]}}, {"error eos-missing"}),
    "an EOS that is no token": ({"eos_token": "</s>"}, {"error eos-missing"}),
    "two EOS": ({"generation_config": {"eos_token_id": TEXT_END}}, {"warning eos-conflict"}),
    "another end of turn": (WRONG_EOS, {"error eos-end-of-turn"}),
    "no stop token after an answer": ({"chat_template": ALPACA}, {"error eos-end-of-turn"}),
    "a base model": ({"chat_template": None}, {"note template-missing"}),
    "a chat model without a template": (ROLE_IDS | {"chat_template": None}, {"error template-missing"}),
    "bad Jinja": ({"chat_template": "{% for %}"}, {"error template-error"}),
    "a template that is no text": ({"chat_template": 7}, {"error template-error"}),
    "a template that fails on a second turn": (
        {"chat_template": "{{ x.y if messages | length > 2 }}" + CHATML},
        {"error template-error"},
    ),
    "no system message": ({"chat_template": skipping("system")}, {"error template-drops-message"}),
    "tools but no calls": ({"chat_template": "{{ tools or '' }}" + CHATML}, {"warning template-tool-calls"}),
    "tools but no results": (
        {"chat_template": "{{ tools or '' }}" + skipping("tool")},
        {"warning template-tool-calls", "warning template-tool-results", "warning template-drops-message"},
    ),
    "no tool message": ({"chat_template": skipping("tool")}, {"warning template-drops-message"}),
    "another model's markers": (
        {"chat_template": CHATML.replace("<|im_start|>", "<start_of_turn>").replace("<|im_end|>", "<end_of_turn>")},
        {"error template-unknown-marker"},
    ),
    "role markers as text": (
        {"chat_template": CHATML.replace("<|im_start|>", "<|role|>")},
        {"warning template-unknown-marker"},
    ),
    "a prompt for another role": (
        {"chat_template": TURNS + PROMPT("<|im_start|>model\n")},
        {"error template-generation-prompt"},
    ),
    "a prompt with a newline more": (
        {"chat_template": TURNS + PROMPT("<|im_start|>assistant\n\n")},
        {"warning template-generation-prompt"},
    ),
    "a prompt for another role, which opens reasoning": (
        {"chat_template": THINKING + PROMPT("<|im_start|>model\n(aside)")},
        {"error template-generation-prompt"},
    ),
    "a prompt that opens the turn again in its reasoning": (
        {"chat_template": THINKING + PROMPT("<|im_start|>assistant\n(aside)<|im_start|>assistant\n")},
        {"error template-generation-prompt"},
    ),
    "no generation prompt": ({"chat_template": TURNS}, {"error template-generation-prompt"}),
    "another format than the declared one": (ROLE_IDS, {"error template-format"}),
    "a dummy space": (
        {"tokenizer": changed(normalizer=normalizers.Prepend(" "))},
        {"warning pair-split"},
    ),
    "a normalizer that loses text": ({"tokenizer": changed(normalizer=normalizers.Lowercase())}, {"warning roundtrip"}),
    "an added token under another id": (
        {"added_tokens_decoder": {"5": {"content": "<|im_end|>"}}},
        {"error tokenizer-mismatch"},
    ),
    "a short embedding table": ({"config": {"vocab_size": 300}}, {"error vocab-size"}),
}


def test_the_healthy_twin_passes_every_probe_that_can_run(tmp_path):
    """Its pad is its EOS, its embedding table is padded, and its generation_config.json lists an EOS more."""
    report = checked(write_model(tmp_path))
    assert report.findings == []
    assert report.skipped == [("tokenizer-mismatch", "AutoTokenizer", "transformers is not installed")]
    assert {*report.passed, "tokenizer-mismatch"} == {each.code for each in probes_of("model")}
    assert "tokenizer-mismatch" not in report.passed


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(tmp_path, name):
    changes, codes = PLANTED[name]
    assert found(checked(write_model(tmp_path, **changes))) == codes


def test_every_code_is_planted():
    planted = {each.split()[-1] for _, codes in PLANTED.values() for each in codes}
    assert planted >= {each.code for each in probes_of("model")}


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('no') if messages[0].role == 'system' }}" + CHATML,
        TURNS + PROMPT("<|im_start|>assistant\n<think>\n"),
        THINKING + PROMPT("<|im_start|>assistant\n(aside)\n(end)"),
        THINKING + PROMPT("<|im_start|>assistant\n(aside)Let me see."),
        TURNS + "<|im_start|>assistant",
        "{{ strftime_now('%H:%M:%S.%f') }}[INST]" + CHATML,
        ALPACA.replace("m.content }}", "m.content }}{{ eos_token if m.role == 'assistant' }}"),
    ],
    ids=[
        "refuses a role",
        "opens reasoning",
        "skips reasoning",
        "begins a thought",
        "always prompts",
        "writes the time and plain brackets",
        "closes only answers",
    ],
)
def test_these_templates_are_sound(tmp_path, template):
    assert checked(write_model(tmp_path, chat_template=template)).findings == []


def test_a_prompt_that_ends_inside_the_replys_first_token(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([" Hello"])
    spaced = CHATML.replace("}}\n{{", "}}: {{").replace("assistant\n", "assistant: ")
    assert found(checked(write_model(tmp_path, tokenizer, chat_template=spaced))) == {
        "warning template-generation-prompt"
    }
    assert (
        checked(write_model(tmp_path, tokenizer, chat_template=spaced.replace("assistant: ", "assistant:"))).findings
        == []
    )


def test_two_copies_of_the_template_must_agree(tmp_path):
    (write_model(tmp_path) / "chat_template.jinja").write_text("{# The same, with a comment. #}" + CHATML)
    assert checked(tmp_path).findings == []
    (tmp_path / "chat_template.jinja").write_text("Be kind." + CHATML)
    assert found(checked(tmp_path)) == {"warning template-format"}


def test_a_given_template_is_what_gets_checked(tmp_path):
    model, given = write_model(tmp_path / "model"), tmp_path / "given.jinja"
    for source, codes in {
        CHATML: set(),
        "{% if": {"error template-error"},
        "Hm." + CHATML: {"warning template-format"},
    }.items():
        given.write_text(source)
        assert found(checked(model, chat_template=str(given))) == codes


def test_a_second_vocabulary_file_must_agree(tmp_path):
    write_model(tmp_path, tokenizer_class="GPT2Tokenizer")
    byte_level_tokenizer().model.save(str(tmp_path))
    assert checked(tmp_path).findings == []

    merges = (tmp_path / "merges.txt").read_text()
    (tmp_path / "merges.txt").write_text(merges.replace("\nĠt he\n", "\n").replace("\nĠ the\n", "\n"))
    expected, actual = sides(checked(tmp_path), "tokenizer-mismatch")
    assert len(expected) < len(actual)

    edit_tokenizer(tmp_path, swap_two_words)
    assert "spell 2 ids differently" in finding(checked(tmp_path), "tokenizer-mismatch").message


def test_a_second_vocabulary_that_cannot_be_read_is_skipped(tmp_path):
    (write_model(tmp_path) / "tokenizer.model").write_text("version https://git-lfs")
    assert any("git lfs pull" in each.reason for each in checked(tmp_path).skipped)


def test_a_conversion_beside_the_model_must_agree(tmp_path):
    write_gguf(write_model(tmp_path) / "model.gguf", sentencepiece_metadata({"a": 1, "b": 1}))
    assert "model.gguf spell" in finding(checked(tmp_path), "tokenizer-mismatch").message


def test_the_least_input_is_shown(tmp_path):
    report = checked(write_model(tmp_path, changed(normalizer=normalizers.Replace("größ", "gross"))))
    assert finding(report, "roundtrip").evidence.input == "'größ'"


def test_the_weights_outrank_the_config_on_the_embedding_table(tmp_path):
    write_model(tmp_path, config={"vocab_size": 10})
    for rows, codes in ((384, set()), (300, {"error vocab-size"})):
        save_file({"model.embed_tokens.weight": zeros((rows, 2), float32)}, tmp_path / "model.safetensors")
        assert found(checked(tmp_path)) == codes


def test_a_stop_id_that_is_no_token_is_found_behind_a_sound_one(tmp_path):
    assert found(checked(write_model(tmp_path, config={"eos_token_id": 9999}))) == {"warning eos-missing"}


def test_a_hidden_file_of_macos_is_not_taken_for_weights(tmp_path):
    (write_model(tmp_path) / "._model.safetensors").write_bytes(bytes(99))
    assert "vocab-size" in checked(tmp_path).passed


def test_a_stop_on_the_second_of_two_closing_tokens_is_enough(tmp_path):
    each_turn = CHATML.replace("<|im_end|>", "<|im_end|><|endoftext|>")
    model = write_model(tmp_path / "each", **WRONG_EOS, chat_template=each_turn)
    assert ("eos-end-of-turn" in checked(model).passed, open_checked_model(str(model)).stop_ids) == (True, [0])
    whole_chat = CHATML.replace("{% endif %}", "{% else %}<|endoftext|>{% endif %}")
    model = write_model(tmp_path / "whole", **WRONG_EOS, chat_template=whole_chat)
    assert found(checked(model)) == {"error eos-end-of-turn"}


def test_a_stop_token_that_opens_the_next_turn_is_enough(tmp_path):
    unclosed = {"chat_template": CHATML.replace("<|im_end|>", "")}
    assert found(checked(write_model(tmp_path / "runs on", **unclosed))) == {"error eos-end-of-turn"}
    model = write_model(tmp_path / "stops", **unclosed, generation_config={"eos_token_id": [END, START]})
    assert "eos-end-of-turn" in checked(model).passed


def test_a_given_tokenizer_must_be_the_gguf_files(tmp_path):
    source = write_byte_model(tmp_path / "source")
    gguf = write_gguf(tmp_path / "model.gguf", byte_metadata(source))
    assert "error tokenizer-mismatch" not in found(checked(gguf, tokenizer=str(source)))
    assert "error tokenizer-mismatch" in found(checked(gguf, tokenizer=str(write_model(tmp_path / "other"))))


def test_transformers_does_not_log_a_models_text(tmp_path, other_loaders, monkeypatch):
    from transformers import AutoTokenizer

    load, records = AutoTokenizer.from_pretrained, []

    def noisy(*arguments, **options):
        logging.getLogger("transformers.models").error("\x1b[2J")
        return load(*arguments, **options)

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", noisy)
    monkeypatch.setattr(logging.getLogger("transformers.models"), "handle", records.append)
    assert ("tokenizer-mismatch" in checked(write_model(tmp_path)).passed, records) == (True, [])


def test_a_gguf_files_embedding_table_is_measured(tmp_path):
    for rows, is_short in ((5, False), (4, True)):
        tensors = {"token_embd.weight": zeros((rows, 32), float32)}
        path = write_gguf(tmp_path / f"{rows}.gguf", sentencepiece_metadata({"a": 1, "b": 1}), tensors)
        assert ("error vocab-size" in found(checked(path))) == is_short


def test_a_gguf_model_is_checked_in_full_without_llama_cpp(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    source = write_byte_model(tmp_path / "source")
    # The embedding table is not in the first shard.
    write_gguf_model(source, tmp_path / "m.gguf", split_max_tensors=12, small_first_shard=True)
    report = checked(next(tmp_path.glob("m-00001-*")))
    assert (report.skipped, found(report)) == ([], found(checked(source)))


def test_what_needs_an_encoder_is_skipped_for_an_unknown_split_without_llama_cpp(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    changes = {"tokenizer.chat_template": CHATML, "tokenizer.ggml.pre": "new"}
    report = checked(write_gguf(tmp_path / "model.gguf", byte_metadata(write_byte_model(tmp_path / "a")) | changes))
    assert found(report) == {"error template-unknown-marker"}
    reasons = {each.code: each.reason for each in report.skipped}
    assert all("llamacpp" in reasons[code] for code in ("pair-split", "bos-doubled", "ban-special-tokens", "roundtrip"))


def test_pair_split_goes_by_behaviour(tmp_path):
    for dummy_space in (True, False):
        folder = write_sentencepiece(tmp_path / str(dummy_space), dummy_space=dummy_space)
        assert ("warning pair-split" in found(checked(folder))) == dummy_space


def test_an_adapter_is_checked_with_its_base(tmp_path):
    base, adapter = write_model(tmp_path / "base"), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    assert checked(adapter).findings == []
    (adapter / "generation_config.json").write_text('{"eos_token_id": 0}')
    assert found(checked(adapter)) == {"warning eos-conflict"}


def test_auto_tokenizer_is_compared(tmp_path, other_loaders):
    """For some classes it builds a pre-tokenizer of its own, and drops the file's."""
    tokenizer = splitting_otherwise(byte_level_tokenizer())
    report = checked(write_model(tmp_path, tokenizer))
    assert (report.findings, report.skipped) == ([], [])
    report = checked(write_model(tmp_path, tokenizer, tokenizer_class="GPT2Tokenizer"))
    assert found(report) == {"warning tokenizer-mismatch"}


def test_a_models_own_code_is_not_run(tmp_path, other_loaders):
    write_model(tmp_path, auto_map={"AutoTokenizer": ["own.Own", None]}, tokenizer_class="Own")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "own code" in checked(tmp_path).skipped[0].reason
    assert not (tmp_path / "ran").exists()


def test_an_exported_tokenizer_is_run(tmp_path, other_loaders):
    convert = pytest.importorskip("openvino_tokenizers").convert_tokenizer
    from openvino import save_model
    from transformers import AutoTokenizer

    def export(tokenizer):
        loaded = AutoTokenizer.from_pretrained(write_model(tmp_path / "source", tokenizer))
        save_model(convert(loaded), write_model(tmp_path / "ir") / "openvino_tokenizer.xml")
        return checked(tmp_path / "ir")

    assert export(byte_level_tokenizer()).findings == []
    assert "openvino_tokenizer.xml gives other ids" in finding(export(adding_bos()), "tokenizer-mismatch").message


@pytest.mark.parametrize("path", ["~no-such-user/a", pytest.param("a" * 5000, id="long")])
@pytest.mark.parametrize("option", ["tokenizer", "chat_template"])
def test_a_path_that_cannot_be_looked_for_is_refused(tmp_path, option, path):
    with pytest.raises(TokenseamError, match=f"no {option.replace('_', ' ')} at"):
        open_checked_model(str(write_model(tmp_path)), **{option: path})
