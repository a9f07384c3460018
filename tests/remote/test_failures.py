"""Servers that are busy, slow, broken or gone, and callers that leave."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from serving import PATIENCE_SECONDS, wait_for

from tokenseam import SamplingParams, TokenseamError
from tokenseam.remote import transport
from tokenseam.remote.wire import TransientError

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


def ids(results):
    return [result.outputs[0].token_ids for result in results]


def status(code, **headers):
    return lambda handler, events: handler.answer(code, b"<html>\nTrouble</html>", headers)


def after_two_events(*then, is_whole=True):
    return lambda handler, events: handler.stream(islice(events, 2), then, is_whole=is_whole)


def silence(handler, events):
    """Until the client hangs up."""
    handler.rfile.read()
    handler.close_connection = True


@pytest.mark.parametrize(
    "mishap",
    [
        *(status(code) for code in (408, 429, 500, 502, 503)),
        lambda handler, events: setattr(handler, "close_connection", True),
        after_two_events(is_whole=False),
        after_two_events(),
        after_two_events({"error": {"message": "the engine died", "code": 500}}),
        after_two_events({"choices": [{"token_ids": [], "finish_reason": "abort"}]}),
        lambda handler, events: handler.stream(events, is_whole=False),
    ],
)
def test_a_passing_failure_leaves_no_trace_in_the_output(server, connect, local, mishap):
    llm = connect(server)
    server.mishaps = [mishap] * 2
    assert ids(llm.generate("a", GREEDY)) == ids(local.generate("a", GREEDY))
    assert len(server.mishaps) < 2


def test_connecting_and_scoring_are_retried_too(server, connect, local):
    server.mishaps = [status(503)] * 2
    llm = connect(server)
    server.mishaps = [status(429)] * 2
    assert llm.score([("a", "bc")])[0].logprob == pytest.approx(local.score([("a", "bc")])[0].logprob, abs=1e-4)


def test_a_server_that_caps_an_output_is_asked_for_the_rest(server, connect, local):
    llm = connect(server)
    server.tamper_body = lambda body: body.update(max_tokens=min(body["max_tokens"], 7))
    assert ids(llm.generate("a", GREEDY)) == ids(local.generate("a", GREEDY))


def test_an_output_with_a_penalty_is_not_taken_up_again(server, connect):
    llm = connect(server)
    server.mishaps = [status(503), after_two_events(is_whole=False)]
    with pytest.raises(ConnectionError, match="presence_penalty cannot be taken up again"):
        llm.generate("a", SamplingParams(temperature=0, presence_penalty=1))
    assert len(server.bodies) == 2


def test_retries_end_and_the_engine_goes_on(server, connect):
    llm = connect(server)
    server.mishaps = [status(500)] * transport.ATTEMPTS
    with pytest.raises(ConnectionError, match=rf"^{server.url} failed 7 times.*500.*\(<html> Trouble</html>\)"):
        llm.generate("a", GREEDY)
    assert len(server.bodies) == transport.ATTEMPTS
    assert llm.generate("a", GREEDY)


def test_pauses_double_and_are_bounded(monkeypatch):
    monkeypatch.setattr(transport, "FIRST_PAUSE_SECONDS", 1)
    for failures, middle in enumerate([1, 2, 4, 8], 1):
        assert 0.75 * middle <= transport.pause_after(failures, TransientError("")) <= 1.25 * middle
    assert transport.pause_after(1, TransientError("", 10**9)) == 60


def test_retry_after_is_kept_to(server, connect):
    llm = connect(server)
    server.mishaps = [status(429, **{"retry-after": "1"})]
    began = time.monotonic()
    llm.generate("a", GREEDY)
    assert time.monotonic() - began >= 1


def test_silence_times_out(server, connect, monkeypatch):
    monkeypatch.setattr("tokenseam.remote.engine.ATTEMPTS", 2)
    llm = connect(server, backend_timeout=0.7)
    server.mishaps = [silence] * 2
    with pytest.raises(ConnectionError, match=r"silent for 0\.7 s"):
        llm.generate("a", GREEDY)


@pytest.mark.parametrize(
    ("mishap", "kind", "cause"),
    [
        (status(400), TokenseamError, "refused the request"),
        (after_two_events({"error": {"message": "no good", "code": 400}}), TokenseamError, "request: no good$"),
        (status(401), ConnectionError, "API key"),
        (status(404), ConnectionError, "answered 404"),
        (after_two_events([1]), ConnectionError, "something other than JSON"),
    ],
)
def test_a_lasting_failure_is_not_retried_and_spares_other_requests(server, connect, local, mishap, kind, cause):
    llm = connect(server)
    other = llm.generate_stream("b", GREEDY)
    first = next(other)
    server.mishaps = [mishap]
    with pytest.raises(kind, match=cause):
        llm.generate("a", GREEDY)
    assert len(server.bodies) == 2
    assert [token for each in ids([first, *other]) for token in each] == ids(local.generate("b", GREEDY))[0]


def test_servers_share_the_load_within_their_bounds(start, connect):
    servers = start(), start()
    llm = connect(*servers, max_num_seqs=3)
    loads = []
    # No answer comes until all six are open at once.
    together = threading.Barrier(6, lambda: loads.append(llm._pipeline.engine.load()), PATIENCE_SECONDS)
    for server in servers:
        server.mishaps = [lambda handler, events: (together.wait(), handler.stream(events))] * 3
    assert len(llm.generate(["a"] * 20, GREEDY)) == 20
    assert loads[0].running <= 6 and loads[0].waiting == 14
    assert (llm.stats.prompt_tokens, llm.stats.generated_tokens) == (40, 400)


def test_connections_are_kept(server, connect):
    llm = connect(server, max_num_seqs=1)
    llm.score([("a", str(number)) for number in range(20)])
    llm.generate(["a"] * 20, SamplingParams(max_tokens=2))
    assert server.connections < 10


def test_the_work_of_a_server_that_dies_goes_to_the_others(start, connect, local):
    dying, sound = start(), start()
    llm = connect(dying, sound, max_num_seqs=2)
    dying.mishaps = [lambda handler, events: (after_two_events(is_whole=False)(handler, events), dying.stop())]
    prompts = [str(number) for number in range(30)]
    assert ids(llm.generate(prompts, GREEDY)) == ids(local.generate(prompts, GREEDY))
    assert dying.is_down


@pytest.mark.parametrize("leave", ["close", "reset", "stop string"])
def test_leaving_hangs_up(start, connect, leave):
    server, hung_up = start(), threading.Event()
    llm = connect(server)

    def one_event_then_silence(handler, events):
        handler.stream([{"choices": [{"token_ids": list(b"ab")}]}], is_whole=False)
        silence(handler, events)
        hung_up.set()

    server.mishaps = [one_event_then_silence]
    stream = llm.generate_stream("a", SamplingParams(stop=["b"] if leave == "stop string" else []))
    next(stream)
    if leave == "close":
        stream.close()
    elif leave == "reset":
        with pytest.raises(TokenseamError, match="reset it there"):
            llm.reset_prefix_cache()
        llm._pipeline.engine.reset()
        with pytest.raises(TokenseamError, match="interrupted or reset"):
            next(stream)
    assert hung_up.wait(PATIENCE_SECONDS)


def test_a_thread_that_waits_for_its_answer_holds_up_no_other(server, connect):
    llm, released = connect(server), threading.Event()
    server.mishaps = [lambda handler, events: (released.wait(PATIENCE_SECONDS), handler.stream(events))]
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(llm.generate, "a", GREEDY)
        wait_for(lambda: not server.mishaps)
        quick = llm.generate("a", GREEDY)
        assert not slow.done()
        released.set()
        assert ids(slow.result()) == ids(quick)


def test_it_works_inside_a_running_event_loop(server, connect):
    async def as_in_a_notebook():
        return connect(server).generate("a", GREEDY)

    assert len(ids(asyncio.run(as_in_a_notebook()))[0]) == 20
