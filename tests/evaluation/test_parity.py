"""Against lm-eval's hf backend, in float32. benchmarks/score_parity.py is the same comparison at full size."""

import importlib
from itertools import chain
from pathlib import Path

import pytest
from byte_model import write_quiz
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager

from tokenseam import LLM
from tokenseam.evaluation.adapter import Adapter
from tokenseam.evaluation.run import run_tasks


@pytest.fixture(scope="module")
def parity():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        return importlib.import_module("score_parity")


@pytest.fixture(scope="module")
def llm(smollm):
    return LLM(smollm, dtype="float32")


@pytest.fixture(scope="module")
def peer(parity, smollm):
    return parity.peers.lm_eval_hf(smollm, parity.peers.transformers_model(smollm, 2, "float32"), batch_size=4)


def test_scores_on_real_tasks(parity, llm, peer, shared):
    for documents in parity.peers.lm_eval_documents(parity.TASKS, 0, 2, shared / "datasets").values():
        compared = parity.compare(llm, peer, list(chain.from_iterable(documents)))
        assert (compared.scores, compared.unequal, compared.greedy_differs) == (8, 0, 0)


def test_rolling_scores_and_generated_text(llm, peer):
    text = [Instance("loglikelihood_rolling", {}, ("The tide came in twice a day.\n\n5 boats left.",), 0)]
    prompt = [Instance("generate_until", {}, ("One, two, three,", {"until": [" six"], "max_gen_toks": 8}), 0)]
    adapter = Adapter(llm, progress=False)
    assert adapter.loglikelihood_rolling(text) == pytest.approx(peer.loglikelihood_rolling(text), abs=0.003)
    assert adapter.generate_until(prompt) == peer.generate_until(prompt) == [" four, five,"]


def test_a_few_shot_run_draws_the_same_examples(llm, peer, tmp_path):
    # Perplexity, unlike accuracy, moves with every token of the prompt.
    task = write_quiz(
        tmp_path,
        dataset_path=str(tmp_path / "example" / "quiz"),
        output_type="loglikelihood",
        doc_to_choice=None,
        doc_to_target=" {{choices[answer]}}",
        metric_list=[{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    )
    ours = run_tasks("model", lambda: llm, [str(task)], num_fewshot=2, limit=1)
    manager = TaskManager(include_defaults=False)
    theirs = simple_evaluate(peer, tasks=[str(task)], num_fewshot=2, limit=1, task_manager=manager, bootstrap_iters=0)
    expected = theirs["results"]["quiz"]["perplexity,none"]
    assert ours["results"]["quiz"]["perplexity,none"] == pytest.approx(expected, rel=0.003)
