"""`--fix`: the new folder passes, the source is untouched, and transformers agrees."""

import json
import shutil
from functools import partial

import pytest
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
    found,
    splitting_otherwise,
    write_model,
)
from vocabularies import byte_level_tokenizer, user

from tokenseam import Codec, TokenseamError
from tokenseam.audit.checked_model import open_checked_model
from tokenseam.audit.corpus import ANSWERED
from tokenseam.audit.fixing import write_fixed
from tokenseam.audit.report import CheckReport, run_probes

MENDABLE = {
    "eos-end-of-turn": WRONG_EOS,
    "eos-conflict": {"generation_config": {"eos_token_id": TEXT_END}},
    "eos-missing": {"eos_token": "</s>"},
    "bos-doubled": {"chat_template": "{{ bos_token * 2 }}" + CHATML + "\n"},
    "bos-missing": {"tokenizer": adding_bos()},
    "template-missing": ROLE_IDS | {"chat_template": None},
    "template-format": ROLE_IDS,
    "template-error": ROLE_IDS | {"chat_template": "{% if"},
    "template-generation-prompt": {"chat_template": TURNS},
}


def fixed(model, folder, eos_token=None, **options):
    opened = open_checked_model(str(model), eos_token=eos_token, **options)
    return write_fixed(opened, run_probes(CheckReport(), "model", opened), folder, eos_token, set())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("code", MENDABLE)
def test_a_fault_is_mended_in_the_new_folder_only(tmp_path, code):
    model = write_model(tmp_path / "model", **MENDABLE[code])
    before, result = contents(model), fixed(model, tmp_path / "new")
    report = checked(tmp_path / "new")
    assert (code in report.passed, report.fails(strict=False), result.mended) == (True, False, [code])
    assert result.left == sorted({each.code for each in report.findings})
    assert "\n+" in result.diff
    assert contents(model) == before


def test_transformers_reads_what_is_written(tmp_path, other_loaders):
    from transformers import AutoTokenizer, GenerationConfig

    for code, changes in MENDABLE.items():
        fixed(write_model(tmp_path / code, **changes), new := tmp_path / f"new-{code}")
        codec, tokenizer = Codec.load(new), AutoTokenizer.from_pretrained(new)
        ids = tokenizer.apply_chat_template(user("the fox"), add_generation_prompt=True)["input_ids"]
        assert ids == codec.encode_chat(user("the fox"))
        assert set(GenerationConfig.from_pretrained(new).eos_token_id) == codec.stop_token_ids


def test_the_mended_templates_write_what_the_healthy_one_does(tmp_path):
    healthy = Codec.load(write_model(tmp_path / "healthy")).encode_chat(user("hi"))
    for code, start in {"template-generation-prompt": [], "bos-doubled": [TEXT_END], "bos-missing": [TEXT_END]}.items():
        fixed(write_model(tmp_path / code, **MENDABLE[code]), tmp_path / f"new-{code}")
        assert Codec.load(tmp_path / f"new-{code}").encode_chat(user("hi")) == start + healthy


def test_a_template_that_never_stops_gets_a_stop_token_after_each_answer(tmp_path, other_loaders):
    from transformers import AutoTokenizer

    assert fixed(write_model(tmp_path / "model", chat_template=ALPACA), tmp_path / "new").mended == ["eos-end-of-turn"]
    text = AutoTokenizer.from_pretrained(tmp_path / "new").apply_chat_template(ANSWERED, tokenize=False)
    assert text == "### user:\nHi\n\n### assistant:\nHello!<|im_end|>\n\n"
    assert Codec.load(tmp_path / "new").render_chat(ANSWERED, add_generation_prompt=False) == text


def test_auto_tokenizer_is_made_to_read_the_file(tmp_path, other_loaders):
    from transformers import AutoTokenizer

    model = write_model(
        tmp_path / "model", splitting_otherwise(byte_level_tokenizer()), tokenizer_class="GPT2Tokenizer"
    )
    result = fixed(model, tmp_path / "new")
    assert (result.mended, result.left) == (["tokenizer-mismatch"], [])
    before, after = (AutoTokenizer.from_pretrained(each).encode("the") for each in (model, tmp_path / "new"))
    assert before != after == Codec.load(model).encode("the")

    (model / "added_tokens.json").write_text('{"<|lost|>": 5}')
    result = fixed(model, tmp_path / "partly")
    assert (result.mended, result.left) == ([], ["tokenizer-mismatch"])


