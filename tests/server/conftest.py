"""Two real servers for the whole folder: one over a random model, one over a model that writes what it is told."""

import warnings

import pytest
from byte_model import SIZE, write_byte_model
from fakes import random_model
from serving import Script, fake_pipeline, serve_pipeline

from tokenseam import Codec


@pytest.fixture(autouse=True)
def _quiet_about_completions():
    """The client calls /v1/completions deprecated, and lm-eval needs it."""
    warnings.filterwarnings("ignore", "^deprecated$", DeprecationWarning)


@pytest.fixture(scope="session")
def byte_folder(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def byte_codec(byte_folder):
    return Codec.load(byte_folder)


@pytest.fixture(scope="session")
def random_server(byte_codec):
    with serve_pipeline(fake_pipeline(byte_codec, random_model(SIZE))) as served:
        yield served


@pytest.fixture(scope="session")
def scripted_server(byte_codec):
    script = Script(byte_codec)
    with serve_pipeline(fake_pipeline(byte_codec, script)) as served:
        yield served, script


@pytest.fixture
def client(random_server):
    return random_server.openai


@pytest.fixture
def saying(scripted_server):
    """Gives the client of a model that writes this text after `cue`."""
    served, script = scripted_server

    def say(text, cue="<|assistant|>"):
        script.text, script.cue = text, cue
        return served.openai

    return say
