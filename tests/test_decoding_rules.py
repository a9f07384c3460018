"""Every rule on text holds in every decoding mode. The models are fakes; nearly all the vocabularies are real."""

import json
import random
import re
import zlib
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from fakes import fake_llm, random_model
from watching import MODES, Performance, ToyCodec, generate, llm_in, spelled

from tokenseam import Codec, SamplingParams, StructuredOutputsParams, TokenseamError
from tokenseam.text.reply import Reasoning, Reply

SPECULATIVE = ("draft", "lookup")
THINKS = Reply(fresh=True, reasoning=Reasoning("<think>", "</think>", opened_by_prompt=False))
load = cache(Codec.load)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def smol(smollm):
    return load(smollm)


@pytest.fixture
def llama(shared):
    return load(shared / "tokenizers/llama-2-7b")


@pytest.fixture(params=["smol", "llama"])
def codec(request):
    """One byte-level vocabulary, and one with a dummy space and byte fallback."""
    return request.getfixturevalue(request.param)


def words_of(text):
    return re.findall(r"[^\W_]+", text)


class TestEndOfSequence:
    def test_gpt2_stops_on_its_own_id_and_not_on_2(self, mode):
        run = Performance(mode, load("openai-community/gpt2"), [64, 2, 65, 2, 66, 50256, 67])
        assert run.output.token_ids == [64, 2, 65, 2, 66, 50256]
        assert run.ending == ("a#b#c", "stop", None)

    def test_ignore_eos(self, mode):
        run = Performance(mode, load("openai-community/gpt2"), [64, 50256, 65, 66], ignore_eos=True, max_tokens=3)
        assert (run.output.token_ids, run.ending) == ([64, 50256, 65], ("ab", "length", None))

    def test_min_tokens_puts_off_the_end(self, mode, smol):
        run = Performance(mode, smol, " one", " one two three", min_tokens=2)
        assert run.ending == (" one two three", "stop", None)

    @pytest.mark.parametrize(("include", "text"), [(False, " one two"), (True, " one two three")])
    def test_a_requested_stop_id(self, mode, smol, include, text):
        ids = spelled(smol, " one", " two", " three", " four")
        run = Performance(mode, smol, ids, stop_token_ids=[ids[2]], include_stop_str_in_output=include)
        assert (run.output.token_ids, run.ending) == (ids[:3], (text, "stop", ids[2]))


class TestDecodingToText:
    def test_indentation_after_a_prompt_keeps_all_its_spaces(self, mode, llama):
        assert Performance(mode, llama, [1678, 736], prompt=[1, 13]).output.text == "    return"

    def test_only_a_fresh_reply_loses_its_dummy_space(self, mode, llama):
        assert Performance(mode, llama, [1678, 736], reply=Reply(fresh=True)).output.text == "   return"

    @pytest.mark.parametrize("character", ["🦜", "龘"])
    def test_a_character_spread_over_tokens_is_streamed_once_and_whole(self, mode, codec, character):
        script = codec.encode_literal(character)
        assert len(script) > 1
        run = Performance(mode, codec, script, logprobs=0)
        assert [piece.text for piece in run.pieces if piece.text] == [character]
        assert b"".join(each.bytes for each in run.output.logprobs[:-1]) == character.encode()

    def test_whitespace_round_trips_and_offsets_index_the_text(self, mode, codec):
        text = "if x != y :\r\n\t\treturn    a , b . \n"
        output = Performance(mode, codec, text).output
        assert output.text == text
        tokens = [text[start:end].encode() for start, end in pairwise(output.text_offsets)]
        assert tokens == list(map(codec.table.bytes_of, output.token_ids[:-1]))

    def test_streamed_pieces_of_any_output_join_to_its_decoding(self, mode, codec):
        size = len(codec.table.token_bytes)
        noise = random_model(size)
        partial = np.array([len(data) == 1 and data[0] > 127 for data in codec.table.token_bytes])
        llm = llm_in(mode, codec, lambda ids: noise(ids) + 3 * partial)
        output, pieces = generate(llm, mode, codec.encode("Say"), Reply(fresh=True), max_tokens=30)
        assert "\ufffd" in output.text
        assert "".join(piece.text for piece in pieces) == codec.decode(output.token_ids, skip_special_tokens=True)


