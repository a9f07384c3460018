"""Token healing: the ids spell the prompt and then the text, and the rules see only the text."""

import random
import re

import pytest
from fakes import fake_llm, random_model
from vocabularies import MISTRAL_V1, cached_codec, write_byte_level, write_sentencepiece
from watching import CALL, EOS, MODES, ToyCodec, llm_in, scripted_model

from tokenseam import Codec, SamplingParams, StructuredOutputsParams, TokenseamError
from tokenseam.job import join_results
from tokenseam.text.reply import Reasoning, Reply
from tokenseam.text.watch.healing import plan_healing

CODEC = ToyCodec([" Par", " Paris", " Parish", " is", " nice"])
PROMPT = CODEC.encode_literal("In Pari")


def healed(mode, *scripts, prompt=PROMPT, reply=None, **options):
    """The output of a model that writes the first script that it may after "In"."""
    llm = llm_in(mode, CODEC, scripted_model(CODEC, prompt[:2], [CODEC.ids(*script) for script in scripts]))
    params = SamplingParams(**{"max_tokens": 10, "token_healing": True, **MODES[mode], **options})
    (result,) = join_results(llm._stream([llm._pipeline.prepare(prompt, params, reply=reply or Reply())]))
    assert result.prompt_token_ids == prompt[:2]
    return result.outputs[0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "s is nice"),
        ({"max_tokens": 1}, "s"),
        ({"stop": " n"}, "s is"),
        ({"stop": "s"}, ""),
        ({"stop": ["Par", "is i"]}, "s is nice"),
        ({"bad_words": ["Pari"]}, "s is nice"),
        ({"bad_words": ["Paris"]}, "sh"),
        ({"bad_words": ["Paris", "Parish"], "max_tokens": 1}, "!"),
        ({"structured_outputs": StructuredOutputsParams(choice=["sh", "!"])}, "sh"),
        ({"structured_outputs": StructuredOutputsParams(regex="[!?]")}, "!"),
        ({"structured_outputs": StructuredOutputsParams(regex="sh?|!"), "bad_words": ["Paris"]}, "sh"),
    ],
)
def test_the_rules_apply_to_the_text_after_the_prompt(mode, options, text):
    scripts = [" Paris", " is", " nice"], [" Parish"], [" Par", "i", "!"]
    assert healed(mode, *scripts, **options).text == text


def test_respelled_tokens_count_toward_no_limit():
    output = healed("greedy", [" Par", "i", "a", "b", "c"], max_tokens=2, logprobs=0)
    assert (output.text, output.text_offsets, output.finish_reason) == ("ab", [0, 0, 0, 1], "length")
    assert [each.bytes for each in output.logprobs] == [b" Par", b"i", b"a", b"b"]
    assert healed("greedy", [" Par", "i", "a", "b", "a", "c"], min_tokens=2, stop="a").text == "ab"
    assert len(healed("greedy", [" Par", "i"], min_tokens=1).text) == 1


def test_a_format_waits_for_the_end_of_reasoning_that_the_prompt_is_in():
    reply, shape = Reply(reasoning=Reasoning("[", "]", True)), StructuredOutputsParams(choice=["y"])
    assert healed("greedy", [" Paris", "]", "y"], reply=reply, structured_outputs=shape).text == "s]y"


@pytest.mark.parametrize(
    ("pieces", "stop_ids", "removed"),
    [
        (["a", " Par", "i"], (), b" Pari"),
        ([" Par", "i"], (), None),
        (["a", "<call>", " Par"], (), b" Par"),
        (["a", " Par", "<call>"], (), None),
        (["a", "<"], (), None),
        (["a", " Par", "i"], CODEC.ids(" Par"), None),
        (["a", "!"], (), None),
    ],
)
def test_the_first_token_control_ids_and_stop_ids_stay(pieces, stop_ids, removed):
    healing = plan_healing(CODEC.table, CODEC.encode_literal, CODEC.ids(*pieces), stop_ids)
    assert (healing and healing.data) == removed


def test_indentation_may_give_its_last_space_to_the_next_word(smollm):
    codec = cached_codec(smollm)
    prompt, whole = codec.encode("def f():\n    "), codec.encode("def f():\n    return 1")
    assert prompt != whole[: len(prompt)]
    (result,) = fake_llm(codec, scripted_model(codec, [], [whole])).generate(
        prompt, SamplingParams(temperature=0, token_healing=True)
    )
    assert result.outputs[0].text == "return 1"


