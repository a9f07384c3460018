import pytest


@pytest.fixture(autouse=True)
def _base_install(request, monkeypatch):
    """Other engines' tokenizers take seconds to load, so only the tests that ask for them get them."""
    if "other_loaders" not in request.fixturenames:
        monkeypatch.setattr("tokenseam.audit.model.loaders.find_spec", lambda name: None)


@pytest.fixture
def other_loaders():
    pytest.importorskip("transformers")
