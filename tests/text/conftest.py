import pytest
from vocabularies import cached_codec


@pytest.fixture(scope="session")
def real(shared):
    """Loads one of the real model folders."""
    return lambda name, *options, **named: cached_codec(shared / "tokenizers" / name, *options, **named)
