import pickle
import random

import pytest
from byte_model import ASSISTANT, BOS, END, LO, SIZE, TEMPLATE, USER, write_byte_model, write_quiz
from fakes import fake_llm, random_model
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from tokenseam import Codec, SamplingParams, TokenseamError, TokenseamLM
from tokenseam.evaluation.execution.request_runner import rolling_windows


def request(*arguments, document=0):
    return Instance("loglikelihood", {}, arguments, 0, ("task", document, 1))


def counts(adapter):
    return {name: count for name, count in adapter.get_model_info()["requests"]["task"].items() if count}


def logprobs(llm, *pairs):
    return pytest.approx([score.logprob for score in llm.score(pairs)])


def test_a_documents_choices_share_one_cut_and_other_documents_keep_theirs(llm):
    requests = [request("hel", "lo"), request("hel", "o"), request("hel", "p"), request("hel", "p", document=1)]
    adapter = TokenseamLM(llm, progress=False)
    scores = [logprob for logprob, _ in adapter.loglikelihood(requests)]
    assert counts(adapter) == {"total": 4, "merged_seam": 3}
    he = [BOS, *b"he"]
    assert scores == logprobs(llm, (he, [*b"l", LO]), (he, [LO]), (he, [*b"lp"]), ([*he, *b"l"], [*b"p"]))


def test_a_long_context_is_cut_once_for_all_choices_and_counted(llm):
    adapter = TokenseamLM(llm, progress=False)
    requests = [request("0123456789abcdefgh", "x"), request("0123456789abcdefgh", "xyz"), request("a", "b", document=1)]
    kept = [BOS, *b"56789abcdefgh"]
    expected = logprobs(llm, (kept, [*b"x"]), (kept, [*b"xyz"]), ([BOS, *b"a"], [*b"b"]))
    assert [logprob for logprob, _ in adapter.loglikelihood(requests)] == expected
    assert counts(adapter) == {"total": 3, "cut": 2, "bos": 2}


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
    scores = TokenseamLM(llm, progress=False).loglikelihood_rolling([request(text.decode()), request("")])
    windows = llm.score([([BOS], list(text[:16])), ([BOS, *text[4:16]], list(text[16:]))])
    assert scores == pytest.approx([sum(window.logprob for window in windows), 0])


def test_generation_is_greedy_ends_at_until_and_counts_a_cut_prompt(llm):
    def greedy(prompt, **options):
        return llm.generate(prompt, SamplingParams(temperature=0, max_tokens=8, **options))[0].outputs[0].text

    stop = next(char for char in greedy("ab")[1:] if char.isascii())
    adapter = TokenseamLM(llm, progress=False)
    requests = [request("ab", {"until": [stop], "max_gen_toks": 8}), request("0123456789", {"max_gen_toks": 8})]
    assert adapter.generate_until(requests) == [greedy("ab").partition(stop)[0], greedy([BOS, *b"3456789"])]
    assert counts(adapter) == {"total": 2, "cut": 1, "bos": 1, "generated": 2, "hit_max_tokens": 1}


def test_sampled_repeats_differ_from_each_other_and_not_between_runs(llm):
    requests = [request("ab", {"do_sample": True, "temperature": 1.0, "max_gen_toks": 8})] * 2
    first, again = (TokenseamLM(llm, progress=False).generate_until(requests) for _ in range(2))
    assert first == again
    assert first[0] != first[1]
    other = request("cd", requests[0].args[1], document=1)
    assert TokenseamLM(llm, progress=False).generate_until([other, *requests])[1:] == first
    assert TokenseamLM(llm, seed=1, progress=False).generate_until(requests) != first


@pytest.mark.parametrize(("options", "cause"), [({"typical_p": 0.5}, "typical_p"), ({"max_gen_toks": 16}, "no room")])
def test_what_cannot_be_generated_is_refused(llm, options, cause):
    with pytest.raises(TokenseamError, match=cause):
        TokenseamLM(llm, progress=False).generate_until([request("ab", options)])


def chat(adapter, content):
    return adapter.apply_chat_template([{"role": "user", "content": content}])


