"""The routes besides generation, the API key and cross-origin calls."""

import pytest
from byte_model import ASSISTANT, BOS, END, LO, SIZE, TEMPLATE, USER
from fakes import random_model
from openai import AuthenticationError
from serving import fake_pipeline, serve_pipeline

ORIGIN = "http://localhost:3000"


@pytest.fixture(scope="module")
def locked(byte_codec):
    settings = {"api_keys": ["first", "second"], "allowed_origins": [ORIGIN], "model_names": ["owner/a", "b"]}
    with serve_pipeline(fake_pipeline(byte_codec, random_model(SIZE)), **settings) as served:
        yield served


def test_models(locked):
    client = locked.openai.with_options(api_key="first")
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("owner/a", 2048), ("b", 2048)]
    assert client.models.retrieve("owner/a").id == "owner/a"
    assert client.completions.create(model="b", prompt="a", max_tokens=1).model == "b"


def test_tokenize_and_detokenize(random_server):
    post = random_server.http.post
    assert post("/tokenize", json={"prompt": "lo"}).json() == {
        "count": 2,
        "max_model_len": 2048,
        "tokens": [BOS, LO],
        "token_strs": None,
    }
    assert post("/tokenize", json={"prompt": "lo", "add_special_tokens": False}).json()["tokens"] == [LO]
    assert post("/detokenize", json={"tokens": [BOS, LO, *" é\r\n".encode()]}).json() == {"prompt": "<s>lo é\r\n"}


def test_tokenize_marks_a_chats_control_tokens(random_server):
    body = {"messages": [{"role": "user", "content": "é"}], "return_token_strs": True}
    answer = random_server.http.post("/tokenize", json=body).json()
    assert list(zip(answer["tokens"], answer["token_strs"], answer["control"], strict=True)) == [
        (BOS, "<s>", True),
        (USER, "<|user|>", True),
        (0xC3, "bytes:\\xc3", False),
        (0xA9, "bytes:\\xa9", False),
        (END, "<|end|>", True),
        (ASSISTANT, "<|assistant|>", True),
    ]


def test_tokenizer_info(random_server):
    info = random_server.http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"], info["chat_template"]) == ("<s>", "<|end|>", TEMPLATE)


def test_metrics_count_what_happened(random_server):
    before = random_server.metrics()
    random_server.http.post("/v1/completions", json={"prompt": [9, 9, 9], "max_tokens": 4, "ignore_eos": True})
    random_server.http.post("/v1/completions", json={})
    growth = {name: value - before.get(name, 0) for name, value in random_server.metrics().items()}
    expected = {"prompt_tokens_total": 3, "generated_tokens_total": 4, "steps_total": 4, "disconnects_total": 0}
    expected |= {'responses_total{status="400"}': 1, "request_seconds_count": 1}
    expected |= {'first_token_seconds_bucket{le="+Inf"}': 1, "open_sequences": 0}
    assert {name: growth[name] for name in expected} == expected


def test_the_page_may_load_nothing_from_elsewhere(random_server):
    types = {"/": "text/html", "/playground/playground.js": "text/javascript", "/playground/playground.css": "text/css"}
    for path, media_type in types.items():
        headers = random_server.http.get(path).raise_for_status().headers
        assert headers["content-type"].startswith(media_type)
        assert headers["content-security-policy"].startswith("default-src 'self';")
    for path in ("/docs", "/redoc", "/playground/%2e%2e/app.py"):
        assert random_server.http.get(path).status_code == 404


def test_the_key_guards_every_route_but_health_and_the_page(locked):
    paths = locked.http.get("/openapi.json", headers={"authorization": "bearer second"}).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", path) for path in ("/openapi.json", "/", "/playground/playground.js", "/health/", "/nowhere")]
    assert len(routes) == 19
    unguarded = {path for method, path in routes if locked.http.request(method, path).status_code != 401}
    assert unguarded == {"/health", "/", "/playground/playground.js"}


@pytest.mark.parametrize("header", [b"Bearer firs", b"Bearer", b"first", b"Basic first", b"Bearer \xff"])
def test_a_wrong_key(locked, header):
    assert locked.http.get("/v1/models", headers={"authorization": header}).status_code == 401


def test_the_client_knows_a_wrong_key_for_what_it_is(locked):
    with pytest.raises(AuthenticationError) as caught:
        locked.openai.models.list()
    assert caught.value.code == "invalid_api_key"


def test_only_allowed_origins_pass_a_preflight(locked, random_server):
    def granted(served, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        headers["access-control-request-headers"] = "authorization, content-type"
        return served.http.options("/v1/completions", headers=headers).headers.get("access-control-allow-origin")

    assert granted(locked, ORIGIN) == ORIGIN
    assert granted(locked, "http://localhost:4000") is granted(random_server, ORIGIN) is None
