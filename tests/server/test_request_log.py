"""Each request's id, and its line in the log."""

import logging
import re

import pytest
from byte_model import SIZE
from fakes import random_model
from server.test_isolation import LONG, GatedModel, unread_request
from serving import PATIENCE_SECONDS, fake_pipeline, serve_pipeline, wait_for

KEY = {"x-api-key": "secret-key"}


@pytest.fixture
def lines(caplog):
    """Gives the level and the fields of each line so far."""
    caplog.set_level(logging.DEBUG, "tokenseam.server.request_log")
    return lambda: [
        {"level": record.levelname} | dict(field.split("=") for field in record.getMessage().split(" "))
        for record in caplog.records
        if record.name == "tokenseam.server.request_log"
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_has_the_id_the_counts_and_the_times_and_no_content(byte_codec, lines, stream):
    body = {"prompt": ["secret one", "secret two"], "n": 2, "max_tokens": 3, "ignore_eos": True}
    with serve_pipeline(fake_pipeline(byte_codec, random_model(SIZE)), api_keys=["secret-key"]) as served:
        served.http.post("/v1/completions", json=body, headers=KEY)
        reply = served.http.post("/v1/completions?secret=1", json=body | {"stream": stream}, headers=KEY)
    line = lines()[-1]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z", line.pop("time"))
    assert 0 <= float(line.pop("first_token_seconds")) <= float(line.pop("seconds"))
    assert line == {
        "level": "INFO",
        "id": reply.headers["x-request-id"],
        "method": "POST",
        "path": "/v1/completions",
        "status": "200",
        "prompt_tokens": "22",
        "cached_tokens": "20",
        "output_tokens": "12",
    }
    assert lines()[0]["id"] != line["id"]


@pytest.mark.parametrize(("given", "is_kept"), [("trace-1:a/b", True), ("a status=200", False), ("x" * 129, False)])
def test_a_clients_id_is_kept_if_it_is_one_word(random_server, lines, given, is_kept):
    reply = random_server.http.get("/no%20such%0Aroute=1", headers={"X-Request-Id": given})
    assert (reply.headers["x-request-id"] == given) == is_kept
    (line,) = wait_for(lambda: [each for each in lines() if each["id"] == reply.headers["x-request-id"]])
    assert (line["path"], line["status"], "prompt_tokens" in line) == ("/no%20such%0Aroute%3D1", "404", False)


def test_refusals_failures_and_health_checks(byte_codec, lines):
    with serve_pipeline(fake_pipeline(byte_codec, lambda ids: 1 / 0), api_keys=["secret-key"]) as served:
        replies = [
            served.http.get("/health"),
            served.http.get("/v1/models", headers={"x-api-key": "wrong"}),
            served.http.post("/v1/completions", json=LONG | {"stream": True}, headers=KEY),
            served.http.post("/v1/completions", json=LONG, headers=KEY),
        ]
    logged = {line["id"]: (line["level"], line["status"]) for line in lines()}
    assert [(reply.status_code, *logged[reply.headers["x-request-id"]]) for reply in replies] == [
        (200, "DEBUG", "200"),
        (401, "INFO", "401"),
        (200, "ERROR", "500"),
        (500, "ERROR", "500"),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_logged_as_499(byte_codec, lines, stream):
    model = GatedModel()
    with serve_pipeline(fake_pipeline(byte_codec, model)) as served:
        with unread_request(served, LONG | {"stream": stream}):
            assert model.entered.wait(PATIENCE_SECONDS)
        (line,) = wait_for(lines)
        model.released.set()
    assert (line["status"], line["prompt_tokens"], line["output_tokens"]) == ("499", "2", "0")
