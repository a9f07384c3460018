import json
from pathlib import Path

import lm_eval.tasks
import pytest
from byte_model import write_quiz
from lm_eval.tasks import TaskManager

from tokenseam import TokenseamError
from tokenseam.evaluation.tasks import load_tasks


@pytest.mark.parametrize(
    ("overrides", "shots", "cause"),
    [
        ({"dataset_path": "example/absent"}, None, "example/absent is not in"),
        ({"test_split": "absent"}, None, "cannot load"),
        ({"unsafe_code": True}, None, "runs code"),
        ({}, 4, "3 examples to draw from, not 4"),
        ({}, -1, "num_fewshot"),
    ],
)
def test_a_task_that_cannot_run_is_refused(tmp_path, overrides, shots, cause):
    with pytest.raises(TokenseamError, match=cause):
        load_tasks([str(write_quiz(tmp_path, **overrides))], shots, tmp_path)


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(TokenseamError, match="not a folder"):
        load_tasks(["arc_easy"], data=tmp_path / "absent")


@pytest.fixture
def own_tasks(monkeypatch, tmp_path):
    """lm-eval's own tasks become ARC and the quiz, which are quick to index."""
    folders = [Path(lm_eval.tasks.__file__).with_name("arc"), write_quiz(tmp_path / "own").parent]
    monkeypatch.setattr(
        "tokenseam.evaluation.tasks.TaskManager",
        lambda include_defaults: TaskManager(include_path=folders if include_defaults else [], include_defaults=False),
    )
    return folders[1]


def test_a_groups_file_may_list_lm_evals_own_tasks(own_tasks, tmp_path, capsys):
    (group := tmp_path / "mine.yaml").write_text(json.dumps({"group": "mine", "task": ["quiz"]}))
    assert load_tasks([str(group)], data=own_tasks)["group_map"] == {"mine": ["quiz"]}
    assert "Generating" not in capsys.readouterr().err


def test_a_file_that_is_named_like_a_task_does_not_hide_it(own_tasks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("quiz").touch()  # As `--tasks quiz > quiz` does.
    assert list(load_tasks(["quiz"], data=own_tasks)["tasks"]) == ["quiz"]


def test_a_misspelled_task_gets_a_suggestion(own_tasks):
    with pytest.raises(TokenseamError, match="did you mean arc_easy"):
        load_tasks(["ARC-Easy"])
