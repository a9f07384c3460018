import io
import logging

from tokenseam.dataset.progress import with_progress
from tokenseam.dataset.rows import read_dataset


def test_a_warning_replaces_the_bar_on_a_terminal(tmp_path, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(logging.getLogger("tokenseam"), "handlers", [logging.StreamHandler(terminal)])
    (path := tmp_path / "set.csv").write_text("question,context,answer\nq,c,a\n")
    assert len(list(with_progress(read_dataset(path), path, "Checking"))) == 1
    *before, warning = terminal.getvalue().partition("\n")[0].split("\r")
    assert "Checking" in "".join(before)
    assert warning == f"{path}: these columns are not read: context"
