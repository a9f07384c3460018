import pytest
from ollama_server import running_ollama


@pytest.fixture(autouse=True)
def _base_install(request, monkeypatch):
    """Other engines' tokenizers take seconds to load, so only the tests that ask for them get them."""
    if "other_loaders" not in request.fixturenames:
        monkeypatch.setattr("tokenseam.audit.model.loaders.find_spec", lambda name: None)


@pytest.fixture
def other_loaders():
    pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    with running_ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running
