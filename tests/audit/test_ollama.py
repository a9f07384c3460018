"""Each fault of a Modelfile gives its finding and no other, in a stand-in for Ollama and in a real one."""

import json
import re

import pytest
from byte_model import BOS, TEMPLATE, write_byte_model
from gguf_models import byte_metadata, write_gguf_model
from ollama_server import DEFAULT_CONTEXT
from planted import found

from tokenseam.audit.checked_model import open_checked_model
from tokenseam.audit.modelfile.chat_format import learn_format
from tokenseam.audit.modelfile.go_template import go_template
from tokenseam.audit.modelfile.writing import modelfile
from tokenseam.audit.probes import Skip
from tokenseam.audit.report import CheckReport, run_probes
from tokenseam.audit.server.client import CHAT, CheckedServer, open_server

WINDOW = 1024
# The file's EOS is not its end of turn, which llama.cpp does not know by its spelling either.
DONE = "<|done|>"
WITH_BOS = TEMPLATE.replace("<|end|>", DONE)
HEALTHY = {"template": WITH_BOS.replace("{{ bos_token }}", ""), "stops": [DONE], "num_ctx": WINDOW, "system": None}
# Ollama has these with any Modelfile: forged markers, wrapped completions, max_tokens 0, and a cut at the window.
ALWAYS = {"error server-control-text", "warning server-prompt", "warning server-stop"}
CUT = "note server-truncation"
PLANTED = {
    "nothing": ({}, {CUT}),
    "a system message of its own": ({"system": "Be kind."}, {CUT}),
    "another template": ({"template": HEALTHY["template"].replace(DONE, f"{DONE} ")}, {"error server-prompt", CUT}),
    "BOS in the template too": ({"template": WITH_BOS}, {"error server-prompt", CUT}),
    "no stop for the end of turn": ({"stops": ["<|user|>"]}, {"error server-eos", CUT}),
    "a stop in ordinary text": ({"stops": [DONE, "return"]}, {"error server-stop", CUT}),
    "a short num_ctx": ({"num_ctx": 512}, {"warning server-truncation"}),
    "the default context": ({"num_ctx": None}, {"error server-truncation"}),
}


def write_file(folder, end=DONE, **metadata):
    source = write_byte_model(folder / "source", TEMPLATE.replace("<|end|>", end), max_position_embeddings=WINDOW)
    tokens = [*byte_metadata(source)["tokenizer.ggml.tokens"][:-1], end]
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": BOS}
    return write_gguf_model(source, folder / "model.gguf", changes | metadata)


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return write_file(tmp_path_factory.mktemp("model"))


def with_template(gguf, folder, template):
    (folder / "given.jinja").write_text(template)
    return open_checked_model(str(gguf), chat_template=str(folder / "given.jinja"))


class StandIn:
    """Answers as Ollama 0.24 does. `writes` is what its model says, or None where its engine stops by itself."""

    def __init__(self, model, stops, num_ctx, system, writes="zzz", eos=BOS, shows_prompts=True):
        self.model, self.system, self.writes, self.shows_prompts = model, system, writes, shows_prompts
        self.window = num_ctx or DEFAULT_CONTEXT
        lines = [f"stop    {json.dumps(stop)}" for stop in stops] + [f"num_ctx {num_ctx}"] * bool(num_ctx)
        ids = {"tokenizer.ggml.bos_token_id": BOS, "tokenizer.ggml.eos_token_id": eos}
        metadata = {"general.architecture": "llama", "llama.context_length": WINDOW, **ids}
        self.settings = {
            "/v1/models": {"data": [{"id": "m:latest", "owned_by": "library"}]},
            "/api/version": {"version": "0.24.0"},
            "/api/show": {"model_info": metadata, "parameters": "\n".join(lines), "system": system},
            "/api/ps": {"models": [{"name": "m:latest", "context_length": self.window}]},
        }

    def ask(self, path, body=None):
        if path in self.settings:
            return [self.settings[path]]
        if path == "/api/generate":
            ids = self.model.encode(body["prompt"])
            text = "" if body["options"].get("stop") else self.writes
            answer = {"response": text or "", "done_reason": "length" if text else "stop"}
            return [answer | {"context": ids if self.shows_prompts else None, "prompt_eval_count": len(ids) + 1}]
        if path != CHAT and not isinstance(body.get("prompt"), str):
            raise Skip("no such request")
        messages = body.get("messages") or [{"role": "user", "content": body["prompt"]}]
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        if any(each["role"] == "tool" for each in messages):
            messages = messages[:1]
        while len(ids := self.model.encode(text := self.model.render(messages))) > self.window:
            messages = messages[1:]
        if body.get("_debug_render_only") and self.shows_prompts:
            return [{"_debug_info": {"rendered_template": text}}]
        return [{"choices": [{"text": "z"}], "usage": {"prompt_tokens": len(ids) + 1, "completion_tokens": 1}}]