class TestStopStrings:
    def test_no_part_of_a_stop_string_is_streamed(self, mode, smol):
        script = spelled(smol, "A", "BC", "DEF", "G", "HI", "J", "K")
        run = Performance(mode, smol, script, stop=["DEFGHIJ"])
        assert run.ending == ("ABC", "stop", "DEFGHIJ")
        assert run.output.token_ids == script[:-1]

    def test_a_token_is_cut_where_the_stop_string_starts(self, mode):
        gpt2 = load("openai-community/gpt2")
        run = Performance(mode, gpt2, spelled(gpt2, " Why", '?"', " Because"), stop=['"'])
        assert run.ending == (" Why?", "stop", '"')

    def test_a_question_mark_that_shares_its_token_with_the_newline_is_kept(self, mode):
        toy = ToyCodec([" Why", "?\n", "Because"])
        run = Performance(mode, toy, toy.ids(" Why", "?\n", "Because"), stop=["\n"])
        assert run.ending == (" Why?", "stop", "\n")

    @pytest.mark.parametrize(("include", "text"), [(False, "one two "), (True, "one two stop")])
    def test_a_stop_string_spelled_letter_by_letter(self, mode, codec, include, text):
        script = spelled(codec, *"one two stop and on")
        run = Performance(mode, codec, script, stop=["stop", "never"], include_stop_str_in_output=include)
        assert run.ending == (text, "stop", "stop")
        assert run.output.token_ids == script[:12]
        if mode in SPECULATIVE:
            assert len(run.pieces[-1].token_ids) > 1 and run.stats.accepted_tokens >= 6

    def test_held_text_is_released_at_the_token_limit(self, mode, smol):
        run = Performance(mode, smol, spelled(smol, "A", "DEF", "G", "HI"), stop=["DEFGHIJ"], max_tokens=3)
        assert run.ending == ("ADEFG", "length", None)

    def test_a_stop_string_before_min_tokens_does_not_stop(self, mode, smol):
        run = Performance(mode, smol, " a. b c. d", stop=["."], min_tokens=3)
        assert run.ending == (" a. b c", "stop", ".")

    def test_a_stop_string_inside_reasoning_does_not_stop(self, mode, codec):
        run = Performance(mode, codec, "<think>a\nb</think>\n\nYes\nNo", stop=["\n"], reply=THINKS)
        assert run.ending == ("<think>a\nb</think>\n\nYes", "stop", "\n")


