"""Ctrl-C at any point of a call leaves the model usable, and the calls of others running."""

import gc
import itertools
import os
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from byte_model import SIZE, write_byte_model
from fakes import fake_llm, random_model
from serving import PATIENCE_SECONDS, wait_for

import tokenseam.driver
import tokenseam.llm
import tokenseam.text.deep_stack
from tokenseam import Codec, SamplingParams, TokenseamError
from tokenseam.text.deep_stack import with_stack

# An interrupt that lands in a finalizer is only printed.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

MODEL = random_model(SIZE, memory=2)
SHORT = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
LONG = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
FILES = {module.__file__ for module in (tokenseam.llm, tokenseam.driver, tokenseam.text.deep_stack)}


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    return Codec.load(write_byte_model(tmp_path_factory.mktemp("model")))


def interrupted(call, point):
    """Raise KeyboardInterrupt at the call's nth point, and say whether it has so many.

    The points are each line of the modules that deal with threads, each function that they enter or leave, and the end
    of each of their built-in calls.
    """
    points = itertools.count()

    def hook(frame, event, _):
        ours = frame.f_code.co_filename in FILES
        from_ours = event != "c_return" and frame.f_back and frame.f_back.f_code.co_filename in FILES
        if (ours or from_ours) and event in ("line", "call", "return", "c_return") and next(points) == point:
            sys.settrace(None)
            sys.setprofile(None)
            raise KeyboardInterrupt

    def on_line(frame, event, argument):
        if event == "line":
            hook(frame, event, argument)
        return on_line if frame.f_code.co_filename in FILES else None

    tracer = sys.gettrace()
    with suppress(KeyboardInterrupt):
        try:
            sys.settrace(on_line)
            sys.setprofile(hook)
            call()
        finally:
            sys.setprofile(None)
            sys.settrace(tracer)
    return next(points) > point


def ids(results):
    return [token for result in results for token in result.outputs[0].token_ids]


def leave_early(llm):
    stream = llm.generate_stream("a", SamplingParams(ignore_eos=True))
    next(stream)
    stream.close()


