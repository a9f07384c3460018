"""Real servers for the whole folder: over a random model, and over models that write what they are told."""

import warnings

import pytest
from byte_model import SIZE, write_byte_model
from fakes import random_model
from server.tool_model import TEMPLATE, ToolModel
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


@pytest.fixture(scope="session")
def tool_server(tmp_path_factory):
    codec = Codec.load(write_byte_model(tmp_path_factory.mktemp("tool_model"), TEMPLATE))
    model = ToolModel(codec)
    with serve_pipeline(fake_pipeline(codec, model, window=4096)) as served:
        yield served, model


@pytest.fixture
def model(tool_server):
    """The model behind `served`, which can reason and call tools."""
    return tool_server[1]


@pytest.fixture
def served(tool_server):
    return tool_server[0]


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