class TestBannedWords:
    def test_a_word_with_another_token_count_after_a_space(self, mode, smol):
        assert [len(smol.encode_literal(each)) for each in ("twice", " twice")] == [2, 1]
        run = Performance(mode, smol, " I ran twice today", " I ran once today", bad_words=["twice"])
        assert run.ending == (" I ran once today", "stop", None)

    def test_sequences_for_other_engines_have_no_bos_and_no_dummy_space(self, llama):
        sequences = llama.bad_words_token_ids(["the"])
        assert [278] in sequences and [1552] in sequences
        assert not any(llama.table.special_ids.intersection(ids) for ids in sequences)

    @pytest.mark.parametrize("ids", [[278], [29871, 1552]])
    def test_the_with_and_without_its_space(self, mode, llama, ids):
        run = Performance(mode, llama, [*ids, 6635], " a cat", bad_words=["the"])
        assert "the" not in words_of(run.output.text)
        assert run.output.token_ids[: len(ids)] != ids

    def test_another_word_is_chosen_and_no_stump_is_left(self, mode, codec):
        banned = [*codec.encode_literal(" We use"), *spelled(codec, " K", "uber", "net", "es", " here")]
        run = Performance(mode, codec, banned, " We use Docker here", bad_words=["Kubernetes"])
        assert run.ending == (" We use Docker here", "stop", None)

    def test_a_ban_that_never_fires_changes_nothing(self, mode, codec):
        script = spelled(codec, " cat", "al", "og", " ed", "u", "cat", "e", " C", "at")
        free, banned = (Performance(mode, codec, script, " dog", bad_words=ban, logprobs=1) for ban in ([], ["cat"]))
        assert banned.output == free.output
        assert banned.output.text == " catalog educate Cat"

    @pytest.mark.parametrize(
        ("wanted", "options"),
        [
            (" catalog", {"max_tokens": 1}),
            (" catalog", {"stop": ["alog"]}),
            (" catalog", {"bad_words_match_inside": True}),
            (" CAT", {"bad_words_ignore_case": True}),
        ],
    )
    def test_cuts_and_options_that_make_a_match(self, mode, smol, wanted, options):
        script = spelled(smol, " cat", "alog") if wanted == " catalog" else wanted
        assert Performance(mode, smol, script, " dog", bad_words=["cat"], **options).output.text == " dog"

    @pytest.mark.parametrize(("prompt", "rest"), [("A hot", " dog."), ("A hot d", "og."), ("hot" + "\t " * 60, "dog.")])
    def test_the_output_does_not_complete_what_the_prompt_began(self, mode, codec, prompt, rest):
        assert Performance(mode, codec, rest, "ish.", prompt=prompt, bad_words=["hot dog"]).output.text == "ish."

    def test_a_script_without_spaces_matches_anywhere(self, mode, codec):
        assert Performance(mode, codec, "我的猫很好", "我的 pet", bad_words=["猫"]).output.text == "我的 pet"

    def test_with_nothing_else_allowed_the_output_ends_before_the_match(self, mode, smol):
        ids = spelled(smol, " cat")
        run = Performance(mode, smol, ids * 3, bad_words=["cat"], allowed_token_ids=ids, logprobs=0)
        assert run.ending == ("", "stop", "bad_words")
        assert run.output.token_ids == run.output.logprobs == []

    @pytest.mark.parametrize("options", [{"bad_words": ["cat", " "]}, {"logit_bias": {10**6: 1}}])
    def test_a_faulty_request_alone_is_refused(self, smol, options):
        llm = fake_llm(smol, random_model(len(smol.table.token_bytes)))
        params = SamplingParams(temperature=0, max_tokens=4)
        other = llm.generate_stream("Hi", params)
        text = next(other).outputs[0].text
        with pytest.raises(TokenseamError, match=next(iter(options))):
            llm.generate("Hi", SamplingParams(**options))
        assert text + "".join(piece.outputs[0].text for piece in other) == llm.generate("Hi", params)[0].outputs[0].text


def stubborn_model(codec, word, seed):
    """Keeps writing `word`, each time in other tokens, with hidden ones between. All else is far behind."""
    table, target = codec.table, f" {word} ".encode()
    junk = np.random.default_rng(seed).standard_normal(len(table.token_bytes)).astype(np.float32) - 20
    onward = tokens_that_continue(codec, target)
    hidden = min(table.special_ids - codec.stop_token_ids)

    def logits_of(ids):
        text = b"".join(table.bytes_of(token) for token in ids[-len(target) - 8 :] if token != hidden)
        done = next(length for length in reversed(range(len(target))) if text.endswith(target[:length]))
        noise = np.random.default_rng([seed, zlib.crc32(np.array(ids).tobytes())])
        logits = junk.copy()
        logits[onward[done]] = noise.normal(0, 2, len(onward[done]))
        logits[hidden] = noise.normal(-4, 2)
        return logits

    return logits_of


@cache
def tokens_that_continue(codec, target):
    inside = [(token, data) for token, data in enumerate(codec.table.token_bytes) if data and data in target]
    return [[token for token, data in inside if target[done:].startswith(data)] for done in range(len(target))]


