"""What a release stored stays usable. Its samples in `released/` are as users have them, so they are never edited."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from byte_model import write_byte_model
from cli.conftest import command  # noqa: F401
from stored_formats import COMMANDS, MODEL, QUESTIONS, RUN, STDIN, TASKS, write_inputs

from tokenseam.evaluation.execution.answer_store import weights_stamp

RELEASED = Path(__file__).parent / "released" / "0.1.0"
NOTICE = "auto leaves that out"


@pytest.fixture
def run(command, tmp_path, monkeypatch):  # noqa: F811
    """Runs a command among the samples' inputs, and gives its JSON and its notices."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(write_inputs(tmp_path)))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("tokenseam.evaluation.execution.auto_tokenizer.find_spec", lambda name: None)
    monkeypatch.setattr("tokenseam.runtimes.backends._torch_has_cuda", lambda: False)

    def run(*arguments):
        _, out, err = command(*arguments, stdin=STDIN)
        assert out, err
        return json.loads(out), err

    return run


@pytest.fixture
def released_results(run, monkeypatch):
    """Those of the released output folder, which is put in place, with the version of OpenVINO that it had."""
    shutil.copytree(RELEASED / "output", "output")
    results = json.loads(Path("output/results.json").read_text())
    then = results["config"]["backend_versions"]
    monkeypatch.setattr("tokenseam.evaluation.execution.work.version", lambda name: then.get(name) or version(name))
    return results


def fields(value, path=""):
    """The path and the type of every value. A list's items share one path, and a null may become anything."""
    if isinstance(value, dict):
        inside = [fields(item, f"{path}.{key}") for key, item in value.items()]
    else:
        inside = [fields(item, f"{path}[]") for item in value] if isinstance(value, list) else []
    kind = float if type(value) is int else type(value)
    return {path}.union([] if value is None else [f"{path}: {kind.__name__}"], *inside)


def lost(then, now):
    """The packages in `backend_versions` depend on the backend, and the count by AutoTokenizer is turned off here."""
    missing = fields(then) - fields(now)
    return {each for each in missing if "backend_versions." not in each and "auto_tokenizer: " not in each}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_prints_every_field_that_it_did(run, name):
    assert lost(json.loads((RELEASED / f"{name}.json").read_text()), run(*COMMANDS[name])[0]) == set()


@pytest.mark.parametrize("file", ["results.json", "samples.jsonl"])
def test_an_output_folder_has_every_field_that_it_did(run, file):
    run(*COMMANDS["eval"])
    read = lines if file.endswith(".jsonl") else lambda path: json.loads(path.read_text())
    assert lost(read(RELEASED / "output" / file), read(Path("output", file))) == set()


def test_a_released_folder_resumes_with_the_same_command(run, released_results):
    for _ in range(2):
        results, notices = run(*COMMANDS["eval"])
        assert (results["config"]["backend"], notices.count(NOTICE)) == ("openvino", 1)
        reused = {task: counts["reused"] for task, counts in results["requests"].items()}
        # An answer's key holds tokenseam's version, so a new version number shows here.
        assert reused == {"questions": 2, "quiz": 3, "riddle": 1}
    assert results["results"] == released_results["results"]
    assert results["config"]["template_date"] == released_results["config"]["template_date"]
    samples = lines(Path("output/samples.jsonl"))
    # That release stored no reason, so it is worked out from the ids.
    assert samples[-1].pop("finish_reasons") == ["length"]
    assert samples == lines(RELEASED / "output" / "samples.jsonl")


def test_a_released_folder_is_a_baseline(run):
    printed, _ = run("eval", MODEL, *QUESTIONS, *TASKS, *RUN, "--against", RELEASED / "output", "--output", "output")
    assert [each["label"] for each in printed["runs"]] == ["openvino float32 (earlier run)", "native float32"]
    (comparison,) = printed["comparisons"]
    assert (comparison["requests"], comparison["requests_with_other_ids"]) == (6, 0)
    *scored, generated = comparison["changes"]
    assert all(0 < change["logprob_gap"] < 0.002 for change in scored)
    assert (generated["changed_outputs"], {each["verdict"] for each in comparison["changes"]}) == (0, {"identical"})


def test_a_released_folder_takes_more_work_and_native_by_name(run, released_results):
    def asked(*options):
        results, notices = run("eval", MODEL, "--questions", "questions.csv", *RUN, "--output", "output", *options)
        return results["config"]["backend"], results["requests"]["questions"]["reused"], NOTICE in notices

    assert asked() == ("openvino", 2, True)
    assert asked("--backend", "native") == ("native", 0, False)
    assert asked() == ("openvino", 4, True)


@pytest.mark.parametrize("package", ["llvmlite", "tokenseam"])
def test_a_new_folder_resumes_on_native_until_its_kernels_may_have_changed(run, monkeypatch, package):
    def asked():
        results, notices = run("eval", MODEL, *QUESTIONS, *RUN, "--output", "output")
        assert (results["config"]["backend"], NOTICE in notices) == ("native", False)
        return results["requests"]["questions"]["reused"]

    assert [asked(), asked()] == [0, 2]
    monkeypatch.setattr(
        "tokenseam.evaluation.execution.work.version", lambda name: version(name) + "1" * (name == package)
    )
    assert asked() == 0


def test_a_model_on_disk_has_the_stamp_that_it_had(tmp_path):
    files = [(path.resolve(), path.stat()) for path in sorted(write_byte_model(tmp_path).iterdir())]
    expected = [[str(path), each.st_size, each.st_mtime_ns, each.st_ctime_ns] for path, each in files]
    assert weights_stamp(str(tmp_path), None) == expected
