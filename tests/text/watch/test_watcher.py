import pytest
from watching import CALL, EOS, MODES, PAD, Performance, ToyCodec, feed, stream, watch

from tokenseam import SamplingParams, TokenseamError
from tokenseam.text.reply import Reasoning, Reply
from tokenseam.text.watch.rules import compile_rules
from tokenseam.watcher import Verdict

CODEC = ToyCodec([" a", "DEF", "HI", "?\n", "abc"], dummy_space=True)
PARROT = [bytes([byte]) for byte in "🦜".encode()]


@pytest.mark.parametrize(
    ("prompt", "reply", "text"), [("x", Reply(), " a a"), ([PAD], Reply(), "a a"), ("x", Reply(fresh=True), "a a")]
)
def test_the_dummy_space_goes_only_at_the_start_of_a_sequence_or_a_fresh_reply(prompt, reply, text):
    assert "".join(stream(watch(CODEC, prompt, reply), [PAD, *CODEC.ids(" a", " a")])) == text


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, ""),
        ({"reply": Reply(shown_ids=frozenset([CALL]))}, "<call>"),
        ({"skip_special_tokens": False}, "<pad><call>"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "<pad><call><eos>"),
    ],
)
def test_which_special_tokens_show(options, text):
    assert "".join(stream(watch(CODEC, **options), [PAD, CALL, EOS])) == text


def test_the_tokens_of_one_character_share_its_offset():
    watcher, ids = watch(CODEC), CODEC.ids("abc", *PARROT, b"\xf0", "x")
    feed(watcher, ids)
    assert watcher.take() == ("abc🦜\ufffdx", ids, [0, 3, 3, 3, 3, 4, 5])


def test_the_output_ends_a_character_that_the_prompt_began():
    assert stream(watch(CODEC, CODEC.ids("x", *PARROT[:2])), CODEC.ids(*PARROT[2:])) == ["", "🦜"]


def test_a_character_that_the_limit_cuts_is_replaced():
    assert stream(watch(CODEC, max_tokens=2), CODEC.ids(*PARROT)) == ["", "\ufffd"]


def test_an_id_in_the_padding_spells_nothing():
    assert stream(watch(CODEC), [10_000, *CODEC.ids("x")]) == ["", "x"]


def test_the_start_of_a_stop_string_is_held_until_it_is_ruled_out():
    ids = CODEC.ids("abc", "DEF", "G", "x", "DEF", "G", "HI", "J")
    assert stream(watch(CODEC, stop=["DEFGHIJ"]), ids) == ["abc", "", "", "DEFGx", "", "", "", ""]


@pytest.mark.parametrize(("stops", "text", "reason"), [(["abc", "b"], "a", "b"), (["c", "bc"], "a", "bc")])
def test_the_first_stop_string_to_end_wins_and_then_the_longest(stops, text, reason):
    watcher = watch(CODEC, stop=stops)
    assert feed(watcher, CODEC.ids("abc")) is Verdict.STOP
    assert (watcher.take()[0], watcher.stop_reason) == (text, reason)


def test_a_stop_string_does_not_start_in_the_prompt():
    assert stream(watch(CODEC, "DEF", stop=["DEFG"]), CODEC.ids("G", "x")) == ["G", "x"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("least", "text"), [(0, "x"), (2, "xy")])
def test_a_stop_string_that_names_a_hidden_token_stops_at_it(mode, least, text):
    script = CODEC.ids("x", "<call>", "y", "<call>", "z")
    assert Performance(mode, CODEC, script, stop=["<call>"], min_tokens=least).ending == (text, "stop", "<call>")


def test_a_named_token_inside_reasoning_does_not_stop():
    watcher = watch(CODEC, reply=Reply(reasoning=Reasoning("[", "]", opened_by_prompt=True)), stop=["<call>"])
    assert "".join(stream(watcher, CODEC.ids("<call>", "]", "x", "<call>", "y"))) == "]x"


def test_a_stop_at_the_token_limit_is_a_stop():
    watcher = watch(CODEC, max_tokens=1, stop=["\n"])
    assert (stream(watcher, CODEC.ids("?\n")), watcher.finish_reason) == (["?"], "stop")


def test_min_tokens_with_only_stop_ids_allowed_is_refused():
    with pytest.raises(TokenseamError, match="min_tokens cannot work with allowed_token_ids"):
        watch(CODEC, min_tokens=1, allowed_token_ids=[EOS])
    assert feed(watch(CODEC, min_tokens=1, allowed_token_ids=[EOS], ignore_eos=True), [EOS]) is Verdict.GO_ON


def test_a_stop_id_outside_the_vocabulary_is_refused():
    with pytest.raises(TokenseamError, match="stop_token_ids holds 9999"):
        watch(CODEC, stop_token_ids=[9999])


def test_requests_with_the_same_bans_compile_them_once():
    first, second = (compile_rules(CODEC, SamplingParams(bad_words=["a", "b"], seed=seed), [EOS]) for seed in (1, 2))
    assert first.bans is second.bans
