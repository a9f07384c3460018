"""Our own server passes every probe. Behind a proxy that plants one fault, it fails the probe for that fault."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from planted import END, found, write_model
from serving import fake_pipeline, serve_pipeline
from vocabularies import GPT2, cached_codec

from tokenseam import Codec, TokenseamError
from tokenseam.audit.checked_model import open_checked_model
from tokenseam.audit.probes import Abort
from tokenseam.audit.report import CheckReport, probes_of, run_probes
from tokenseam.audit.server.client import CHAT, CheckedServer, open_server
from tokenseam.remote.transport import KEY_VARIABLE
from tokenseam.remote.wire import COMPLETIONS

MOST_REQUESTS = 100
CODES = sorted({each.code for each in probes_of("server")})


def copying_model(codec):
    """It goes on as it did after the longest match of its last ids, and else would start a character."""
    table = codec.table.token_bytes
    leaning = np.array([data >= b"\xe0" for data in table], np.float32)

    def logits_of(ids):
        logits, text = leaning.copy(), "".join(map(chr, ids))
        for length in (4, 3, 2, 1):
            if (at := text.rfind(text[-length:], 0, -1)) >= 0 and len(text) > length:
                logits[ids[at + length]] += 10
                break
        return logits

    return logits_of


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def served(model):
    codec = Codec.load(model)
    with serve_pipeline(fake_pipeline(codec, copying_model(codec), window=512)) as served:
        yield served


class Exchange:
    """One request to the proxy. An answer is a status and an object, or a list of them for a stream."""

    def __init__(self, served, codec, path, body):
        self.served, self.codec, self.path, self.body = served, codec, path, body

    def forward(self, path=None, **changes):
        body = self.body | changes
        response = self.served.http.request("POST" if body else "GET", path or self.path, json=body or None)
        if body.get("stream") and response.is_success:
            return 200, [json.loads(line[5:]) for line in response.text.split("\n") if line.startswith("data: {")]
        return response.status_code, response.json()

    def as_completion(self, ids):
        return self.forward(COMPLETIONS, messages=None, prompt=ids, logprobs=None)


@contextmanager
def proxy(served, model, fault):
    """`fault` answers an exchange, or returns None to leave it to the server."""
    codec, requests = Codec.load(model), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            requests.append(body)
            exchange = Exchange(served, codec, self.path, body)
            status, answer = fault(exchange) or exchange.forward()
            self.send_response(status)
            self.end_headers()
            is_stream = isinstance(answer, list)
            text = "".join(f"data: {json.dumps(each)}\n\n" for each in answer) if is_stream else json.dumps(answer)
            self.wfile.write(text.encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
    assert len(requests) <= MOST_REQUESTS
    assert all(each.get("max_tokens", 0) <= 16 for each in requests)


def probed(url, model, only=None, name=None):
    with open_server(url, open_checked_model(str(model)), name) as server:
        return run_probes(CheckReport(), "server", server, skip=set(CODES) - {only} if only else ())


def ignoring(field, when=lambda body: True):
    return lambda it: it.forward(**{field: None}) if it.body.get(field) and when(it.body) else None


def editing(when, edit):
    def fault(it):
        if when(it):
            status, answer = it.forward()
            for event in answer if isinstance(answer, list) else [answer]:
                for choice in event.get("choices", ()):
                    edit(choice)
            return status, answer
        return None

    return fault


def under_beams(body):
    return body.get("use_beam_search")


def adds_bos_to_text(it):
    prompt = it.body.get("prompt")
    texts = [prompt] if isinstance(prompt, str) else [each for each in prompt or () if isinstance(each, str)]
    started = [f"<|endoftext|>{text}" for text in texts]
    return it.forward(prompt=started if len(started) > 1 else started[0]) if started else None


def adds_bos_to_ids(it):
    is_ids = isinstance(prompt := it.body.get("prompt"), list) and isinstance(prompt[0], int)
    return it.forward(prompt=[0, *prompt]) if is_ids else None


def squeezes_spaces(it):
    return it.forward(prompt=it.body["prompt"].replace("  1", " 1")) if isinstance(it.body.get("prompt"), str) else None


def has_another_template(it):
    return it.as_completion(it.codec.encode(it.body["messages"][-1]["content"])) if it.path == CHAT else None


def continues_the_assistant(it):
    is_trailing = it.path == CHAT and it.body["messages"][-1]["role"] == "assistant"
    return it.forward(continue_final_message=True) if is_trailing else None


def counts_one_prompt(it):
    is_batch = isinstance(prompt := it.body.get("prompt"), list) and isinstance(prompt[0], str)
    return it.forward(prompt=prompt[0]) if is_batch else None


def runs_past_the_turn(it):
    return it.forward(ignore_eos=True) if str(END) in it.body.get("logit_bias", ()) else None


def has_uneven_bans(it):
    words = it.body.get("bad_words", ())
    is_uneven = any(len(set(map(len, it.codec.bad_words_token_ids([word])))) > 1 for word in words)
    return it.forward(bad_words=None) if is_uneven and "logit_bias" in it.body else None


def leaves_stumps(it):
    if (words := it.body.get("bad_words")) and words[0].istitle():
        return it.forward(bad_words=None, max_tokens=len(it.codec.encode_literal(f" {words[0]}")) - 1)
    return None


def loses_held_text(it):
    if it.body.get("stream") and it.body.get("stop"):
        return 200, it.forward()[1][:-1]
    return None


def encodes_chats_whole(it):
    return it.as_completion(it.codec.encode(it.codec.render_chat(it.body["messages"]))) if it.path == CHAT else None


def cuts_prompts(it):
    return it.forward(prompt=it.body["prompt"][-200:]) if len(it.body.get("prompt", "")) > 2000 else None


def overwrite_names(choice):
    for name, top in zip(choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"], strict=True):
        top[name] = min(top.values())


def showing_counts_only(fault):
    def hidden(it):
        if it.path == "/tokenize":
            return 404, {}
        it.body.pop("return_token_ids", None)
        return fault(it)

    return hidden


def is_streamed(it):
    return it.body.get("stream")


FAULTS = {
    "BOS before text": (adds_bos_to_text, "error server-prompt"),
    "BOS before ids": (adds_bos_to_ids, "error server-prompt"),
    "other ids": (squeezes_spaces, "error server-prompt"),
    "another template": (has_another_template, "error server-prompt"),
    "a prefill": (continues_the_assistant, "warning server-prompt"),
    "a batch's usage": (counts_one_prompt, "note server-prompt"),
    "no stop at the end of turn": (runs_past_the_turn, "error server-eos"),
    "no bans": (ignoring("bad_words"), "error server-ban"),
    "bans by token count": (has_uneven_bans, "error server-ban"),
    "stumps": (leaves_stumps, "warning server-ban"),
    "no bans under beams": (ignoring("bad_words", under_beams), "error server-ban"),
    "no bias under beams": (ignoring("logit_bias", under_beams), "error server-ban"),
    "no stops under beams": (ignoring("stop", under_beams), "error server-stop"),
    "no stops in a stream": (ignoring("stop", lambda body: body.get("stream")), "error server-stop"),
    "a token for none": (
        lambda it: it.forward(max_tokens=1) if it.body.get("max_tokens") == 0 else None,
        "warning server-stop",
    ),
    "lost held text": (loses_held_text, "error server-stream"),
    "garbled characters": (
        editing(is_streamed, lambda choice: choice.update(text=choice["text"].encode("ascii", "replace").decode())),
        "error server-stream",
    ),
    "lost ids": (
        editing(is_streamed, lambda choice: choice.update(token_ids=choice["token_ids"][1:])),
        "warning server-stream",
    ),
    "no echo": (ignoring("echo"), "error server-logprobs"),
    "empty bytes": (
        editing(lambda it: it.path == CHAT, lambda choice: choice["logprobs"]["content"][0].update(bytes=[])),
        "error server-logprobs",
    ),
    "colliding names": (editing(lambda it: it.body.get("logprobs") == 20, overwrite_names), "error server-logprobs"),
    "control text": (encodes_chats_whole, "error server-control-text"),
    "cut prompts": (cuts_prompts, "error server-truncation"),
    "any id decodes": (
        lambda it: (200, {"prompt": ""}) if it.path == "/detokenize" and it.forward()[0] == 400 else None,
        "note server-truncation",
    ),
}


def test_our_own_server_passes_every_probe(served, model):
    with proxy(served, model, lambda it: None) as url:
        report = probed(url, model)
    assert (report.findings, report.skipped, report.passed) == ([], [], CODES)


def test_it_passes_by_counts_too(served, model):
    with proxy(served, model, showing_counts_only(lambda it: None)) as url:
        assert probed(url, model).passed == CODES


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(served, model, name):
    fault, expected = FAULTS[name]
    with proxy(served, model, fault) as url:
        assert found(probed(url, model, expected.split()[1])) == {expected}


def test_every_code_is_planted():
    assert sorted({expected.split()[1] for _, expected in FAULTS.values()}) == CODES


@pytest.mark.parametrize("name", ["BOS before text", "other ids", "another template", "control text"])
def test_it_is_found_by_counts_too(served, model, name):
    fault, expected = FAULTS[name]
    with proxy(served, model, showing_counts_only(fault)) as url:
        (first, *_) = probed(url, model, expected.split()[1]).findings
    assert (f"{first.severity} {first.code}", first.evidence.actual.split()[1][:5]) == (expected, "token")


def test_a_differing_text_is_cut_down_in_few_requests(served, model):
    with proxy(served, model, squeezes_spaces) as url:
        assert probed(url, model).findings[0].evidence.input == "'n  1'"


def test_a_silent_fallback_to_chatml(served, tmp_path):
    bare = write_model(tmp_path, chat_template=None)
    assert "ChatML" in probed(served.url, bare, "server-prompt").findings[0].message
    with proxy(served, bare, lambda it: (400, {}) if it.path == CHAT else None) as url:
        assert probed(url, bare, "server-prompt").findings == []


def test_a_server_that_hides_why_it_stopped_does_not_pass(served, model):
    def hides(it):
        if it.body.get("logit_bias"):
            return 200, {"choices": [each | {"finish_reason": None} for each in it.forward()[1]["choices"]]}
        return None

    with proxy(served, model, hides) as url:
        report = probed(url, model, "server-eos")
    assert (report.findings, report.passed) == ([], [])


def test_a_server_that_goes_down_over_a_marker_does_not_pass(served, model, monkeypatch):
    def prompt_ids(server, messages):
        if "<|im_end|>" in str(messages):
            raise Abort("it is down")
        return 9

    monkeypatch.setattr(CheckedServer, "prompt_ids", prompt_ids)
    with pytest.raises(Abort):
        probed(served.url, model, "server-control-text")


def test_a_hard_coded_eos():
    codec = cached_codec(GPT2)
    with serve_pipeline(fake_pipeline(codec, lambda ids: np.zeros(50257, np.float32))) as served:
        assert probed(served.url, GPT2, "server-eos").passed == ["server-eos"]
        with proxy(served, GPT2, lambda it: it.body and it.forward(ignore_eos=True, stop_token_ids=[2])) as url:
            runs_on, stops_short = probed(url, GPT2, "server-eos").findings
    assert "does not stop on 50256" in runs_on.message
    assert "stops on 2 '#'" in stops_short.message


def test_a_server_that_ignores_logit_bias_is_skipped_and_not_passed(served, model):
    with proxy(served, model, ignoring("logit_bias")) as url:
        report = probed(url, model, "server-eos")
    assert (report.findings, report.passed) == ([], [])
    assert any("ignores that field" in each.reason for each in report.skipped)


@pytest.mark.parametrize(
    "answer", [(200, {"choices": [{"text": 7, "token_ids": "a"}]}), (200, {}), (500, {}), (404, {})]
)
def test_nonsense_is_skipped_and_not_passed(served, model, answer):
    with proxy(served, model, lambda it: answer if it.body else None) as url:
        report = probed(url, model)
    assert (report.findings, report.passed) == ([], [])


def test_one_of_several_models_must_be_named(served, model):
    def listing(it):
        return (200, {"data": [{"id": "other"}, {"id": "fake"}]}) if it.path == "/v1/models" else None

    with proxy(served, model, listing) as url:
        with pytest.raises(TokenseamError, match="--server-model"):
            probed(url, model)
        assert probed(f"{url}/v1/", model, "server-eos", "fake").passed == ["server-eos"]


def test_what_is_no_server_is_refused(served, model):
    with (
        proxy(served, model, lambda it: (404, {})) as url,
        pytest.raises(TokenseamError, match=r"404.*OpenAI-compatible"),
    ):
        probed(url, model)
    with socket.socket() as idle:
        idle.bind(("127.0.0.1", 0))
        with pytest.raises(TokenseamError, match="cannot be reached"):
            probed(f"http://127.0.0.1:{idle.getsockname()[1]}", model)


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "http://user@127.0.0.1"])
def test_a_wrong_url_is_called_the_servers(model, url):
    with pytest.raises(TokenseamError, match=r"^a server's URL"):
        probed(url, model)


def test_the_window_of_a_model_with_an_image_encoder_is_found(served, tmp_path):
    def states_no_window(it):
        return (200, {"data": [{"id": it.forward()[1]["data"][0]["id"]}]}) if it.path == "/v1/models" else None

    model = write_model(tmp_path, config={"text_config": {"max_position_embeddings": 512}})
    with proxy(served, model, states_no_window) as url:
        assert probed(url, model, "server-truncation").passed == ["server-truncation"]


def test_the_key_is_sent_and_never_shown(served, model, monkeypatch):
    codec = Codec.load(model)
    with serve_pipeline(fake_pipeline(codec, copying_model(codec)), api_keys=("s3cret",)) as locked:
        with pytest.raises(TokenseamError, match=f"wants an API key: set {KEY_VARIABLE}"):
            probed(locked.url, model)
        monkeypatch.setenv(KEY_VARIABLE, "s3cret")
        assert probed(locked.url, model, "server-eos").passed == ["server-eos"]
    with proxy(served, model, lambda it: (400, {"error": "s3cret is odd"}) if it.body else None) as url:
        shown = json.dumps(probed(url, model).as_json())
    assert ("is odd" in shown, "s3cret" in shown) == (True, False)
