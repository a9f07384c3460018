import importlib
from pathlib import Path

import pytest
from byte_model import SIZE, write_byte_model
from fakes import fake_llm, random_model

from tokenseam import Codec


@pytest.fixture(autouse=True)
def _no_auto_tokenizer(monkeypatch):
    """It takes another process seconds for each vocabulary. The test of its count undoes this."""
    monkeypatch.setattr("tokenseam.evaluation.execution.auto_tokenizer.find_spec", lambda name: None)


@pytest.fixture(scope="session")
def byte_folder(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("byte-model"))


@pytest.fixture
def llm(byte_folder):
    return fake_llm(Codec.load(byte_folder), random_model(SIZE), window=16)


@pytest.fixture(scope="session")
def example():
    return Path(__file__).parents[2] / "examples" / "questions.csv"


@pytest.fixture(scope="session")
def benchmark_module():
    def load(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
            return importlib.import_module(name)

    return load
