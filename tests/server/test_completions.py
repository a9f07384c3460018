"""/v1/completions through the official client."""

import re
import threading
from collections import defaultdict

import numpy as np
import pytest
from byte_model import BOS, END, LO, SIZE, USER
from fakes import fake_llm, random_model
from openai import BadRequestError
from serving import fake_pipeline, serve_pipeline

from tokenseam import SamplingParams
from tokenseam.params import StructuredOutputsParams
from tokenseam.server import json_text, response

LETTERS = list(b"abcde ")


def complete(client, prompt, **fields):
    return client.completions.create(model="fake", prompt=prompt, extra_body=fields)


def streamed(client, prompt, **fields):
    """Each choice's chunks, and the usage."""
    *chunks, last = client.completions.create(
        model="fake", prompt=prompt, stream=True, stream_options={"include_usage": True}, extra_body=fields
    )
    assert last.choices == []
    assert {chunk.id for chunk in chunks} == {last.id}
    by_index = defaultdict(list)
    for chunk in chunks:
        by_index[chunk.choices[0].index] += chunk.choices
    return [by_index[index] for index in range(len(by_index))], last.usage


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (same, same)
        for same in (
            {"temperature": 0},
            {"top_k": 3},
            {"top_p": 0.3},
            {"min_p": 0.5},
            {"repetition_penalty": 3.0},
            {"presence_penalty": 2},
            {"frequency_penalty": 2},
            {"no_repeat_ngram_size": 2},
            {"stop": "b"},
            {"stop": ["b", "ca"], "include_stop_str_in_output": True},
            {"stop_token_ids": [98], "min_tokens": 9},
            {"bad_words": ["A"], "bad_words_ignore_case": True, "bad_words_match_inside": True},
            {"allowed_token_ids": [END, USER], "ignore_eos": True, "skip_special_tokens": False},
        )
    ]
    + [
        ({"logit_bias": {"97": 9}}, {"logit_bias": {97: 9}}),
        ({"use_beam_search": True, "length_penalty": 2}, {"num_beams": 2, "length_penalty": 2}),
        ({"use_beam_search": True, "best_of": 5}, {"num_beams": 5}),
        ({"use_beam_search": True, "n": 1}, {"temperature": 0, "n": 1}),
        ({"structured_outputs": {"regex": "a+b"}}, {"structured_outputs": StructuredOutputsParams(regex="a+b")}),
    ],
)
def test_each_option_does_what_it_does_in_the_library(client, byte_codec, fields, options):
    base = {
        "seed": 5,
        "n": 2,
        "max_tokens": 20,
        "allowed_token_ids": [*LETTERS, *([END] * ("structured_outputs" in fields))],
    }
    llm = fake_llm(byte_codec, random_model(SIZE))
    plain, expected = (llm.generate("hi", SamplingParams(**base | each))[0].outputs for each in ({}, options))
    assert expected != plain
    choices = complete(client, "hi", **base | fields, return_token_ids=True).choices
    assert [(each.text, each.token_ids, each.finish_reason, each.stop_reason) for each in choices] == [
        (each.text, each.token_ids, each.finish_reason, each.stop_reason) for each in expected
    ]


