import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from byte_model import BOS
from gguf_models import byte_metadata, sentencepiece_metadata, write_gguf, write_gguf_model
from planted import CHATML, WRONG_EOS, write_model
from serving import serve_pipeline
from tiny_model import write_tiny_llama

from tokenseam.audit.report import all_codes
from tokenseam.checkpoint.files import Checkpoint, find_checkpoint
from tokenseam.pipeline import load_pipeline


@pytest.fixture(autouse=True)
def _base_install(monkeypatch):
    monkeypatch.setattr("tokenseam.audit.model.loaders.find_spec", lambda name: None)


@pytest.mark.parametrize(
    ("changes", "statuses"),
    [({}, (0, 0)), ({"chat_template": None}, (0, 0)), ({"add_bos_token": True}, (0, 1)), (WRONG_EOS, (1, 1))],
    ids=["nothing", "note", "warning", "error"],
)
def test_the_exit_status_without_and_with_strict(command, tmp_path, changes, statuses):
    model = write_model(tmp_path / "model", **changes)
    assert (command("check", model).status, command("check", model, "--strict").status) == statuses


def test_a_finding_shows_its_tokens_side_by_side(command, tmp_path):
    out = command("check", write_model(tmp_path / "model", **WRONG_EOS)).out
    assert out.startswith("error: eos-end-of-turn\n")
    assert "  expected  0 '<|endoftext|>'  2 '<|im_end|>'\n  actual    0 '<|endoftext|>'\n" in out
    assert "skipped     tokenizer-mismatch (AutoTokenizer): transformers is not installed\n" in out
    assert out.endswith("1 error, 0 warnings, 0 notes, 1 probe skipped\n")


def test_json(command, tmp_path):
    report = json.loads(command("check", write_model(tmp_path / "model", **WRONG_EOS), "--json").out)
    (finding,) = report["findings"]
    assert list(finding) == ["code", "severity", "message", "evidence", "fix"]
    assert finding["evidence"]["actual"] == {"token_ids": [0], "tokens": ["<|endoftext|>"]}
    assert [list(each) for each in report["skipped"]] == [["code", "probe", "reason"]]
    assert "pair-split" in report["passed"]


def test_a_skipped_code_neither_fails_nor_passes(command, tmp_path):
    model = write_model(tmp_path / "model", **WRONG_EOS)
    status, out, _ = command("check", model, "--skip", "eos-end-of-turn", "--json")
    assert (status, "eos-end-of-turn" in json.loads(out)["passed"], "left out by --skip" in out) == (0, False, True)
    assert command("check", model, "--skip", "eos").refused("choose from against-chat")


def test_fix_shows_the_diff_and_its_folder_passes(command, tmp_path):
    model, new = write_model(tmp_path / "model", **WRONG_EOS), tmp_path / "new"
    status, out, _ = command("check", model, "--fix", new)
    assert (status, '-  "eos_token_id": 0,\n' in out, "mended      eos-end-of-turn\n" in out) == (1, True, True)
    assert command("check", new, "--strict", "--against", model).status == 0
    assert command("check", model, "--fix", new).refused("exists already")
    assert command("check", model, "--fix", model / "new").refused("inside the model")
    assert command("check", model, "--fix", new / "config.json" / "below").refused("give --fix another folder")
    assert json.loads(command("check", model, "--fix", tmp_path / "more", "--json").out)["fixed"]["left"] == []


def test_our_own_server_with_a_real_runtime_has_no_fault(command, tmp_path):
    model = write_tiny_llama(write_model(tmp_path / "model"), 384)
    with serve_pipeline(load_pipeline(model, dtype="float32")) as served:
        status, out, _ = command("check", model, "--server", served.url, "--strict", "--json")
    assert (status, {"server-prompt", "server-eos", "server-control-text"} <= set(json.loads(out)["passed"])) == (
        0,
        True,
    )


def test_a_models_text_cannot_drive_the_terminal(command, tmp_path):
    out = command("check", write_model(tmp_path / "model", chat_template="{{ raise_exception('\x1b[2J') }}")).out
    assert ("\x1b" in out, "\\x1b[2J" in out) == (False, True)


@pytest.mark.parametrize("name", ["config", "generation_config", "tokenizer_config", "tokenizer"])
def test_broken_json_is_refused(command, tmp_path, name):
    (write_model(tmp_path / "model") / f"{name}.json").write_text('{"a": ')
    assert command("check", tmp_path / "model").refused(f"{name}.json")


def test_a_gguf_file_that_is_cut_short_is_refused(command, byte_model, tmp_path):
    whole = write_gguf_model(byte_model, tmp_path / "whole.gguf")
    assert command("check", whole, "--against", byte_model).status == 0
    for size in (1000, whole.stat().st_size - 1000):
        (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:size])
        assert command("check", tmp_path / "cut.gguf").refused("not a whole GGUF file")


