import random

import pytest
from byte_model import BOS, LO, SIZE, write_byte_model
from fakes import fake_llm, random_model
from lm_eval.api.instance import Instance
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from tokenseam import Codec, SamplingParams, TokenseamError
from tokenseam.evaluation.adapter import Adapter, rolling_windows


@pytest.fixture
def llm(tmp_path):
    return fake_llm(Codec.load(write_byte_model(tmp_path)), random_model(SIZE), window=16)


def request(*arguments, document=0):
    return Instance("loglikelihood", {}, arguments, 0, ("task", document, 1))


def logprobs(llm, *pairs):
    return pytest.approx([score.logprob for score in llm.score(pairs)])


def test_a_documents_choices_share_one_cut_and_other_documents_keep_theirs(llm):
    requests = [request("hel", "lo"), request("hel", "o"), request("hel", "p"), request("hel", "p", document=1)]
    scores = [logprob for logprob, _ in Adapter(llm, progress=False).loglikelihood(requests)]
    he = [BOS, *b"he"]
    assert scores == logprobs(llm, (he, [*b"l", LO]), (he, [LO]), (he, [*b"lp"]), ([*he, *b"l"], [*b"p"]))


def test_a_long_context_is_cut_once_for_all_choices_and_counted(llm):
    adapter = Adapter(llm, progress=False)
    requests = [request("0123456789abcdefgh", "x"), request("0123456789abcdefgh", "xyz"), request("a", "b", document=1)]
    kept = [BOS, *b"56789abcdefgh"]
    expected = logprobs(llm, (kept, [*b"x"]), (kept, [*b"xyz"]), ([BOS, *b"a"], [*b"b"]))
    assert [logprob for logprob, _ in adapter.loglikelihood(requests)] == expected
    assert (adapter.requests["task"], adapter.cut_requests["task"]) == (3, 2)


def test_rolling_windows_are_lm_evals_and_keep_bos():
    draw = random.Random(0)
    for _ in range(200):
        ids, window = list(range(10, 10 + draw.randrange(40))), draw.randrange(2, 12)
        theirs = map(make_disjoint_window, get_rolling_token_windows(ids, 1, window, 1))
        assert list(rolling_windows([1], ids, window, [])) == list(theirs)
        windows = list(rolling_windows([1], ids, window, [1]))
        assert [token for _, scored in windows for token in scored] == ids
        assert all(context[0] == 1 and len(context + scored) <= window + 1 for context, scored in windows)


def test_a_rolling_score_sums_its_windows(llm):
    text = b"0123456789abcdefghij"
    scores = Adapter(llm, progress=False).loglikelihood_rolling([request(text.decode()), request("")])
    windows = llm.score([([BOS], list(text[:16])), ([BOS, *text[4:16]], list(text[16:]))])
    assert scores == pytest.approx([sum(window.logprob for window in windows), 0])


def test_generation_is_greedy_ends_at_until_and_counts_a_cut_prompt(llm):
    def greedy(prompt, **options):
        return llm.generate(prompt, SamplingParams(temperature=0, max_tokens=8, **options))[0].outputs[0].text

    stop = next(char for char in greedy("ab")[1:] if char.isascii())
    adapter = Adapter(llm, progress=False)
    requests = [request("ab", {"until": [stop], "max_gen_toks": 8}), request("0123456789", {"max_gen_toks": 8})]
    assert adapter.generate_until(requests) == [greedy("ab").partition(stop)[0], greedy([BOS, *b"3456789"])]
    assert adapter.cut_requests["task"] == 1


def test_sampled_repeats_differ_from_each_other_and_not_between_runs(llm):
    requests = [request("ab", {"do_sample": True, "temperature": 1.0, "max_gen_toks": 8})] * 2
    first, again = (Adapter(llm, progress=False).generate_until(requests) for _ in range(2))
    assert first == again
    assert first[0] != first[1]


@pytest.mark.parametrize(("options", "cause"), [({"typical_p": 0.5}, "typical_p"), ({"max_gen_toks": 16}, "no room")])
def test_what_cannot_be_generated_is_refused(llm, options, cause):
    with pytest.raises(TokenseamError, match=cause):
        Adapter(llm, progress=False).generate_until([request("ab", options)])