def test_a_batch_numbers_its_choices_and_counts_every_prompt(client):
    prompts = ["one", "three", "x"]
    reply = complete(client, prompts, n=2, max_tokens=3, ignore_eos=True, return_token_ids=True)
    assert [(each.index, bytes(each.prompt_token_ids[1:]).decode()) for each in reply.choices] == list(
        enumerate(["one", "one", "three", "three", "x", "x"])
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (12, 18, 30)


@pytest.mark.parametrize(
    ("prompt", "fields", "ids"),
    [("lo", {}, [BOS, LO]), ("lo", {"add_special_tokens": False}, [LO]), ([LO], {}, [LO]), ([[LO]], {}, [LO])],
)
def test_only_text_gets_a_bos(client, prompt, fields, ids):
    assert complete(client, prompt, max_tokens=1, return_token_ids=True, **fields).choices[0].prompt_token_ids == ids


def test_max_tokens_is_sixteen_unless_null(client):
    assert complete(client, "a", ignore_eos=True).usage.completion_tokens == 16
    assert complete(client, [97] * 2020, ignore_eos=True, max_tokens=None).usage.completion_tokens == 28


def test_no_tokens_are_generated_for_max_tokens_zero(client):
    reply = complete(client, "abc", max_tokens=0, n=2)
    assert [(each.text, each.finish_reason) for each in reply.choices] == [("", "length")] * 2
    assert reply.usage.completion_tokens == 0
    (scored,) = complete(client, "abc", max_tokens=0, echo=True, logprobs=0).choices
    assert (scored.text, scored.logprobs.tokens) == ("abc", ["<s>", "a", "b", "c"])


def test_usage_tells_the_cached_tokens(client):
    first, second = (complete(client, [7] * 30 + [end], max_tokens=1).usage for end in (1, 2))
    assert (first.prompt_tokens_details.cached_tokens, second.prompt_tokens_details.cached_tokens) == (0, 30)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_joins_to_the_whole_reply(client, seed, echo):
    # Random bytes make broken characters, and partial stop strings hold some outputs back.
    fields = {"seed": seed, "echo": echo, "n": 3, "logprobs": 2, "max_tokens": 30, "return_token_ids": True}
    fields |= {"stop": ["ab", "aé"], "logit_bias": {"97": 6}}
    whole = complete(client, ["día", "\u2028"], **fields)
    choices, usage = streamed(client, ["día", "\u2028"], **fields)
    assert (usage.prompt_tokens, usage.completion_tokens) == (whole.usage.prompt_tokens, whole.usage.completion_tokens)
    for parts, choice in zip(choices, whole.choices, strict=True):
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name, values in choice.logprobs:
            assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_a_stream_keeps_the_text_held_for_a_stop_string_that_never_came(saying):
    (parts,), _ = streamed(saying("abcDEFGH", cue=":"), ":", stop="DEFGHIJ", max_tokens=6)
    assert ([part.text for part in parts], parts[-1].finish_reason) == (["a", "b", "c", "DEF"], "length")


@pytest.mark.parametrize("beams", [{"temperature": 0}, {"use_beam_search": True, "n": 2}])
def test_bans_stops_and_biases_hold_with_and_without_beams(saying, beams):
    client = saying("a slow cat sat", cue=":")
    assert complete(client, ":", **beams).choices[0].text == "a slow cat sat"
    assert complete(client, ":", stop="cat", **beams).choices[0].text == "a slow "
    assert not re.search(r"\bslow\b", complete(client, ":", bad_words=["slow"], **beams).choices[0].text)
    assert "w" not in complete(client, ":", logit_bias={str(ord("w")): -100}, **beams).choices[0].text


def test_lm_evals_request_gets_an_entry_for_each_prompt_token_and_one_more_even_for_eos(saying):
    prompts = [[BOS, *b":abc"], [BOS, *b":ax"]]
    reply = complete(saying("abc", cue=":"), prompts, echo=True, logprobs=1, max_tokens=1, temperature=0)
    right, wrong = (choice.logprobs for choice in reply.choices)
    assert right.tokens == ["<s>", ":", "a", "b", "c", "<|end|>"]
    assert [len(values) for _, values in right] == [6] * 4
    assert right.token_logprobs[0] is right.top_logprobs[0] is None
    assert right.token_logprobs[2:] == [max(top.values()) for top in right.top_logprobs[2:]]
    assert wrong.top_logprobs[3] == {"b": pytest.approx(0, abs=1e-5), "x": pytest.approx(-30)}
    assert wrong.token_logprobs[3] == pytest.approx(-30)


def test_offsets_index_the_echoed_text(saying):
    (choice,) = complete(saying("ö slow", cue=":"), "<|user|>é:", echo=True, logprobs=0, temperature=0).choices
    assert choice.text == "<|user|>é:ö slow"
    assert choice.logprobs.text_offset == [0, 0, 8, 8, 9, 10, 10, 11, 12, 13, 15, 16]


def test_an_echo_writes_a_character_that_spans_prompt_and_output_once(saying):
    (choice,) = complete(saying("é!", cue=":"), [58, 0xC3], echo=True, logprobs=0, temperature=0).choices
    assert (choice.text, choice.logprobs.text_offset) == (":é!", [0, 1, 1, 2, 3])


def test_parts_of_characters_keep_their_own_keys(client):
    logprobs = complete(client, "a", logprobs=20, max_tokens=5, temperature=0).choices[0].logprobs
    assert [len(top) for top in logprobs.top_logprobs] == [20] * 5
    assert any(key.startswith("bytes:\\x") for key in logprobs.top_logprobs[0])
    assert logprobs.token_logprobs == [max(top.values()) for top in logprobs.top_logprobs]


def test_of_two_tokens_with_one_spelling_the_better_keeps_the_key(byte_codec):
    # Ids past the vocabulary, in a padded embedding table, all spell nothing.
    logits = np.zeros(SIZE + 2, np.float32)
    logits[[SIZE + 1, SIZE, 0]] = 9, 8, -np.inf
    with serve_pipeline(fake_pipeline(byte_codec, lambda _: logits, vocab_size=SIZE + 2)) as served:
        fields = {"max_tokens": 1, "logprobs": 2, "temperature": 0, "echo": True}
        by_text = complete(served.openai, [1, 0], **fields).choices[0].logprobs
        by_id = complete(served.openai, [1, 0], **fields, return_tokens_as_token_ids=True).choices[0].logprobs
    best = by_text.token_logprobs[-1]
    assert by_text.top_logprobs[-1] == {"": best}
    assert by_id.top_logprobs[-1] == {f"token_id:{SIZE + 1}": best, f"token_id:{SIZE}": pytest.approx(best - 1)}
    assert by_text.token_logprobs[1] == -9999


def test_prompt_logprobs_have_vllms_shape(saying):
    (choice,) = complete(saying("ab", cue=":"), [58, 97, 120], prompt_logprobs=1, max_tokens=1).choices
    sure, unlikely = pytest.approx(0, abs=1e-5), pytest.approx(-30)
    assert choice.prompt_logprobs == [
        None,
        {"97": {"logprob": sure, "rank": 1, "decoded_token": "a"}},
        {
            "120": {"logprob": unlikely, "rank": None, "decoded_token": "x"},
            "98": {"logprob": sure, "rank": 1, "decoded_token": "b"},
        },
    ]


def test_an_overlong_prompt_is_refused_with_both_lengths(client):
    with pytest.raises(BadRequestError, match=r"3000 tokens.*2048 tokens"):
        complete(client, [97] * 3000, stream=False)
    with pytest.raises(BadRequestError, match=r"2048 tokens > 2047 maximum.*2048 tokens"):
        client.completions.create(model="fake", prompt=[[97], [97] * 2048], stream=True)


@pytest.mark.parametrize(("bias", "tokens", "offsets"), [(100, ["lo"], [4]), (-100, ["l", "x"], [4, 5])])
def test_token_healing_with_echo(client, bias, tokens, offsets):
    fields = {
        "max_tokens": 1,
        "temperature": 0,
        "logit_bias": {str(LO): bias, str(ord("x")): 50},
        "logprobs": 0,
        "n": 2,
    }
    added = "".join(tokens)[1:]
    assert [each.text for each in complete(client, "é hel", token_healing=True, **fields).choices] == [added] * 2
    for choice in complete(client, "é hel", token_healing=True, echo=True, **fields).choices:
        assert (choice.text, choice.logprobs.tokens[3:]) == ("é hel" + added, [" ", "h", "e", *tokens])
        assert choice.logprobs.text_offset == [0, 0, 0, 1, 2, 3, *offsets]
        assert len(choice.logprobs.token_logprobs) == len(choice.logprobs.tokens)
    for chunks in streamed(client, "é hel", token_healing=True, echo=True, **fields)[0]:
        assert "".join(chunk.text for chunk in chunks) == "é hel" + added
        assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset][6:] == offsets


