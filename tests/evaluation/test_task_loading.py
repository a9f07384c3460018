import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from byte_model import write_quiz
from lm_eval.tasks._index import Entry, Kind, TaskIndex

from tokenseam import TokenseamError
from tokenseam.evaluation.settings import EvalSettings, Seeds, read_seeds
from tokenseam.evaluation.suites.lm_eval_internals import cached_index, read_keywords
from tokenseam.evaluation.suites.task_loading import load_tasks


@pytest.mark.parametrize(
    ("overrides", "shots", "cause"),
    [
        ({"dataset_path": "example/absent"}, None, "example/absent is not in"),
        ({"test_split": "absent"}, None, "cannot load"),
        ({"unsafe_code": True}, None, "runs code"),
        ({"output_type": "generate_until", "generation_kwargs": {"typical_p": 0.5}}, None, "quiz: .* typical_p"),
        ({}, 4, "3 examples to draw from, not 4"),
        ({}, -1, "num_fewshot"),
    ],
)
def test_a_task_that_cannot_run_is_refused(tmp_path, overrides, shots, cause):
    with pytest.raises(TokenseamError, match=cause):
        load_tasks([str(write_quiz(tmp_path, **overrides))], EvalSettings(num_fewshot=shots, data=tmp_path))


YAML_FAULTS = {
    "line 3, column 1": "task: quiz\nmetric_list:\n\t- metric: acc\n",
    "names no task": "task:\ndataset_path: example/quiz\n",
    "num_fewshot is '1'": 'task: quiz\nnum_fewshot: "1"\n',
}


@pytest.mark.parametrize("cause", YAML_FAULTS)
def test_a_fault_in_a_tasks_file_is_named(tmp_path, cause):
    (tmp_path / "task.yaml").write_text(YAML_FAULTS[cause])
    with pytest.raises(TokenseamError, match=f"^[^\n]*{cause}[^\n]*$"):
        load_tasks([str(tmp_path / "task.yaml")], EvalSettings(data=tmp_path))


@pytest.mark.parametrize(("text", "cause"), [('{"answer": 0,}\n', "JSON parse error"), ("", "a file is empty")])
def test_a_fault_in_a_data_file_is_named(tmp_path, text, cause):
    task = write_quiz(tmp_path)
    for file in (tmp_path / "example" / "quiz").iterdir():
        file.write_text(text)
    with pytest.raises(TokenseamError, match=cause):
        load_tasks([str(task)], EvalSettings(data=tmp_path))


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(TokenseamError, match="not a folder"):
        load_tasks(["arc_easy"], EvalSettings(data=tmp_path / "absent"))


@pytest.fixture
def own_tasks(monkeypatch, tmp_path):
    """lm-eval's own tasks become the quiz, which is quick to index."""
    folder = write_quiz(tmp_path / "own").parent
    monkeypatch.setattr("tokenseam.evaluation.suites.task_loading.OWN_TASKS", folder)
    monkeypatch.setenv("TOKENSEAM_CACHE", str(tmp_path / "cache"))
    return folder


def test_a_groups_file_may_list_lm_evals_own_tasks(own_tasks, tmp_path, capsys):
    (group := tmp_path / "mine.yaml").write_text(json.dumps({"group": "mine", "task": ["quiz"]}))
    assert load_tasks([str(group)], EvalSettings(data=own_tasks))["group_map"] == {"mine": ["quiz"]}
    assert "Generating" not in capsys.readouterr().err


