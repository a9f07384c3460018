"""What is verified of a server before it is used, and what a URL and a key may look like."""

import gc
import logging
import socket
import threading
import traceback

import pytest
from byte_model import BOS, END, LO, SIZE
from fakes import random_model
from serving import wait_for

from tokenseam import LLM, Codec, SamplingParams, TokenseamError
from tokenseam.remote.transport import KEY_VARIABLE

SHORT = SamplingParams(temperature=0, max_tokens=3)
KEY = "sk-very-secret"


def without(name):
    return lambda event: event["choices"][0].pop(name, None)


@pytest.mark.parametrize(
    ("hook", "fault", "cause"),
    [
        ("tamper_body", lambda body: body.update(prompt=[BOS, *body["prompt"]]), "adds to a prompt of ids"),
        ("tamper_event", lambda event: event["usage"].update(prompt_tokens=4), "adds to a prompt of ids"),
        ("tamper_event", lambda event: event.pop("usage"), "does not say how many prompt ids"),
        ("tamper_event", without("token_ids"), "does not return generated ids"),
        ("tamper_event", lambda event: event["choices"][0]["token_ids"].pop(), "leaves out some of the ids"),
        ("tamper_event", lambda event: event["choices"][0].update(token_ids=[SIZE]), "outside the vocabulary"),
        ("tamper_event", lambda event: event.pop("choices"), "something other than a completion"),
        ("tamper_body", lambda body: body.pop("allowed_token_ids"), "ignores allowed_token_ids"),
        ("tamper_body", lambda body: body.pop("logit_bias"), "ignores logit_bias"),
        ("cards", [{"id": "served"}], "states no max_model_len"),
        ("cards", ["served"], "something other than a list of models"),
        ("size", END, "refused the request: an id is out of vocabulary"),
    ],
)
def test_a_server_that_cannot_be_driven_by_id_is_refused(server, connect, codec, hook, fault, cause):
    server.decode = codec.decode
    setattr(server, hook, fault)
    with pytest.raises(TokenseamError, match=f"^{server.url} .*{cause}"):
        connect(server)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({100: 101, 101: 100}, "id 100 is 'e' there and 'd' here"),
        ({LO: SIZE}, "id 256 is unknown there and 'lo' here"),
        ({END: BOS}, "id 261 is '<s>' there"),
    ],
)
def test_another_vocabulary_is_refused_with_the_first_id_that_differs(server, connect, changes, cause):
    decode = server.decode
    server.decode = lambda ids: decode([changes.get(token, token) for token in ids])
    with pytest.raises(TokenseamError, match=cause):
        connect(server)


def test_a_decoder_may_hide_special_tokens_and_move_spaces(server, connect, codec):
    server.decode = lambda ids: " ".join(codec.decode([token], True) for token in ids).strip()
    assert connect(server).generate("a", SHORT)


def test_a_real_vocabulary_passes_as_its_own_library_decodes_it(start, connect, smollm):
    from tokenizers import Tokenizer

    codec = Codec.load(smollm)
    tokenizer = Tokenizer.from_file(str(codec.files.model.path("tokenizer.json")))
    server = start(random_model(49_152), codec)
    server.decode = lambda ids: tokenizer.decode(ids, skip_special_tokens=False)
    assert connect(server, model=smollm).chat([{"role": "user", "content": "Hi"}], SHORT)
    with pytest.raises(TokenseamError, match="has another vocabulary"):
        connect(server)


def _after_the_mask(event):
    if logprobs := event["choices"][0].get("logprobs"):
        logprobs["token_logprobs"] = [0.0]


@pytest.mark.parametrize(
    ("hook", "fault", "cause"),
    [
        ("tamper_event", without("prompt_logprobs"), "does not return prompt log-probabilities"),
        ("tamper_event", without("logprobs"), "does not return a log-probability for each id"),
        ("tamper_body", lambda body: body.pop("return_tokens_as_token_ids"), "does not name log-probabilities by id"),
        ("tamper_event", _after_the_mask, "not the model's own"),
    ],
)
def test_a_server_without_sound_logprobs_generates_but_does_not_score(server, connect, hook, fault, cause):
    setattr(server, hook, fault)
    llm = connect(server)
    with pytest.raises(TokenseamError, match=cause):
        llm.score([("a", "b")])
    with pytest.raises(TokenseamError, match=cause):
        llm.generate("a", SamplingParams(logprobs=1))
    assert not server.bodies
    assert len(llm.generate("a", SHORT)[0].outputs[0].token_ids) == 3