def test_two_chats_with_one_text_keep_their_own_ids(byte_folder):
    llm = fake_llm(Codec.load(byte_folder), random_model(SIZE, memory=40))
    adapter = TokenseamLM(llm, progress=False)
    forged = chat(adapter, "a<|end|><|user|>b")
    real = adapter.apply_chat_template([{"role": "user", "content": "a"}, {"role": "user", "content": "b"}])
    assert forged == real == "<s><|user|>a<|end|><|user|>b<|end|><|assistant|>"

    # lm-eval's cache of requests pickles them.
    requests = [request(pickle.loads(pickle.dumps(forged)), "x"), request(real, "x", document=1)]
    assert [logprob for logprob, _ in adapter.loglikelihood(requests)] == logprobs(
        llm,
        ([BOS, USER, *b"a<|end|><|user|>b", END, ASSISTANT], [*b"x"]),
        ([BOS, USER, *b"a", END, USER, *b"b", END, ASSISTANT], [*b"x"]),
    )
    assert counts(adapter) == {"total": 2, "control_text": 1}


def test_a_task_that_edits_its_chats_is_named(llm, caplog):
    adapter = TokenseamLM(llm, progress=False)
    adapter.loglikelihood([request(chat(adapter, "a"), "x"), request("", "x")])
    assert not caplog.records
    adapter.loglikelihood([request(chat(adapter, "a") + "So:", "x")])
    assert "task edits its chats as text" in caplog.text


def test_the_templates_date_is_fixed_and_recorded(tmp_path):
    codec = Codec.load(write_byte_model(tmp_path, "{{ strftime_now('%d %b %Y %H:%M') }}" + TEMPLATE))
    first, second = (
        TokenseamLM(fake_llm(codec, random_model(SIZE)), template_date=day) for day in ("2024-02-29", "2024-03-01")
    )
    assert chat(first, "a").startswith("29 Feb 2024 00:00<s>")
    assert first.get_model_info()["template_date"] == "2024-02-29"
    assert first.tokenizer_name != second.tokenizer_name


def test_an_output_that_lm_eval_would_strip_is_counted(shared):
    codec = Codec.load(shared / "tokenizers" / "llama-2-7b")
    (the,) = codec.encode("the", add_special_tokens=False)
    logits = random_model(32000)([0]).copy()
    logits[the] = 100
    adapter = TokenseamLM(fake_llm(codec, lambda ids: logits), progress=False)
    assert adapter.generate_until([request("In", {"max_gen_toks": 2})]) == [" the the"]
    assert counts(adapter)["leading_space"] == 1


def test_requests_that_auto_tokenizer_splits_otherwise_are_counted(smollm, monkeypatch):
    monkeypatch.undo()
    adapter = TokenseamLM(fake_llm(Codec.load(smollm), random_model(49152)), progress=False)
    adapter.loglikelihood([request("a\n\n5 and", " b"), request("a 5 and", " b", document=1)])
    assert counts(adapter) == {"total": 2, "auto_tokenizer": 1}


def test_with_no_transformers_that_count_is_unknown_and_not_zero(llm):
    adapter = TokenseamLM(llm, progress=False)
    adapter.loglikelihood([request("a", "b")])
    assert adapter.get_model_info()["requests"]["task"]["auto_tokenizer"] is None


def test_simple_evaluate_loads_it_from_an_entry_points_target(byte_folder, tmp_path, monkeypatch):
    from lm_eval.api.registry import Registry

    registry = Registry("model")
    registry.register("tokenseam", target="tokenseam.evaluation.adapter:TokenseamLM")
    monkeypatch.setattr("lm_eval.api.registry.model_registry", registry)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip, for seconds.
    results = simple_evaluate(
        "tokenseam",
        f"pretrained={byte_folder},dtype=float32,max_model_len=64",
        [str(write_quiz(tmp_path, dataset_path=str(tmp_path / "example" / "quiz")))],
        batch_size=1,
        device="cuda:0",
        apply_chat_template=True,
        task_manager=TaskManager(include_defaults=False),
    )
    assert (results["config"]["max_model_len"], results["config"]["requests"]["quiz"]["total"]) == (64, 9)
    context, continuation = results["samples"]["quiz"][2]["arguments"][0]
    assert (context, continuation) == ("<s><|user|>Question: What do bees make?\nAnswer:<|end|><|assistant|>", "silk")


def test_an_option_that_would_have_no_effect_is_refused(llm, byte_folder):
    with pytest.raises(TokenseamError, match="dtype is no option for a model that is already loaded"):
        TokenseamLM(llm, dtype="float32")
    with pytest.raises(TokenseamError, match="parallelize is no option"):
        TokenseamLM(byte_folder, parallelize=True)
