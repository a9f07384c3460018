"""Loading and running a model leaves the user's process as it was."""

import functools
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from byte_model import write_byte_model
from gguf_models import write_gguf_model

from tokenseam import LLM, SamplingParams
from tokenseam.patching import patched_attributes, patched_environment, restored_environment

SETTINGS = ("OPENVINO_TELEMETRY_OPTOUT", "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "USE_HUB_KERNELS")
# Telemetry is noted in place of being sent. It would be, in a process that has not opted out and has a user's consent.
LOAD = """
import json, logging, os, sys
import openvino_telemetry

events = []
def note(self, *_, **__):
    events.append(self.opted_out_by_env())
for name in ("init", "send_event", "start_session", "end_session"):
    setattr(openvino_telemetry.Telemetry, name, note)

logging.disable(logging.DEBUG)
before = dict(os.environ)
from tokenseam import LLM, SamplingParams

llm = LLM(sys.argv[1], sys.argv[2], threads=1, cache_size=0.01)
llm.generate("Hi", SamplingParams(max_tokens=2))
changed = sorted({name for name, _ in before.items() ^ dict(os.environ).items()})
print(json.dumps({"changed": changed, "disabled": logging.root.manager.disable, "opted_out": events}))
"""


@pytest.mark.parametrize("backend", ["native", "openvino", "torch", "llamacpp"])
def test_loading_changes_neither_the_environment_nor_logging(backend, tmp_path):
    if backend == "torch" and not find_spec("transformers"):
        pytest.skip("needs the torch extra")
    model = write_byte_model(tmp_path / "model")
    if backend == "llamacpp":
        pytest.importorskip("llama_cpp")
        model = write_gguf_model(model, tmp_path / "model.gguf")
    environment = {name: value for name, value in os.environ.items() if name not in SETTINGS}
    command = [sys.executable, "-c", LOAD, model, backend]
    state = json.loads(subprocess.check_output(command, env=environment))
    assert (state["changed"], state["disabled"]) == ([], 10)
    assert all(state["opted_out"])
    assert state["opted_out"] or backend != "openvino"


def test_blocks_that_overlap_leave_the_users_value(monkeypatch):
    monkeypatch.setenv("TOKENSEAM_TEST", "user")
    first, second = (patched_environment({"TOKENSEAM_TEST": "ours"}) for _ in range(2))
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert os.environ["TOKENSEAM_TEST"] == "ours"
    second.__exit__(None, None, None)
    assert os.environ["TOKENSEAM_TEST"] == "user"


def test_a_block_that_fails_is_undone_too(monkeypatch):
    monkeypatch.setenv("TOKENSEAM_KEPT", "user")
    before, owner = dict(os.environ), SimpleNamespace(value=1)
    with pytest.raises(KeyError), restored_environment(), patched_attributes(owner, value=2):
        os.environ.update(TOKENSEAM_KEPT="library", TOKENSEAM_ADDED="library")
        raise KeyError(owner.value)
    assert (dict(os.environ), owner.value) == (before, 1)


@pytest.mark.parametrize(("given", "expected"), [(None, "0"), ("1", "1")])
def test_hub_kernels_are_off_in_loading_and_running_unless_the_user_allows_them(given, expected, tmp_path, monkeypatch):
    model_class = pytest.importorskip("transformers").LlamaForCausalLM
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    if given:
        monkeypatch.setenv("USE_HUB_KERNELS", given)
    seen, forward = [], model_class.forward

    @functools.wraps(forward)
    def noting(*arguments, **options):
        seen.append(os.environ.get("USE_HUB_KERNELS"))
        return forward(*arguments, **options)

    monkeypatch.setattr(model_class, "forward", noting)
    llm = LLM(write_byte_model(tmp_path, experts_implementation="eager"), "torch", "float32", cache_size=0.01)
    while_loading = len(seen)
    llm.generate("Hi", SamplingParams(max_tokens=1))
    assert 0 < while_loading < len(seen)
    assert set(seen) == {expected}
    assert os.environ.get("USE_HUB_KERNELS") == given
