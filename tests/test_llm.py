"""The Python interface, over a fake model with a real vocabulary."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import slow_reference
from fakes import fake_llm, random_model
from tiny_model import write_tiny_llama

import tokenseam
from tokenseam import LLM, Codec, SamplingParams, TokenseamError
from tokenseam.checkpoint.files import find_checkpoint

SIZE = 49_152
MODEL = random_model(SIZE, memory=2)
SHORT = SamplingParams(seed=1, max_tokens=6)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def codec(smollm):
    return Codec.load(smollm)


@pytest.fixture
def llm(codec):
    return fake_llm(codec, MODEL, window=64)


def texts(results):
    return [[output.text for output in result.outputs] for result in results]


def assert_idle(llm):
    engine = llm._pipeline.engine
    assert not engine.busy
    engine.check_integrity()


def test_every_public_name_imports():
    assert all(getattr(tokenseam, name).__name__ == name for name in tokenseam.__all__)


def test_a_prompt_is_text_or_ids_alone_or_in_a_list(llm, codec):
    ids = codec.encode("Hello there")
    (expected,) = texts(llm.generate("Hello there", SHORT))
    for prompts in (ids, tuple(ids), np.array(ids), [ids], ["Hello there"]):
        assert texts(llm.generate(prompts, SHORT)) == [expected]
    assert llm.generate([], SHORT) == []


def test_a_chat_is_one_conversation_or_a_list(llm, codec):
    (one,) = llm.chat(HI, SHORT)
    assert one.prompt_token_ids == codec.encode_chat(HI)
    assert texts(llm.chat([HI, HI], SHORT)) == texts([one, one])


def test_a_stream_joins_to_the_whole(llm):
    params = SamplingParams(seed=3, n=2, max_tokens=9)
    streamed = [["", ""], ["", ""]]
    for piece in llm.generate_stream(["a", "b"], params):
        for output in piece.outputs:
            streamed[piece.prompt_index][output.index] += output.text
    assert streamed == texts(llm.generate(["a", "b"], params))
    assert streamed[0][0] != streamed[0][1]


def test_closing_a_stream_cancels_its_work(llm):
    stream = llm.generate_stream("a", SamplingParams(max_tokens=50))
    next(stream)
    stream.close()
    assert_idle(llm)
    assert llm.stats.generated_tokens < 5


def test_open_streams_and_threads_share_the_engine(llm):
    prompts = [f"Number {number}" for number in range(8)]
    expected = texts(llm.generate(prompts, SHORT))
    stream = llm.generate_stream(prompts[0], SHORT)
    first = next(stream)
    with ThreadPoolExecutor(4) as pool:
        assert [text for each in pool.map(llm.generate, prompts, [SHORT] * 8) for text in texts(each)] == expected
    assert "".join(piece.outputs[0].text for piece in [first, *stream]) == expected[0][0]
    assert_idle(llm)


def test_the_model_works_after_a_step_has_failed(llm):
    expected = texts(llm.generate("a b c", SHORT))
    runtime = llm._pipeline.engine.runtime

    def fail(ids):
        raise MemoryError

    runtime.logits_of = fail
    with pytest.raises(MemoryError):
        llm.generate("a b c d", SHORT)
    runtime.logits_of = MODEL
    assert texts(llm.generate("a b c", SHORT)) == expected
    assert_idle(llm)


def test_resetting_the_prefix_cache_spares_open_streams_and_covers_the_draft(codec):
    llm = fake_llm(codec, MODEL, MODEL)
    ((expected,),) = texts(llm.generate("a b c", SHORT))
    stream = llm.generate_stream("a b c", SHORT)
    first = next(stream)
    llm.reset_prefix_cache()
    assert "".join(piece.outputs[0].text for piece in [first, *stream]) == expected
    llm.reset_prefix_cache()
    engine = llm._pipeline.engine
    assert engine.load().used_tokens == engine.speculator._engine.load().used_tokens == 0


def test_max_tokens_defaults_to_the_rest_of_the_window(llm):
    (output,) = llm.generate([5] * 60, SamplingParams(ignore_eos=True))[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (4, "length")


def test_logprobs_are_the_models_own_and_carry_bytes(llm, codec):
    params = SamplingParams(max_tokens=2, logprobs=3, prompt_logprobs=0, logit_bias={1000: 100})
    (result,) = llm.generate("Hello there, you", params)
    first, *rest = result.prompt_logprobs + result.outputs[0].logprobs
    ids = [*result.prompt_token_ids, 1000, 1000]
    assert first is None
    assert [each.logprob for each in rest] == [each.value for each in slow_reference.logprobs(MODEL, ids, 1)]
    assert b"".join(each.bytes for each in rest) == codec.decode(ids[1:]).encode()
    assert len(rest[-1].top) == 3


def test_scores(llm, codec):
    context, continuation = codec.encode_pair("Answer: ", "a cat")
    expected = sum(each.value for each in slow_reference.logprobs(MODEL, context + continuation, len(context)))
    likeliest = [int(MODEL(context).argmax())]
    text, ids, greedy, empty, long = llm.score(
        [("Answer: ", "a cat"), (context, continuation), (context, likeliest), ("x", ""), ([7] * 100, [8, 9])]
    )
    assert text == ids
    assert (text.logprob, text.is_greedy, greedy.is_greedy) == (pytest.approx(expected), False, True)
    assert (empty.logprob, text.dropped_tokens, long.dropped_tokens) == (0, 0, 37)
    assert llm.score([]) == []


def test_a_long_scoring_call_is_held_in_slices_and_still_runs_each_prefix_once(llm, monkeypatch):
    shared = [[7] * 30, [8] * 30]
    questions = [([*shared[number % 2], 100 + number, 9], [[1, 2], [3, 4]]) for number in range(40)]
    whole = llm.score_choices(questions)
    computed = llm.stats.computed_tokens
    assert computed == 2 * 30 + 40 * 4

    monkeypatch.setattr("tokenseam.llm.SLICE_TOKENS", 100)
    monkeypatch.setattr("tokenseam.llm.SLICES_AT_ONCE", 3)
    llm.reset_prefix_cache()
    progress = []
    assert llm.score_choices(questions, progress.append) == whole
    # Of a prefix that an earlier slice has run, each of the other 18 runs just the last token again.
    assert (llm.stats.computed_tokens - computed, sum(progress)) == (computed + 18, 80)

    unread = iter(questions)
    stream = llm.score_stream(unread)
    index, scores = next(stream)
    assert (scores, len(list(unread))) == (whole[index], 40 - 3 * 2)
    stream.close()
    assert_idle(llm)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate([5] * 64), "has 64 tokens .* window is 64"),
        (lambda llm: llm.generate([5] * 60, SHORT), "has 60 tokens and the output needs 6"),
        (lambda llm: llm.generate("a " * 300_000), "600,000 characters, and may have 500,000"),
        (lambda llm: llm.chat([{"role": "user", "content": "a " * 300_000}]), "characters, and may have 500,000"),
        (lambda llm: llm.generate([SIZE]), f"id {SIZE}, outside the vocabulary"),
        (lambda llm: llm.generate([-1]), "id -1, outside the vocabulary"),
        (lambda llm: llm.generate([[1.5]]), "whole number"),
        (lambda llm: llm.generate(""), "no tokens"),
        (lambda llm: llm.generate(None), "text or a list of ids"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "SamplingParams"),
        (lambda llm: llm.generate(["a", "b"], [SHORT]), "each of the 2 prompts"),
        (lambda llm: llm.generate("a", SamplingParams(logit_bias={SIZE: 1})), "logit_bias holds id"),
        (lambda llm: llm.score(("a", "b")), "list of pairs"),
        (lambda llm: llm.score([("a", [1])]), "all be text, or all be lists"),
        (lambda llm: llm.score([([], [1])]), "empty"),
        (lambda llm: llm.score([([1], [1] * 65)]), "window"),
    ],
)
def test_a_wrong_call_is_named_and_leaves_no_work(llm, call, message):
    with pytest.raises(TokenseamError, match=message):
        call(llm)
    assert_idle(llm)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be a number from 0"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"repetition_penalty": 1e-320}, "repetition_penalty must be a number from 0.001"),
        ({"n": None}, "n must be a whole number"),
        ({"max_tokens": True}, "max_tokens"),
        ({"min_tokens": 5, "max_tokens": 4}, "above max_tokens"),
        ({"bad_words": ["a", " "]}, "blank entry"),
        ({"allowed_token_ids": []}, "is empty"),
        ({"num_beams": 2, "temperature": 0.7}, "temperature cannot work with num_beams"),
        ({"num_beams": 2, "n": 3}, "above num_beams"),
        ({"length_penalty": 2}, "only in beam search"),
        ({"num_beams": 4, "num_beam_groups": 2}, "diversity_penalty"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(TokenseamError, match=message):
        SamplingParams(**options)


def test_beams_with_speculation_are_refused_by_name(codec):
    with pytest.raises(TokenseamError, match="num_beams cannot work with draft_model or prompt_lookup"):
        fake_llm(codec, MODEL, prompt_lookup=True).generate("a", SamplingParams(num_beams=2))


def test_unset_options_come_from_the_generation_config(tmp_path, smollm, caplog):
    shutil.copy(find_checkpoint(smollm).path("tokenizer.json"), tmp_path)
    config = {"eos_token_id": 2, "do_sample": True, "top_k": 1, "typical_p": 0.5}
    (write_tiny_llama(tmp_path, SIZE) / "generation_config.json").write_text(json.dumps(config))
    llm = LLM(tmp_path)
    (unset,) = texts(llm.generate("a", SamplingParams(n=2, max_tokens=4)))
    (overridden,) = texts(llm.generate("a", SamplingParams(n=2, max_tokens=4, top_k=0, seed=0)))
    assert unset[0] == unset[1]
    assert overridden[0] != overridden[1]
    assert "sets typical_p, which is not applied" in caplog.text
    (tmp_path / "generation_config.json").write_text(json.dumps(config | {"do_sample": "false"}))
    with pytest.raises(TokenseamError, match="do_sample must be true or false, not 'false'"):
        LLM(tmp_path)
