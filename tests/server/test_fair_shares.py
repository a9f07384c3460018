"""Over HTTP, all the prompts and outputs of a request get one share together. engine/test_shares.py has the rules."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from byte_model import SIZE
from server.test_isolation import unread_request
from serving import PATIENCE_SECONDS, fake_pipeline, serve_pipeline, wait_for

from tokenseam.server.worker import EngineThread

HEAVY = {
    "a long prompt": {"prompt": "a" * 6000, "max_tokens": 1000},
    "many outputs": {"prompt": ["Hi", "Yo"], "n": 128, "max_tokens": 2000},
    "many prompts": {"prompt": [f"{number}" for number in range(300)], "max_tokens": 2000},
}
SMALL = [7, 7, 7, 7]


@pytest.mark.parametrize("heavy", HEAVY)
def test_a_small_request_gets_its_first_token_within_three_steps(byte_codec, monkeypatch, heavy):
    logits, answered_in = np.zeros(SIZE, np.float32), []

    def model(ids):
        if ids == SMALL:
            answered_in.append(engine.stats.steps + 1)
        return logits

    pipeline = fake_pipeline(byte_codec, model, window=8000)
    engine, step = pipeline.engine, pipeline.engine.step
    paused, submitted = threading.Event(), threading.Event()

    def step_and_pause_after_the_second():
        advanced = step()
        if engine.stats.steps == 2:
            paused.set()
            assert submitted.wait(PATIENCE_SECONDS)
        return advanced

    workers, start = [], EngineThread.start
    monkeypatch.setattr(EngineThread, "start", lambda worker: (workers.append(worker), start(worker)))
    monkeypatch.setattr(engine, "step", step_and_pause_after_the_second)
    with serve_pipeline(pipeline) as served, ThreadPoolExecutor() as pool:
        with unread_request(served, HEAVY[heavy] | {"ignore_eos": True}):
            assert paused.wait(PATIENCE_SECONDS)
            small = pool.submit(served.http.post, "/v1/completions", json={"prompt": SMALL, "max_tokens": 1})
            wait_for(workers[0]._commands.qsize)
            submitted.set()
            assert small.result().status_code == 200
        served.wait_until_idle()
    assert answered_in[0] - 2 <= 3