def test_a_prompt_is_cut_as_asked_and_its_output_ends_with_the_window(random_server):
    request = {"prompt": [97, 98] * 1500, "max_tokens": 99, "ignore_eos": True, "truncate_prompt_tokens": 2045}
    reply = random_server.http.post("/v1/completions", json=request | {"echo": True}).json()
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (2045, 3)
    assert (reply["choices"][0]["text"][:2], reply["choices"][0]["finish_reason"]) == ("ba", "length")


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_is_encoded_in_short_steps_off_the_event_loop(random_server, monkeypatch, stream):
    """While the encoder runs, no other thread does, so one call for the whole reply would hold up /health."""
    encode, steps = json_text.to_json, []

    def recording(value):
        steps.append((len(text := encode(value)), threading.current_thread().name.startswith("asyncio")))
        return text

    for module in (json_text, response):
        monkeypatch.setattr(module, "to_json", recording)
    request = {"prompt": [97, 98] * 600, "n": 2, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": stream}
    size = len(random_server.http.post("/v1/completions", json=request).raise_for_status().content)
    assert max(length for length, _ in steps) < size / 8
    assert all(is_off_the_loop for length, is_off_the_loop in steps if length > 1000)


def test_logprob_token_ids_take_the_place_of_the_likeliest(client):
    fields = {"max_tokens": 1, "allowed_token_ids": [42], "return_tokens_as_token_ids": True}
    listed = fields | {"logprobs": 1, "logprob_token_ids": [7, 9, 8]}
    (top,) = complete(client, [5], **listed).choices[0].logprobs.top_logprobs
    scored = complete(client, [[5, token] for token in (7, 8, 9, 42)], **fields, logprobs=0, echo=True).choices
    assert top == pytest.approx({each.logprobs.tokens[1]: each.logprobs.token_logprobs[1] for each in scored})
    assert list(top.values())[:3] == sorted(list(top.values())[:3], reverse=True)
    assert streamed(client, [5], **listed)[0][0][0].logprobs.top_logprobs == [top]
    for wrong, cause in (({"logprobs": None}, "only with logprobs"), ({"logprob_token_ids": [SIZE]}, "outside the")):
        with pytest.raises(BadRequestError, match=cause):
            complete(client, [5], **listed | wrong)
