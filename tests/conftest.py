"""Fixtures that several test folders share."""

import os
from pathlib import Path

import pytest

# Peers that the tests import directly must not report usage either.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["TOKENSEAM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The folder of real vocabularies, templates and data sets beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the real vocabularies and data sets in ../shared")
    return folder


@pytest.fixture(scope="session")
def smollm():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