def test_a_file_that_is_named_like_a_task_does_not_hide_it(own_tasks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("quiz").touch()  # As `--tasks quiz > quiz` does.
    assert list(load_tasks(["quiz"], EvalSettings(data=own_tasks))["tasks"]) == ["quiz"]


def test_a_misspelled_task_gets_a_suggestion(own_tasks):
    with pytest.raises(TokenseamError, match="did you mean quiz"):
        load_tasks(["Quizz"], EvalSettings())


def test_the_index_is_lm_evals_and_is_built_again_only_when_a_file_changes(own_tasks):
    (own_tasks / "all.yaml").write_text(json.dumps({"group": "all", "task": ["quiz"]}))
    write_quiz(own_tasks, tag="small")
    expected = {name: replace(entry, cfg=None) for name, entry in TaskIndex.build([own_tasks]).items()}
    assert cached_index(own_tasks) == expected
    with patch.object(TaskIndex, "build", side_effect=AssertionError):
        assert cached_index(own_tasks) == expected
    write_quiz(own_tasks, task="renamed")
    assert set(cached_index(own_tasks)) == {"all", "renamed"}


def test_an_index_of_version_1_is_read_and_no_other_version_finds_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENSEAM_CACHE", str(tmp_path))
    (tasks := tmp_path / "tasks").mkdir()
    (tmp_path / "task-indexes").mkdir()
    name = "6b86b273ff34fce19d6b804eff5a3f5747ada4eaa22f1d49c01e52ddb7875b4b.json"
    (tmp_path / "task-indexes" / name).write_text('[["quiz", "TASK", "quiz.yaml", ["small"]]]')
    assert cached_index(tasks) == {"quiz": Entry("quiz", Kind.TASK, Path("quiz.yaml"), tags={"small"})}
    monkeypatch.setattr("tokenseam.evaluation.suites.lm_eval_internals._VERSION", 2)
    assert cached_index(tasks) == {}


def test_a_cache_that_cannot_be_written_costs_a_warning(own_tasks, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert list(cached_index(own_tasks)) == ["quiz"]
    assert "cannot write" in caplog.text


def test_an_included_task_takes_the_place_of_lm_evals_and_that_is_said(own_tasks, tmp_path, caplog):
    folder = write_quiz(tmp_path / "mine", description="Mine. ").parent
    loaded = load_tasks(["qu*"], EvalSettings(data=own_tasks, include_paths=[folder]))
    assert loaded["tasks"]["quiz"].config.description == "Mine. "
    assert "takes the place of lm-eval's own quiz" in caplog.text


def test_an_included_file_that_cannot_be_read_is_named(own_tasks, tmp_path, caplog):
    (folder := tmp_path / "mine").mkdir()
    (folder / "quiz.yaml").write_text("task: quiz\n\tdescription: Mine.\n")
    (folder / "template.yaml").write_text("test_split: test\n")
    load_tasks(["quiz"], EvalSettings(data=own_tasks, include_paths=[folder]))
    (notice,) = [message for message in caplog.messages if "left out" in message]
    assert "quiz.yaml" in notice
    assert "line 2" in notice


def test_unsafe_code_loads_once_it_is_confirmed(tmp_path):
    task = str(write_quiz(tmp_path, unsafe_code=True))
    assert list(load_tasks([task], EvalSettings(data=tmp_path, confirm_run_unsafe_code=True))["tasks"]) == ["quiz"]


def test_keywords_are_read_as_lm_eval_reads_them():
    texts = ['temperature=0.5,until=["a,b","c"]', '{"do_sample": true}']
    assert read_keywords("--gen-kwargs", texts) == {"temperature": 0.5, "until": ["a,b", "c"], "do_sample": True}
    for wrong in ("temperature", "{'a': 1}", "[" * 100_000):
        with pytest.raises(TokenseamError, match="cannot read --gen-kwargs"):
            read_keywords("--gen-kwargs", [wrong])


def test_seeds_are_read_as_lm_eval_reads_them():
    assert [read_seeds(text) for text in ("7", "1,2,3", "0,1234,1234,1234")] == [(7,) * 4, (1, 2, 3, 1234), Seeds()]
    assert read_seeds("1,None,2,3") != read_seeds("1,None,2,3")
    for wrong in ("", "1,2", "-1", "4294967296", "one"):
        with pytest.raises(TokenseamError, match="is no seed"):
            read_seeds(wrong)


def quiz_in_csv(folder, text):
    task = write_quiz(folder, doc_to_choice="{{[A, B]}}", training_split=None)
    for file in (folder / "example" / "quiz").iterdir():
        file.unlink()
    (folder / "example" / "quiz" / "test.csv").write_text(text, encoding="utf-8-sig")
    return list(load_tasks([str(task)], EvalSettings(data=folder))["tasks"]["quiz"].eval_docs)


@pytest.mark.parametrize(("separator", "title"), [(",", ""), (";", ""), ("\t", ""), (";", "Our quiz, week 1;;;\n")])
def test_a_data_set_in_csv_is_read_with_any_separator(tmp_path, separator, title, caplog):
    text = 'question;A;B;answer\n"Ice, once warm, is";wet;None;0\nBees make;silk;honey;1\n'
    assert quiz_in_csv(tmp_path, title + text.replace(";", separator)) == [
        {"question": "Ice, once warm, is", "A": "wet", "B": "None", "answer": 0},
        {"question": "Bees make", "A": "silk", "B": "honey", "answer": 1},
    ]
    assert "empty cell" not in caplog.text


def test_an_empty_cell_of_a_data_set_is_named(tmp_path, caplog):
    quiz_in_csv(tmp_path, "question,A,B,answer\nIce is,wet,dry,0\n,silk,honey,1\n")
    assert "example/quiz has an empty cell under 'question' in 1 of its test rows, first in row 2" in caplog.text
