import json
import logging
from typing import NamedTuple

import pytest
from byte_model import write_byte_model

from tokenseam.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def refused(self, cause):
        """Whether this is exit status 2 with one line that names the cause."""
        return (self.status, self.out, self.err.count("\n")) == (2, "", 1) and cause in self.err


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("byte-model"), max_position_embeddings=32768)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process."""
    logger = logging.getLogger("tokenseam")
    for name in ("handlers", "propagate", "level"):  # `main` takes the logger over.
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as file, pytest.raises(SystemExit) as ended:
            monkeypatch.setattr("sys.stdin", file)
            main([str(argument) for argument in arguments])
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def results(command):
    """Runs `eval`, and gives its JSON."""

    def run(*arguments):
        status, out, err = command("eval", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


def samples_in(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