def test_only_the_change_shows_and_all_else_is_kept(tmp_path):
    model = write_model(tmp_path / "model", **WRONG_EOS | {"generation_config": {"eos_token_id": 0, "top_k": 7}})
    diff = fixed(model, tmp_path / "new").diff
    assert "tokenizer_config" not in diff
    written = json.loads((tmp_path / "new/generation_config.json").read_text())
    assert written == {"eos_token_id": [END, TEXT_END], "pad_token_id": END, "top_k": 7}
    assert (tmp_path / "new/chat_template.jinja").read_text() == CHATML


def test_a_given_template_and_eos_are_written_down(tmp_path):
    bare = {"config": {"eos_token_id": None}, "generation_config": {"eos_token_id": None}}
    model = write_model(tmp_path / "model", **bare, eos_token=None, chat_template=None)
    assert fixed(model, tmp_path / "first").left == ["eos-missing"]
    fixed(model, tmp_path / "new", ["<|endoftext|>"], chat_template="chatml")
    assert checked(tmp_path / "new").findings == []
    assert Codec.load(tmp_path / "new").stop_token_ids == {TEXT_END, END}


def test_what_cannot_be_mended_holds_up_nothing_else(tmp_path):
    model = write_model(tmp_path / "model", adding_bos(), bos_token="<|im_start|>")
    (model / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    result = fixed(model, tmp_path / "new")
    assert (result.mended, "eos-missing" in result.left) == (["bos-missing"], True)
    assert Codec.load(tmp_path / "new").encode_chat(user("hi"))[:2] == [TEXT_END, START]


def test_named_templates_are_kept(tmp_path):
    named = [{"name": "default", "template": TURNS}, {"name": "rag", "template": "rag" + CHATML}]
    fixed(write_model(tmp_path / "model", chat_template=named), tmp_path / "new")
    assert checked(tmp_path / "new").findings == []
    assert Codec.load(tmp_path / "new", "rag").render_chat(user("hi")).startswith("rag")


def test_the_mend_holds_once_it_is_copied_over_templates_in_files(tmp_path, other_loaders):
    from transformers import AutoTokenizer

    model = write_model(tmp_path / "model", chat_template=None)
    (model / "chat_template.jinja").write_text(TURNS)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/rag.jinja").write_text("rag" + CHATML)
    assert "rag" not in fixed(model, tmp_path / "new").diff
    for folder in (tmp_path / "new", shutil.copytree(tmp_path / "new", model, dirs_exist_ok=True)):
        assert checked(folder).findings == []
        render = partial(AutoTokenizer.from_pretrained(folder).apply_chat_template, user("hi"), tokenize=False)
        assert render(add_generation_prompt=True).endswith("assistant\n")
        assert render(chat_template="rag").startswith("rag")


def test_a_template_that_cannot_be_read_is_not_called_mended(tmp_path):
    (write_model(tmp_path / "model") / "chat_template.jinja").write_text(CHATML, "utf-16")
    result = fixed(tmp_path / "model", tmp_path / "new")
    assert (result.mended, result.left) == ([], ["template-error"])


def test_a_templates_name_is_no_path(tmp_path):
    named = [{"name": name, "template": CHATML} for name in ("default", "../../outside")]
    with pytest.raises(TokenseamError, match="rename it"):
        fixed(write_model(tmp_path / "model", chat_template=named), tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("phi-3-mini", "eos-end-of-turn"),
        ("yi-6b-chat", "eos-conflict"),
        ("qwen-7b-chat", "eos-missing"),
        ("baichuan2-13b-chat", "template-missing"),
    ],
)
def test_real_models(shared, tmp_path, name, code):
    model = shared / "tokenizers" / name
    assert fixed(model, tmp_path).mended == [code]
    assert not any(each.startswith("error") or each.endswith(code) for each in found(checked(tmp_path)))
    assert Codec.load(tmp_path).stop_token_ids == Codec.load(model).stop_token_ids
