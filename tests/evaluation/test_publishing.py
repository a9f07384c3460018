from functools import partial

import pytest

from tokenseam.evaluation.publishing import public_names, without_paths


@pytest.fixture
def home(tmp_path, monkeypatch):
    (work := tmp_path / "user name" / "work").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(work.parent))
    monkeypatch.chdir(work)
    return work.parent


def test_paths_are_cut_and_other_text_is_kept(home):
    given = {
        "files": [f"{home}/my data/*.json", "../work/a.csv", "~/b.csv", home, "/Users/someone/c.yaml"],
        "function": partial(open, f"{home}/d.txt", f"{home}/work/e.txt"),
        "server": "http://name:secret@127.0.0.1:8000",
    }
    assert without_paths(given) == {
        "files": ["*.json", "a.csv", "b.csv", "~", "c.yaml"],
        "function": "functools.partial(<built-in function open>, '~/d.txt', './e.txt')",
        "server": "http://127.0.0.1:8000",
    }
    kept = ["/no_think", "~5 words", "data/a.csv", "owner/name", "/ is a slash/or not/", "", "a\0b", 3, None]
    assert without_paths(kept) == kept


def test_models_keep_as_much_of_their_paths_as_tells_them_apart(home):
    models = [
        f"{home}/a/final",
        f"{home}/b/final/",
        f"{home}/q4.gguf",
        f"{home}/q4.gguf",
        "owner/name",
        f"{home}/final",
    ]
    assert public_names(models) == ["a/final", "b/final", "q4.gguf", "q4.gguf", "owner/name", "~/final"]