CALLS = {
    "generate": lambda llm: llm.generate(["a", "b"], SHORT),
    "chat": lambda llm: llm.chat([{"role": "user", "content": "a"}], SHORT),
    "stream": lambda llm: list(llm.generate_stream("a", SHORT)),
    "close": leave_early,
    "score": lambda llm: llm.score([([1, 2], [3])], lambda count: None),
    "reset": lambda llm: llm.reset_prefix_cache(),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_at_each_point_spares_the_next_call_and_those_of_others(codec, name):
    llm = fake_llm(codec, MODEL)
    expected, engine = ids(llm.generate("other", LONG)), llm._pipeline.engine
    with ThreadPoolExecutor(1) as pool:
        for point in itertools.count():
            stream = llm.generate_stream("other", LONG)
            first, other = next(stream), pool.submit(llm.generate, "other", LONG)
            is_hit = interrupted(lambda: CALLS[name](llm), point)
            assert ids(other.result(PATIENCE_SECONDS)) == ids([first, *stream]) == expected
            if engine.busy:
                gc.collect()
            assert ids(pool.submit(llm.generate, "other", SHORT).result(PATIENCE_SECONDS)) == expected[:2]
            assert not engine.busy
            engine.check_integrity()
            if not is_hit:
                break
    assert point > 30


def test_an_interrupt_at_each_point_of_the_first_call(codec):
    expected = ids(fake_llm(codec, MODEL).generate("a", SHORT))
    with ThreadPoolExecutor(1) as pool:
        for point in itertools.count():
            llm = fake_llm(codec, MODEL)
            is_hit = interrupted(llm.reset_prefix_cache, point)
            assert ids(pool.submit(llm.generate, "a", SHORT).result(PATIENCE_SECONDS)) == expected
            if not is_hit:
                break
    assert point > 30


def test_an_interrupt_at_each_point_of_a_call_with_a_deep_stack():
    for point in itertools.count():
        is_hit = interrupted(lambda: with_stack(2**24, int), point)
        assert with_stack(2**24, int) == 0
        with tokenseam.text.deep_stack._lock:
            assert threading.stack_size() == 0
        if not is_hit:
            break
    assert point > 5


def test_a_stream_may_be_collected_in_the_middle_of_a_step(codec):
    held = []
    llm = fake_llm(codec, lambda ids: (held.clear(), MODEL(ids))[1])
    stream = llm.generate_stream("a", SamplingParams(ignore_eos=True))
    next(stream)
    held.append(stream)
    del stream
    assert len(ids(llm.generate("b", LONG))) == 6
    assert not llm._pipeline.engine.busy


def test_a_stream_runs_one_step_ahead_of_its_reader_and_no_further(codec):
    llm = fake_llm(codec, MODEL)
    stream = llm.generate_stream("a", SamplingParams(max_tokens=6, allowed_token_ids=[97]))
    for read in (1, 2, 3):
        assert len(ids([next(stream)])) == 1
        wait_for(lambda read=read: llm.stats.steps == read + 1)
        llm.reset_prefix_cache()
        assert llm.stats.steps == read + 1


def test_a_stream_hears_of_a_failed_step_even_while_others_keep_the_engine_busy(codec):
    def model(ids):
        if ids == [7]:
            raise MemoryError
        return MODEL(ids)

    llm = fake_llm(codec, model)
    stream = llm.generate_stream("a", SamplingParams(ignore_eos=True, max_tokens=50))
    next(stream)
    with pytest.raises(MemoryError):
        llm.generate([7], SHORT)
    other = llm.generate_stream("b", SamplingParams(ignore_eos=True, max_tokens=50))
    next(other)
    with pytest.raises(MemoryError):
        list(stream)
    assert llm._pipeline.engine.busy


def test_the_thread_keeps_no_model_alive(codec):
    llm = fake_llm(codec, MODEL)
    llm.generate("a", SHORT)
    engine = weakref.ref(llm._pipeline.engine)
    del llm
    wait_for(lambda: engine() is None)


def test_a_second_thread_that_starts_late_does_not_serve(monkeypatch):
    starts = []
    monkeypatch.setattr(tokenseam.driver, "start_new_thread", lambda serve, _: starts.append(serve))
    thread, ran = tokenseam.driver._TaskThread(), []
    thread.submit(lambda: ran.append(1))
    thread.submit(lambda: ran.append(2))
    thread.stop()
    for serve in starts:
        serving = threading.Thread(target=serve, daemon=True)
        serving.start()
        serving.join(PATIENCE_SECONDS)
        assert not serving.is_alive()
    assert (len(starts), ran) == (2, [1, 2])


def in_a_child(check):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            threading.Timer(PATIENCE_SECONDS, os._exit, [2]).start()
            check()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_goes_on_after_a_fork_between_steps_or_within_one(codec):
    entered, released = threading.Event(), threading.Event()

    def model(ids):
        if ids == [7]:
            entered.set()
            released.wait(PATIENCE_SECONDS)
        return MODEL(ids)

    llm = fake_llm(codec, model)
    expected, stream = ids(llm.generate("a", LONG)), llm.generate_stream("a", LONG)
    first = next(stream)
    llm.reset_prefix_cache()  # This returns after the step that the stream runs ahead.

    def reads_on():
        assert ids([first, *stream]) == expected

    def starts_again():
        assert ids(llm.generate("a", LONG)) == expected
        with pytest.raises(TokenseamError, match="send the request again"):
            list(stream)

    assert in_a_child(reads_on)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(llm.generate, [7], SHORT)
        assert entered.wait(PATIENCE_SECONDS)
        is_sound = in_a_child(starts_again)
        released.set()
        assert is_sound
        assert len(ids(other.result())) == 2
    reads_on()