def test_fix_writes_a_modelfile_for_a_gguf_file(command, byte_model, tmp_path):
    gguf = write_gguf_model(byte_model, tmp_path / "b.gguf", {"tokenizer.ggml.eos_token_id": BOS})
    fixed = json.loads(command("check", gguf, "--fix", tmp_path / "new", "--json").out)["fixed"]
    assert ("eos-end-of-turn" in fixed["mended"], '+PARAMETER stop "<|end|>"' in fixed["diff"]) == (True, True)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["Modelfile"]

    bare = write_gguf_model(byte_model, tmp_path / "bare.gguf", {"tokenizer.chat_template": None})
    assert command("check", bare, "--fix", tmp_path / "none").refused("cannot write a Modelfile")
    assert not (tmp_path / "none").exists()
    assert command("check", bare, "--tokenizer", byte_model, "--fix", tmp_path / "both").status == 0
    assert "<|assistant|>" in (tmp_path / "both/Modelfile").read_text()
    assert (tmp_path / "both/chat_template.jinja").exists()


@pytest.mark.parametrize("borrows", [False, True], ids=["alone", "with the source as --tokenizer"])
def test_a_gguf_file_that_cannot_encode_is_compared_by_its_own_files(
    command, byte_model, tmp_path, monkeypatch, borrows
):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    metadata = byte_metadata(byte_model) | {"tokenizer.ggml.pre": "new"}
    accepted = ["--skip=bos-doubled", "--skip=ban-special-tokens", "--skip=template-format"]

    def check(changes, *options):
        gguf = write_gguf(tmp_path / "model.gguf", metadata | changes)
        borrowed = ["--tokenizer", byte_model] * borrows
        status, out, _ = command("check", gguf, "--against", byte_model, "--json", *accepted, *borrowed, *options)
        report = json.loads(out)
        assert not {"against-chat", "against-ids"} & set(report["passed"])
        return status, [each["code"] for each in report["findings"] if "against" in each["code"]], report["unchecked"]

    unchecked = ["against-chat", "against-ids", "against-special-ids"]
    assert check({}) == (0, [], unchecked)
    assert check({}, "--strict") == (1, [], unchecked)
    assert check({}, "--strict", *(f"--skip={code}" for code in unchecked)) == (0, [], [])
    assert check({"tokenizer.chat_template": "Hm." + metadata["tokenizer.chat_template"]})[:2] == (1, ["against-chat"])
    assert check({"tokenizer.ggml.tokens": ["zz", *metadata["tokenizer.ggml.tokens"][1:]]})[1] == ["against-vocabulary"]


def test_a_source_is_not_compared_with_itself(command, tmp_path):
    source = write_model(tmp_path / "source")
    model = write_model(tmp_path / "model", chat_template="Hm." + CHATML)
    assert "error: against-chat" in command("check", model, "--against", source, "--tokenizer", source).out
    (model / "tokenizer.json").unlink()
    assert command("check", model, "--against", source, "--tokenizer", source).refused("leave --against out")


def test_a_missing_shard_is_refused(command, byte_model, tmp_path):
    write_gguf_model(byte_model, tmp_path / "b.gguf", split_max_tensors=12)
    (tmp_path / "b-00002-of-00002.gguf").unlink()
    assert command("check", tmp_path / "b-00001-of-00002.gguf").refused("has no b-00002-of-00002.gguf")


def test_fix_is_offered_only_where_it_works(command, tmp_path):
    template = {"tokenizer.chat_template": "{% for m in messages %}{{ m.content }}<end>{% endfor %}"}
    gguf = write_gguf(tmp_path / "a.gguf", sentencepiece_metadata({"<end>": 3}, eos_token_id=2) | template)
    for model, is_offered in ((gguf, False), (write_model(tmp_path / "model", **WRONG_EOS), True)):
        out = " ".join(command("check", model).out.split())
        assert (": eos-end-of-turn" in out, "--fix does this" in out) == (True, is_offered)


def test_no_weights_are_fetched(command, tmp_path, monkeypatch):
    local, fetched = find_checkpoint(write_model(tmp_path / "model")), []

    files = local.files | {"model.safetensors", "q4.gguf"}
    hub = Checkpoint("a/b", files, lambda file: fetched.append(file) or local.locate(file), "0" * 40)
    monkeypatch.setattr("tokenseam.audit.checked_model.open_model", lambda *_: hub)
    assert command("check", "a/b", "--fix", tmp_path / "new").status == 0
    assert set(fetched) == local.files


def test_wrong_calls(command, byte_model):
    assert command("check", byte_model, "--server-model", "a").refused("add --server")
    assert command("check", byte_model, "--server", "localhost").refused("http://host:8000")
    assert command("check", byte_model, "--against", "./nowhere").refused("no model at")


def test_the_base_install_imports_no_runtime(byte_model):
    script = (
        "import atexit, sys; sys.modules['transformers'] = None; atexit.register(lambda: print(*sys.modules)); "
        "from tokenseam.cli import main; main()"
    )
    done = subprocess.run([sys.executable, "-c", script, "check", byte_model], capture_output=True, text=True)
    assert (done.returncode, "transformers is not installed" in done.stdout) == (0, True)
    assert not {"llvmlite", "openvino", "torch", "httpx", "fastapi", "gguf"} & set(done.stdout.splitlines()[-1].split())


def test_the_manual_has_every_code_and_no_other():
    pages = [(Path(__file__).parents[2] / "docs" / name).read_text() for name in ("check.md", "training.md")]
    tables = "".join(page.partition("\n## Codes\n")[2].partition("\n## ")[0] for page in pages)
    assert sorted(re.findall(r"^\| `([a-z-]+)` \|", tables, re.MULTILINE)) == all_codes()
