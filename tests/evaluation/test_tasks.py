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


def test_a_misspelled_task_gets_a_suggestion(monkeypatch):
    only_arc = TaskManager(include_path=Path(lm_eval.tasks.__file__).with_name("arc"), include_defaults=False)
    monkeypatch.setattr("tokenseam.evaluation.tasks.TaskManager", lambda **_: only_arc)
    with pytest.raises(TokenseamError, match="did you mean arc_easy"):
        load_tasks(["ARC-Easy"])
