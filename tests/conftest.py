"""Fixtures that several test folders share, and the selection of tests that tiers.py describes."""

import os
import shutil
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiers

TESTS = Path(__file__).resolve().parent

# Peers that the tests import directly must not report usage either.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


class SkipOnImport:
    """Skips the test or the test file that imports one of these modules, however deep in the product."""

    def __init__(self, modules):
        self.modules = modules

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, origin=__file__) if name in self.modules else None

    def create_module(self, spec):
        pytest.skip(f"needs {tiers.PEER_MODULES[spec.name]}: run scripts/test --all", allow_module_level=True)

    exec_module = create_module


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "core", "all"], default="all", help="see tests/tiers.py")


def pytest_configure(config):
    tier = config.getoption("tier")
    sys.meta_path.insert(0, SkipOnImport({name for name in tiers.PEER_MODULES if tier != "all" or not find_spec(name)}))
    if tier == "quick":
        os.environ["HF_HUB_OFFLINE"] = "1"
    if hasattr(config, "workerinput"):
        # torch's idle threads spin, which would take the other worker's core.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_ignore_collect(collection_path, config):
    """The quick tier does not even import the other files, since torch and lm-eval take seconds."""
    if config.getoption("tier") == "quick":
        quick = [TESTS / name for name in tiers.QUICK]
        if not any(collection_path.is_relative_to(each) or each.is_relative_to(collection_path) for each in quick):
            return True
    return None


def pytest_collection_modifyitems(config, items):
    tier = config.getoption("tier")
    lacks_ray = tier != "all" or not find_spec("ray")
    kept, dropped = [], []
    for item in items:
        if lacks_ray and _is_named(item, tiers.NEED_RAY):
            item.add_marker(pytest.mark.skip("needs Ray: run scripts/test --all"))
        (kept if _is_in_tier(item, tier) else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def _file(item):
    return item.path.relative_to(TESTS).as_posix()


def _is_named(item, table):
    return item.name.startswith(tuple(table.get(_file(item), ())))


def _is_in_tier(item, tier):
    if tier == "all":
        return True
    if tier == "quick" and (tiers.REAL_FILE_FIXTURES & set(item.fixturenames) or _is_named(item, tiers.NOT_QUICK)):
        return False
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return not _is_named(item, tiers.ONLY_WITH_ALL) and all(
        params[name] in values
        for key, variants in tiers.FEWER_VARIANTS.items()
        if f"{_file(item)}::{item.name}".startswith(key)
        for name, values in variants.items()
        if name in params
    )


@pytest.fixture(scope="session", autouse=True)
def _own_cache(request, tmp_path_factory):
    """A new folder for each run. Parallel workers share it, so that each kernel is compiled once."""
    own = tmp_path_factory.getbasetemp()
    os.environ["TOKENSEAM_CACHE"] = str((own.parent if hasattr(request.config, "workerinput") else own) / "tokenseam")


@pytest.fixture(scope="session")
def shared():
    """The folder of real vocabularies, templates and data sets beside the checkout."""
    folder = TESTS.parents[1] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the real vocabularies and data sets in ../shared")
    return folder


@pytest.fixture(scope="session")
def smollm():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium or Chrome on the PATH, and scripts/test --all")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