@pytest.fixture
def stand_in(gguf, tmp_path, monkeypatch):
    def probed(file=gguf, **changes):
        settings = HEALTHY | changes
        fake = StandIn(with_template(file, tmp_path, settings.pop("template")), **settings)
        monkeypatch.setattr(CheckedServer, "ask", staticmethod(fake.ask))
        return run_probes(CheckReport(), "server", CheckedServer(None, "", open_checked_model(str(file)), "m"))

    return probed


def probed_for_real(ollama, gguf, folder, text):
    ollama.create("planted", folder / "Modelfile", text)
    with open_server(ollama.url, open_checked_model(str(gguf)), "planted") as server:
        return run_probes(CheckReport(), "server", server)


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(stand_in, name):
    changes, codes = PLANTED[name]
    report = stand_in(**changes)
    assert (found(report), report.unchecked) == (ALWAYS | codes, set())


@pytest.mark.parametrize("name", PLANTED)
def test_a_real_ollama_has_the_planted_fault(ollama, gguf, tmp_path, name):
    changes, codes = PLANTED[name]
    template, stops, num_ctx, system = (HEALTHY | changes).values()
    lines = [f"FROM {gguf}", f'TEMPLATE """{go_template(learn_format(with_template(gguf, tmp_path, template)))}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    lines += [f"PARAMETER num_ctx {num_ctx}"] * bool(num_ctx) + [f"SYSTEM {system}"] * bool(system)
    report = probed_for_real(ollama, gguf, tmp_path, "\n".join(lines))
    assert (found(report), report.unchecked) == (ALWAYS | codes, set())


def test_a_real_ollama_is_mended_by_the_modelfile(ollama, gguf, tmp_path):
    errors = {"error server-prompt", "error server-eos", "error server-truncation"}
    assert found(probed_for_real(ollama, gguf, tmp_path, f"FROM {gguf}")) >= errors
    assert found(probed_for_real(ollama, gguf, tmp_path, modelfile(open_checked_model(str(gguf))))) == ALWAYS | {CUT}


def test_a_real_ollamas_own_messages_are_no_fault(ollama, gguf, tmp_path):
    text = modelfile(open_checked_model(str(gguf))) + "MESSAGE user a\nMESSAGE assistant b"
    assert found(probed_for_real(ollama, gguf, tmp_path, text)) == ALWAYS | {CUT}


def test_a_doubled_bos_is_named(stand_in):
    assert (
        "one BOS more"
        in next(each for each in stand_in(template=WITH_BOS).findings if "chat template (" in each.message).message
    )


def test_another_models_stop_is_named(stand_in):
    def named(stops):
        return re.findall("Ollama stops on (.*?),", " ".join(each.message for each in stand_in(stops=stops).findings))

    assert (named([DONE, "<|user|>"]), named([DONE, "<|eot_id|>"])) == ([], ["'<|eot_id|>'"])


def test_an_end_of_sequence_that_is_text(stand_in):
    assert any("ordinary text" in each.message for each in stand_in(eos=2).findings)


def test_an_end_of_turn_that_the_engine_may_know_is_tried_on_the_model(stand_in, tmp_path):
    file = write_file(tmp_path, "<|im_end|>")
    settings = {"file": file, "template": HEALTHY["template"].replace(DONE, "<|im_end|>"), "stops": []}
    assert "server-eos" in stand_in(**settings, writes=None).passed
    assert "error server-eos" in found(stand_in(**settings, writes="<|im_end|>a"))
    undecided = stand_in(**settings)
    assert ("server-eos" in undecided.passed, "error server-eos" in found(undecided)) == (False, False)


def test_an_ollama_that_shows_no_prompts_is_compared_by_counts(stand_in):
    assert found(stand_in(shows_prompts=False)) == ALWAYS | {CUT}
    assert "error server-prompt" in found(stand_in(shows_prompts=False, template=WITH_BOS))