class TestStubbornModel:
    @pytest.mark.parametrize("word", ["the", "twice", "hot dog", "café", "猫"])
    def test_it_never_gets_the_word_out(self, codec, word):
        spaced = re.escape(word).replace(r"\ ", r"\s+")
        pattern = re.compile(word if word == "猫" else rf"(?<![^\W_]){spaced}(?![^\W_])")
        rng, prompt, spellings = random.Random(word), codec.encode("Say:"), set()
        for seed in range(3):
            model = stubborn_model(codec, word, seed)
            free, _ = generate(llm_in("sampled", codec, model), "sampled", prompt, max_tokens=24)
            if pattern.search(free.text):
                spellings.add(tuple(free.token_ids))
            options = {
                "bad_words": [word],
                "max_tokens": rng.randint(3, 14),
                "stop": rng.choice([[], ["e "], ["s", "g t"]]),
                "frequency_penalty": rng.choice([0, 0.5]),
                "logprobs": 0,
            }
            outputs = {mode: generate(llm_in(mode, codec, model), mode, prompt, **options)[0] for mode in MODES}
            for mode, output in outputs.items():
                assert not pattern.search(output.text), (mode, seed, options)
                assert codec.decode(prompt + output.token_ids, True).removeprefix("Say:").startswith(output.text)
                assert [each.token_id for each in output.logprobs] == output.token_ids
                for position, each in enumerate(output.logprobs):
                    logits = model(prompt + output.token_ids[:position])
                    assert each.logprob == pytest.approx(logits[each.token_id] - np.log(np.exp(logits).sum()), abs=1e-3)
            for mode in SPECULATIVE:
                assert outputs[mode] == outputs["greedy"], (mode, seed, options)
                sampled, _ = generate(llm_in(mode, codec, model), "sampled", prompt, **options)
                assert sampled == outputs["sampled"], (mode, seed, options)
        assert len(spellings) == 3

    def test_no_tokenization_gets_through(self, mode, smol):
        def tokenizations(text):
            if not text:
                yield []
            for length in range(1, len(text) + 1):
                if text[:length] in smol.table.token_bytes:
                    yield from (spelled(smol, text[:length]) + rest for rest in tokenizations(text[length:]))

        scripts = list(tokenizations(b" cat."))
        assert len(scripts) == 8
        assert Performance(mode, smol, *scripts[3:], " dog.").output.text == " cat."
        output = Performance(mode, smol, *scripts, " dog.", bad_words=["cat"]).output
        assert "cat" not in words_of(output.text)


SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def fits_schema(text):
    value = json.loads(text)
    return list(value) == ["name", "age"] and len(value["name"]) <= 6 and value["age"] in range(100)


class TestStructuredOutput:
    @pytest.mark.parametrize("fresh", [False, True])
    @pytest.mark.parametrize(
        ("shape", "fits"),
        [
            ({"json": SCHEMA}, fits_schema),
            ({"regex": r"[0-9]{3}-[a-c猫]{2,4}"}, re.compile(r"[0-9]{3}-[a-c猫]{2,4}").fullmatch),
            ({"choice": ["yes", " no", "🦜 maybe"]}, ["yes", " no", "🦜 maybe"].__contains__),
            ({"grammar": 'start: "(" /[0-9]/ ("+" /[0-9]/)? ")"'}, re.compile(r"\(\d(\+\d)?\)").fullmatch),
            ({"grammar": 'root ::= "is " ("on" | "off")'}, re.compile("is (on|off)").fullmatch),
        ],
        ids=["schema", "regex", "choice", "lark", "gbnf"],
    )
    def test_a_random_model_is_held_to_the_shape(self, codec, shape, fits, fresh):
        # Like a real model's, its embedding table is padded.
        model = random_model(len(codec.table.token_bytes) + 64)
        options = {"structured_outputs": StructuredOutputsParams(**shape), "max_tokens": 60}
        prompt, reply = codec.encode("Say:"), Reply(fresh=fresh)
        outputs = {mode: generate(llm_in(mode, codec, model), mode, prompt, reply, **options)[0] for mode in MODES}
        for mode, output in outputs.items():
            assert (output.finish_reason, output.stop_reason) == ("stop", None), mode
            assert fits(output.text), (mode, output.text)
        assert outputs["draft"] == outputs["lookup"] == outputs["greedy"]

    def test_any_json_object(self, mode, codec):
        text = '{"a": [1, {"b": null}]}'
        shape = StructuredOutputsParams(json_object=True)
        run = Performance(mode, codec, "Sure!", text + " Done", text, structured_outputs=shape)
        assert run.ending == (text, "stop", None)

    def test_the_grammar_rewinds_with_a_ban(self, mode, codec):
        first, second = ('{"name": "' + name + '", "age": 3}' for name in ("Tom Ka", "Bob"))
        shape = StructuredOutputsParams(json=SCHEMA)
        run = Performance(mode, codec, first, second, structured_outputs=shape, bad_words=["Tom Ka"])
        assert run.ending == (second, "stop", None)

    def test_a_ban_leaves_the_other_choice(self, mode, codec):
        shape = StructuredOutputsParams(choice=["cat", "dog"])
        run = Performance(mode, codec, "cat", structured_outputs=shape, bad_words=["cat"])
        assert run.ending == ("dog", "stop", None)

    def test_a_grammar_that_forces_a_banned_word_ends_before_it(self, mode, codec):
        shape = StructuredOutputsParams(regex="a cat sat")
        run = Performance(mode, codec, "a cat sat", structured_outputs=shape, bad_words=["cat"])
        assert run.ending == ("a", "stop", "bad_words")

    def test_a_ban_that_refuses_the_only_way_on_is_named(self, mode, smol):
        ids = spelled(smol, "a", " cat")
        options = {"bad_words": ["cat"], "bad_words_match_inside": True, "allowed_token_ids": ids}
        run = Performance(mode, smol, ids, structured_outputs=StructuredOutputsParams(regex="a cat"), **options)
        assert run.ending == ("a", "stop", "bad_words")

    def test_a_structure_cut_by_the_token_limit_says_so(self, mode, smol):
        shape = StructuredOutputsParams(regex="[a-z ]+!")
        run = Performance(mode, smol, " one two three!", structured_outputs=shape, max_tokens=2)
        assert run.ending == (" one two", "length", None)

    def test_the_grammar_waits_for_the_end_of_reasoning(self, mode, codec):
        thought = codec.encode_literal("<think>Say no? No!</think>")
        scripts = [thought + codec.encode_literal(answer) for answer in ("Well", "yes")]
        run = Performance(
            mode, codec, *scripts, structured_outputs=StructuredOutputsParams(choice=["yes", "no"]), reply=THINKS
        )
        assert run.ending == ("<think>Say no? No!</think>yes", "stop", None)


