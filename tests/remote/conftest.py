import shutil

import pytest
from byte_model import SIZE, write_byte_model
from fakes import fake_llm, random_model
from remote.stand_in import StandIn

from tokenseam import LLM, Codec
from tokenseam.remote import transport


@pytest.fixture(autouse=True)
def _short_pauses_and_no_key(monkeypatch):
    monkeypatch.setattr(transport, "FIRST_PAUSE_SECONDS", 0.002)
    monkeypatch.delenv(transport.KEY_VARIABLE, raising=False)


@pytest.fixture(scope="session")
def whole_model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="session")
def text_files(whole_model, tmp_path_factory):
    """The model without its weights."""
    return shutil.copytree(
        whole_model, tmp_path_factory.mktemp("text") / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )


@pytest.fixture(scope="session")
def codec(text_files):
    return Codec.load(text_files)


@pytest.fixture
def start(codec):
    started = []

    def start(logits_of=None, codec=codec, **options):
        started.append(StandIn(codec, logits_of or random_model(SIZE), **options))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def server(start):
    return start()


@pytest.fixture
def local(codec):
    """The stand-in's model on the local engine."""
    return fake_llm(codec, random_model(SIZE), window=127)


@pytest.fixture
def connect(text_files):
    """Afterwards, the engine must hold no work."""
    opened = []

    def connect(*servers, model=text_files, **options):
        opened.append(LLM(model, ",".join(server.url for server in servers), **options))
        for server in servers:
            server.bodies.clear()
        return opened[-1]

    yield connect
    for llm in opened:
        llm._pipeline.engine.check_integrity()
        assert not llm._pipeline.engine.busy
