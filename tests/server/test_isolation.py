"""Clients that leave, stall, crowd the queue or fail, and what the others notice of it."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from byte_model import SIZE
from fakes import random_model
from openai import APIError, InternalServerError, RateLimitError
from serving import PATIENCE_SECONDS, fake_pipeline, serve_pipeline, wait_for

from tokenseam.pipeline import Pipeline
from tokenseam.text.watch.watcher import TextWatcher

LONG = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}


class GatedModel:
    """Stands still inside a step until it is let go."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

    def __call__(self, ids):
        self.entered.set()
        assert self.released.wait(PATIENCE_SECONDS)
        return random_model(SIZE)(ids)


@contextmanager
def unread_request(served, body):
    """A connection that has sent a request and reads nothing."""
    address, data = urlsplit(served.url), json.dumps(body)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect((address.hostname, address.port))
        head = (
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        )
        connection.sendall(f"{head}\r\n\r\n{data}".encode())
        yield


def complete(served, prompt="b", **fields):
    return served.openai.completions.create(model="fake", prompt=prompt, **{"max_tokens": 8, "seed": 1} | fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_costs_no_further_step(byte_codec, stream):
    model = GatedModel()
    with serve_pipeline(fake_pipeline(byte_codec, model)) as served:
        with unread_request(served, LONG | {"stream": stream, "n": 3}):
            assert model.entered.wait(PATIENCE_SECONDS)
        wait_for(lambda: served.metrics()["disconnects_total"])
        model.released.set()
        complete(served, max_tokens=0)
        metrics = served.metrics()
    assert (metrics["steps_total"], metrics["running_sequences"], metrics["open_sequences"]) == (1, 0, 0)


def test_a_reader_that_stalls_holds_up_nobody(byte_codec):
    # Some ten megabytes, which is more than the sockets' buffers hold.
    large = {"prompt": [1] * 400, "n": 64, "echo": True, "logprobs": 20, "max_tokens": 3, "ignore_eos": True}
    with serve_pipeline(fake_pipeline(byte_codec, random_model(SIZE))) as served:
        with unread_request(served, large | {"stream": True}):
            wait_for(lambda: served.metrics()["generated_tokens_total"] == 64 * 3)
            assert complete(served).usage.completion_tokens == 8
            assert served.metrics()["open_sequences"] == 64
        served.wait_until_idle()


def test_a_full_queue_refuses_at_once_and_recovers(byte_codec):
    model = GatedModel()
    with serve_pipeline(fake_pipeline(byte_codec, model), max_open_sequences=4) as served, ThreadPoolExecutor() as pool:
        admitted = pool.submit(complete, served, n=3)
        assert model.entered.wait(PATIENCE_SECONDS)
        with pytest.raises(RateLimitError) as caught:
            complete(served, n=2)
        assert caught.value.response.headers["retry-after"] == "1"
        assert served.http.get("/health").status_code == 200
        model.released.set()
        assert len(admitted.result().choices) == 3
        assert len(complete(served, n=4).choices) == 4


def test_concurrent_requests_share_steps_and_get_what_they_would_alone(byte_codec):
    model, prompts = GatedModel(), [f"prompt {number}" for number in range(8)]
    with serve_pipeline(fake_pipeline(byte_codec, model)) as served, ThreadPoolExecutor(8) as pool:
        together = pool.map(lambda prompt: complete(served, prompt, max_tokens=200, logit_bias={"261": -100}), prompts)
        wait_for(lambda: served.metrics()["open_sequences"] == 8)
        model.released.set()
        texts = [reply.choices[0].text for reply in together]
        assert served.metrics()["steps_total"] < 8 * 200 / 2
        for prompt, text in zip(prompts, texts, strict=True):
            assert complete(served, prompt, max_tokens=200, logit_bias={"261": -100}).choices[0].text == text


def test_slow_encoding_holds_up_nobody(byte_codec, monkeypatch):
    gate, encode = GatedModel(), Pipeline.encode_chat
    monkeypatch.setattr(Pipeline, "encode_chat", lambda *arguments: (gate([0]), encode(*arguments))[1])
    with serve_pipeline(fake_pipeline(byte_codec, random_model(SIZE))) as served, ThreadPoolExecutor() as pool:
        body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
        slow = pool.submit(served.http.post, "/v1/chat/completions", json=body)
        assert gate.entered.wait(PATIENCE_SECONDS)
        assert complete(served).usage.completion_tokens == 8
        gate.released.set()
        assert slow.result().status_code == 200


def test_a_request_that_fails_midway_fails_alone(byte_codec, monkeypatch):
    push = TextWatcher.push
    monkeypatch.setattr(TextWatcher, "push", lambda self, token: push(self, token) if token != 0 else 1 / 0)
    model = GatedModel()
    with serve_pipeline(fake_pipeline(byte_codec, model)) as served, ThreadPoolExecutor() as pool:
        sound = pool.submit(complete, served, max_tokens=200, logit_bias={"0": -100, "261": -100})
        assert model.entered.wait(PATIENCE_SECONDS)
        failing = complete(served, ["a", "b"], logit_bias={"0": 100}, stream=True)
        model.released.set()
        with pytest.raises(APIError, match="the server failed"):
            list(failing)
        assert sound.result().usage.completion_tokens == 200


def test_the_server_outlives_a_failed_forward_pass(byte_codec, caplog):
    def model(ids):
        return 1 / 0 if ids == [13] else random_model(SIZE)(ids)

    with serve_pipeline(fake_pipeline(byte_codec, model)) as served:
        with pytest.raises(InternalServerError) as caught:
            complete(served, [13])
        assert complete(served).usage.completion_tokens == 8
        assert served.metrics()['responses_total{status="500"}'] == 1
    assert "division by zero" in caplog.text
    assert "division" not in caught.value.message