def test_random_rules_together_under_constant_rewinds():
    """A few tokens make every rule fire often, inside drafts that are partly right."""
    pieces = ["a", "b", " ", " a", " b", "a b", "b.", "."]
    codec, rng = ToyCodec(pieces), random.Random(0)
    size, ids = len(codec.table.token_bytes), [0, 1, *codec.ids(*pieces)]
    rare = np.where(np.isin(np.arange(size), ids[1:]), 0, -30).astype(np.float32)
    rare[0] = -3
    target, error = random_model(size, memory=2), random_model(size, memory=1, spread=0.7)

    def model(ids):
        return target(ids) + rare

    plain = fake_llm(codec, model)
    guessing = [fake_llm(codec, model, lambda ids: model(ids) + error(ids)), fake_llm(codec, model, prompt_lookup=True)]
    reasons = set()
    for case in range(200):
        bans, regex = rng.sample(["a", "ab", "b a", "a b b", "b.", "ba"], 2), rng.choice([None, None, "[ab ]{2,9}[.]"])
        options = {
            "bad_words": bans,
            "stop": rng.sample(["bb", ". a", "a a a"], rng.randint(0, 1)),
            "structured_outputs": regex and StructuredOutputsParams(regex=regex),
            "allowed_token_ids": rng.choice([None, None, rng.sample(ids, 3)]),
            "repetition_penalty": rng.choice([1, 1.3]),
            "max_tokens": rng.randint(1, 24),
            "logprobs": 1,
            "n": 2,
        }
        prompt = rng.choices(ids[2:], k=12)
        params = SamplingParams(temperature=rng.choice([0, 1]), seed=case, **options)
        outputs = plain.generate(prompt, params)[0].outputs
        for llm in guessing:
            assert llm.generate(prompt, params)[0].outputs == outputs, case
        beams = plain.generate(prompt, SamplingParams(num_beams=4, **options))[0].outputs
        assert beams, case
        for output in outputs + beams:
            spaced = re.sub(" +", " ", output.text)
            assert not any(re.search(rf"\b{re.escape(ban)}(?<!\w(?=\w))", spaced) for ban in bans), case
            assert [each.token_id for each in output.logprobs] == output.token_ids, case
            reasons.add((output.finish_reason, output.stop_reason))
            if regex and (output.finish_reason, output.stop_reason) == ("stop", None):
                assert re.fullmatch(regex, output.text), case
    assert {("stop", None), ("stop", "bb"), ("stop", "bad_words"), ("length", "structured_outputs")} < reasons
    for llm in guessing:
        llm._pipeline.engine.check_integrity()
        assert 0 < llm.stats.accepted_tokens < llm.stats.drafted_tokens
