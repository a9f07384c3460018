"""Comparing what users make of a model with the original: GGUF files, IRs, adapters, and exports that are broken."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from byte_model import write_byte_model, write_quiz
from gguf_models import write_gguf_model
from ir_model import export_ir
from safetensors.numpy import load_file, save_file

EXAMPLE = Path(__file__).parents[2] / "examples" / "questions.csv"
SHORT = ["--questions", EXAMPLE, "--limit", 2]


@pytest.fixture
def original(tmp_path):
    return write_byte_model(tmp_path / "original")


def scale_weights(folder, factor, name="model.norm.weight"):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: tensors[name] * factor}, folder / "model.safetensors")


def as_gguf(original, path):
    return [write_gguf_model(original, path.with_suffix(".gguf")), "--backend", "llamacpp"]


def as_ir(original, path):
    export_ir(shutil.copytree(original, path, dirs_exist_ok=True))
    return [path]


def as_adapter(original, path):
    """One that changes nothing. It is written once, so that only its base changes."""
    if not path.exists():
        path.mkdir()
        config = {"peft_type": "LORA", "base_model_name_or_path": str(original), "r": 1, "lora_alpha": 1}
        (path / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["q_proj"]}))
        module = "model.layers.0.self_attn.q_proj"
        rows, columns = load_file(original / "model.safetensors")[f"{module}.weight"].shape
        shapes = {"A": (1, columns), "B": (rows, 1)}
        tensors = {f"base_model.model.{module}.lora_{k}.weight": np.zeros(v, np.float32) for k, v in shapes.items()}
        save_file(tensors, path / "adapter_model.safetensors")
    return [path]


@pytest.mark.parametrize("export", [as_gguf, as_ir, as_adapter])
def test_an_export_equals_its_original_and_is_run_again_when_that_changes(command, original, tmp_path, export):
    def reused(model):
        options = ["--against", original, "--dtype", "float32", "--output", tmp_path / "out", "--json"]
        status, out, err = command("eval", *model, *SHORT, *options, "--fail-on-drop", 0)
        assert status == 0, err
        (comparison,) = json.loads(out)["comparisons"]
        assert (comparison["same_vocabulary"], comparison["requests_with_other_ids"]) == (True, 0)
        assert comparison["changes"][0]["logprob_gap"] < 0.002
        return [run["requests"]["questions"]["reused"] for run in json.loads(out)["runs"]]

    model = export(original, tmp_path / "export")
    assert [reused(model), reused(model)] == [[0, 0], [8, 8]]
    scale_weights(original, 2)
    assert reused(export(original, tmp_path / "export")) == [0, 0]


@pytest.mark.parametrize("name", ["generate", "tokens", "check", "eval"])
def test_an_adapter_whose_base_has_moved(command, original, tmp_path, name):
    (adapter,), moved = as_adapter(original, tmp_path / "adapter"), original.rename(tmp_path / "moved")
    rest = {"generate": ["Hi", "--max-tokens", 1], "eval": [*SHORT, "--against", moved, "--output", tmp_path / "out"]}
    assert command(name, adapter, *rest.get(name, [])).refused("with --base")
    status, _, err = command(name, adapter, *rest.get(name, []), "--base", moved)
    assert status == 0, err
    if name == "eval":
        runs = json.loads((tmp_path / "out/results.json").read_text())["runs"]
        assert [run["config"].get("base") for run in runs] == [None, moved.name]
        assert ">base<" in (tmp_path / "out/report.html").read_text()


def test_a_baseline_that_needs_another_backend_names_its_own_option(command, original, tmp_path):
    file = write_gguf_model(original, tmp_path / "model.gguf")
    status, _, err = command("eval", original, "--against", file, "--backend", "openvino", *SHORT)
    assert status == 2
    assert err.endswith("use --against-backend native\n")


def test_a_model_that_computes_nan_gets_no_score(command, original, tmp_path):
    broken = shutil.copytree(original, tmp_path / "broken")
    scale_weights(broken, np.nan)
    for _ in range(2):  # Nor does it get one from what the first run kept.
        status, out, err = command(
            "eval", broken, "--against", original, *SHORT, "--fail-on-drop", 0.01, "--output", tmp_path / "out"
        )
        assert (status, out) == (2, "")
        assert f"{broken} gives a log-probability that is not a number" in err


def test_no_answer_is_reused_after_an_upgrade_or_with_other_special_tokens(command, original, tmp_path, monkeypatch):
    def reused(*options):
        _, out, _ = command("eval", original, *SHORT, "--output", tmp_path / "out", "--json", *options)
        return json.loads(out)["requests"]["questions"]["reused"]

    other = shutil.copytree(original, tmp_path / "other")
    assert [reused(), reused("--tokenizer", other)] == [0, 8]
    # Which tokens are special decides a generation's text, and no id shows it.
    vocabulary = json.loads((other / "tokenizer.json").read_text())
    next(token for token in vocabulary["added_tokens"] if token["content"] == "<|user|>")["special"] = False
    (other / "tokenizer.json").write_text(json.dumps(vocabulary))
    assert reused("--tokenizer", other) == 0

    monkeypatch.setattr(
        "tokenseam.evaluation.execution.work.version", lambda name: version(name) + "1" * (name != "tokenseam")
    )
    assert reused() == 0


def test_the_gate_knows_which_way_is_better_in_a_group_of_groups(command, original, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenseam.evaluation.execution.request_runner.auto_encoder", lambda codec: None)
    monkeypatch.setattr("tokenseam.evaluation.suites.task_loading.cached_index", lambda folder: {})
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"}
    write_quiz(tmp_path, doc_to_choice=None, metric_list=[{"metric": "bits_per_byte"}], **rolling)
    for group, member in (("outer", "inner"), ("inner", "quiz")):
        config = {"group": group, "task": [member], "aggregate_metric_list": [{"metric": "bits_per_byte"}]}
        (tmp_path / f"{group}.yaml").write_text(json.dumps(config))
    worse = shutil.copytree(original, tmp_path / "worse")
    scale_weights(worse, 3)
    options = ["--tasks", "outer", "--include-path", tmp_path, "--data", tmp_path, "--fail-on-drop", 0.01]
    assert command("eval", worse, "--against", original, *options).status == 1
    status, out, err = command("eval", original, "--against", worse, *options)
    assert status == 0, err
    assert "outer bits_per_byte (lower is better)" in out