def test_the_window_is_one_short_of_the_shortest(start, connect):
    servers = start(window=100), start(window=50)
    assert connect(*servers).max_model_len == 49
    assert connect(*servers, max_model_len=20).max_model_len == 20
    with pytest.raises(TokenseamError, match="give at most 49"):
        connect(*servers, max_model_len=50)


def test_one_of_several_models_must_be_named(server, connect, text_files):
    server.cards.append({"id": "adapter", "parent": "served", "max_model_len": None})
    with pytest.raises(TokenseamError, match=r"serves \['served', 'adapter'\].*backend_model"):
        connect(server)
    connect(server, backend_model="adapter").generate("a", SHORT)
    assert server.bodies[0]["model"] == "adapter"
    server.cards.append({"id": str(text_files), "max_model_len": 60})
    assert connect(server).max_model_len == 59


@pytest.mark.parametrize("form", ["{}/", "{}/v1", "{}/v1/", "{}/v1/completions", " {0}, {0}/v1 ,"])
def test_a_url_as_users_write_it(server, text_files, form):
    assert LLM(text_files, form.format(server.url)).backend == server.url


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("ftp://{}", "must be like http://host:8000"),
        ("http://", "must be like"),
        ("http://{0},{0}", "must be like"),
        ("http://127.0.0.1:port", "must be like"),
        ("http://127.0.0.1:99999", "must be like"),
        (f"http://me:{KEY}@{{}}", KEY_VARIABLE),
        (f"http://{{}}?key={KEY}", KEY_VARIABLE),
        ("http://{}/elsewhere", "answered 404 at /v1/models"),
    ],
)
def test_a_wrong_url(server, text_files, form, cause):
    with pytest.raises(TokenseamError, match=cause) as caught:
        LLM(text_files, form.format(server.url.removeprefix("http://")))
    assert KEY not in str(caught.value)


def test_an_address_where_nothing_listens(text_files):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        with pytest.raises(TokenseamError, match="cannot be reached"):
            LLM(text_files, f"http://127.0.0.1:{taken.getsockname()[1]}")


@pytest.mark.parametrize(
    "option",
    [{"dtype": "float32"}, {"threads": 2}, {"cache_size": 1}, {"draft_model": "x"}, {"prompt_lookup": True}],
    ids=str,
)
def test_a_local_option_is_refused_by_name(server, connect, option):
    with pytest.raises(TokenseamError, match=f"{next(iter(option))} cannot work with a remote backend"):
        connect(server, **option)


def test_a_remote_option_needs_a_url_and_a_sound_value(server, connect, text_files):
    with pytest.raises(TokenseamError, match="backend_timeout cannot work with a backend that is not a URL"):
        LLM(text_files, backend_timeout=1)
    with pytest.raises(TokenseamError, match="backend_timeout, in seconds, must be"):
        connect(server, backend_timeout=0)


def test_the_key_is_sent_and_never_shown(server, connect, monkeypatch, caplog):
    def refusal(call, *arguments):
        with pytest.raises(TokenseamError) as caught:
            call(*arguments)
        assert KEY not in "".join(traceback.format_exception(caught.value))
        return str(caught.value)

    caplog.set_level(logging.DEBUG)
    server.key = KEY
    assert "wants an API key" in refusal(connect, server)
    for wrong, cause in ((f"{KEY}-old", "refused the API key"), (f"{KEY}\nx", "no header"), (f"{KEY}é", "no header")):
        monkeypatch.setenv(KEY_VARIABLE, wrong)
        assert cause in refusal(connect, server)
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\r\n")
    llm = connect(server)
    assert llm.generate("a", SHORT)
    server.mishaps = [lambda handler, _: handler.answer(400, {"message": f"bad request from\n{KEY}"})]
    assert refusal(llm.generate, "a").endswith("bad request from [key]")
    assert caplog.text and KEY not in caplog.text


def test_neither_a_proxy_nor_a_redirect_is_followed(start, connect, monkeypatch):
    server, other = start(), start()
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, other.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    llm = connect(server)
    server.mishaps = [lambda handler, _: handler.answer(307, b"", {"location": f"{other.url}/v1/completions"})]
    with pytest.raises(ConnectionError, match="answered 307"):
        llm.generate("a", SHORT)
    assert not other.connections


def test_the_thread_ends_with_the_model(server, text_files):
    before = set(threading.enumerate())
    llm = LLM(text_files, server.url)
    llm.generate("a", SHORT)
    assert "tokenseam HTTP" in {thread.name for thread in set(threading.enumerate()) - before}
    del llm
    gc.collect()
    # The server's own threads end with their connections.
    wait_for(lambda: set(threading.enumerate()) <= before)