def test_a_word_is_not_cut_where_the_vocabulary_never_cuts_it(smollm):
    codec = cached_codec(smollm)
    healing = plan_healing(codec.table, codec.encode_literal, codec.encode("A dog has four"), ())
    assert {" four", " "} & {codec.decode([token]) for token in healing.inside[0]} == {" four"}


def test_a_dummy_space_is_spelled_again_and_not_shown():
    codec = cached_codec(MISTRAL_V1)
    llm = fake_llm(codec, scripted_model(codec, [], [codec.encode("Paris is nice")]))
    (result,) = llm.generate("Pari", SamplingParams(temperature=0, token_healing=True))
    assert (result.prompt_token_ids, result.outputs[0].text) == ([codec.bos_token_id], "s is nice")


@pytest.mark.parametrize("options", [{"allowed_token_ids": [CALL, EOS]}, {"no_repeat_ngram_size": 2}])
def test_rules_on_ids_that_could_forbid_the_prompt_are_refused(options):
    with pytest.raises(TokenseamError, match=f"{next(iter(options))} cannot work with token_healing"):
        healed("greedy", [" Paris"], **options)


def test_the_output_fills_the_window_and_no_more():
    llm = fake_llm(CODEC, scripted_model(CODEC, [], [CODEC.encode_literal("In Pari" + "x" * 20)]), window=10)
    (result,) = llm.generate(PROMPT, SamplingParams(temperature=0, token_healing=True))
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == ("x" * 6, "length")


@pytest.fixture(scope="module", params=["byte level", "SentencePiece", "split characters"])
def codec(request, tmp_path_factory):
    if request.param == "split characters":
        return ToyCodec([" the", " th", "he", "ans", "er", b"\xa9 ", b"e\xc3", "é", b"\xe7\x8c", b"\xabt"])
    write = write_byte_level if request.param == "byte level" else write_sentencepiece
    return Codec.load(write(tmp_path_factory.mktemp("model"), config={"eos_token_id": 2}))


def random_options(rng):
    options = {
        "n": 2,
        "stop": [rng.choice(["e", "he ", "r"])],
        "bad_words": rng.sample(["the", "an", "answer", "e", "er"], 2),
        "bad_words_match_inside": True,
        "structured_outputs": StructuredOutputsParams(regex="[a-z ]{1,9}!"),
        "logprobs": 1,
    }
    return {name: value for name, value in options.items() if rng.random() < 0.4}


@pytest.mark.parametrize("mode", MODES)
def test_random_requests(codec, mode):
    rng, table = random.Random(mode), codec.table
    model, words = random_model(len(table.token_bytes)), ["the", "answer", "assistant", "and", "é", "猫", " "]
    llm, plain, crossed = llm_in(mode, codec, model), fake_llm(codec, model), 0

    def spelled(ids):
        return b"".join(table.bytes_of(token) for token in ids if token not in table.special_ids)

    for _ in range(25):
        text = " ".join(rng.choices(words, k=4))
        prompt = [*codec.encode_literal("x"), *codec.encode_literal(text[: rng.randint(1, len(text))])]
        options = random_options(rng)
        params = SamplingParams(max_tokens=rng.choice([1, 3, 12]), token_healing=True, **MODES[mode], **options)
        pieces = list(llm.generate_stream(prompt, params))
        (result,) = join_results(pieces)
        assert result.prompt_token_ids == prompt[: len(result.prompt_token_ids)]
        if mode in ("draft", "lookup"):
            assert result.outputs == plain.generate(prompt, params)[0].outputs
        for output in result.outputs:
            ids, given = result.prompt_token_ids + output.token_ids, spelled(prompt)
            if output.stop_reason != "bad_words":
                assert spelled(ids).startswith(given)
            written = spelled(ids)[len(given) :].decode(errors="replace")
            assert output.text == (written.partition(params.stop[0])[0] if params.stop else written)
            inside = max(count for count in range(len(ids) + 1) if len(spelled(ids[:count])) <= len(given))
            assert len(ids) - inside <= params.max_tokens
            crossed += spelled(ids[:inside]) != given
            for word in params.bad_words:
                pattern = word if params.bad_words_match_inside else rf"(?<![^\W_]){word}(?![^\W_])"
                assert not re.search(pattern, output.text)
            if params.structured_outputs:
                is_whole = (output.finish_reason, output.stop_reason) == ("stop", None)
                assert re.fullmatch("[a-z ]{1,9}!" if is_whole else "[a-z ]{0,9}!?", output.text)
            assert len(output.text_offsets) == len(output.token_ids)
            if params.logprobs:
                assert [each.token_id for each in output.logprobs] == output.token_ids
    assert crossed
    llm._pipeline.engine.check_integrity()
