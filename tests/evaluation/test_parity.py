"""Against stock lm-eval with its hf backend, in float32. benchmarks/score_parity.py compares at full size."""

import functools
import json
from itertools import chain

import datasets
import pytest
from byte_model import QUESTIONS, TEMPLATE, write_byte_model, write_quiz
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager

from tokenseam import LLM, TokenseamLM
from tokenseam.evaluation.execution.request_runner import RequestRunner
from tokenseam.evaluation.execution.work import local_model
from tokenseam.evaluation.run import grade
from tokenseam.evaluation.settings import EvalSettings, Seeds
from tokenseam.evaluation.suites.lm_eval_internals import OWN_TASKS
from tokenseam.evaluation.suites.question_suite import QuestionSuite
from tokenseam.evaluation.suites.task_loading import _data_sets_from
from tokenseam.evaluation.suites.task_suite import TaskSuite

FOLDERS = ["arc", "mmlu/default", "gsm8k", "lambada", "wikitext", "piqa", "winogrande", "hellaswag"]
WITH_EXAMPLES = [
    "arc_easy",
    "arc_challenge",
    "mmlu_anatomy",
    "gsm8k",
    "lambada_openai",
    "piqa",
    "winogrande",
    "hellaswag",
]
EVERY_TASK = [*WITH_EXAMPLES, "wikitext"]
GENERATION = {"max_gen_toks": 8}
MODES = {
    "0-shot": (EVERY_TASK, {"num_fewshot": 0}),
    "few-shot": (WITH_EXAMPLES, {"num_fewshot": 2}),
    "chat": (EVERY_TASK, {"num_fewshot": 0, "apply_chat_template": True}),
    "few-shot chat": (
        WITH_EXAMPLES,
        {"num_fewshot": 1, "apply_chat_template": True, "system_instruction": "Be brief."},
    ),
    "one turn": (["arc_easy", "gsm8k"], {"num_fewshot": 1, "apply_chat_template": True, "fewshot_as_multiturn": False}),
}


@pytest.fixture(scope="module")
def parity(benchmark_module):
    return benchmark_module("score_parity")


def both(parity, model, **options):
    theirs = parity.peers.transformers_model(model, 1, "float32")
    return LLM(model, dtype="float32", **options), parity.peers.lm_eval_hf(str(model), theirs, batch_size=4)


@pytest.fixture(scope="module")
def tiny(parity, tmp_path_factory):
    """With no BOS before plain text, as lm-eval scores that BOS in a rolling request."""
    folder = write_byte_model(tmp_path_factory.mktemp("tiny"), TEMPLATE, max_position_embeddings=4096)
    file = folder / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"post_processor": None}))
    return both(parity, folder)


@pytest.fixture(scope="module")
def real(parity, smollm):
    return both(parity, smollm)


@pytest.fixture(scope="module")
def stock_manager():
    return TaskManager(include_path=[OWN_TASKS / folder for folder in FOLDERS], include_defaults=False)


@functools.cache
def first_rows(path, name, load=datasets.load_dataset):
    """Of each split, and of wikitext's pages enough for two windows."""
    splits = {split: rows.select(range(min(len(rows), 20))) for split, rows in load(path, name).items()}
    if "wikitext" in path:
        return datasets.DatasetDict(splits).map(lambda row: {"page": row["page"][:5000]})
    return datasets.DatasetDict(splits)


@pytest.fixture(autouse=True)
def quick(monkeypatch, stock_manager):
    monkeypatch.setattr(
        "tokenseam.evaluation.suites.task_loading.cached_index", lambda folder: dict(stock_manager.task_index)
    )
    monkeypatch.setattr(datasets, "load_dataset", first_rows)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip, for seconds.
    monkeypatch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *arguments, **options: 0.0)


def ours(llm, suite, settings):
    return grade([suite], RequestRunner(local_model(llm), keep_samples=True, progress=False), settings)


def close_to(value, **tolerance):
    if isinstance(value, dict):
        return {key: close_to(item, **tolerance) for key, item in value.items()}
    return pytest.approx(value, **tolerance) if isinstance(value, float | tuple) else value


def assert_equal(run, stock, names):
    assert set(run.samples) == set(stock["samples"]) == set(names)
    for name in names:
        assert run.results["results"][name] == close_to(stock["results"][name], rel=0.002), name
        for mine, other in zip(run.samples[name], stock["samples"][name], strict=True):
            assert mine["arguments"] == other["arguments"]
            for arguments, (answer,), (expected,) in zip(mine["arguments"], mine["resps"], other["resps"], strict=True):
                # A byte is at most one token.
                bound = 0.002 + 0.0001 * len(str(arguments[-1]).encode())
                assert answer == close_to(expected, abs=bound), name


@pytest.mark.parametrize("mode", MODES)
def test_every_task(tiny, stock_manager, shared, mode):
    (llm, peer), (names, options) = tiny, MODES[mode]
    options = options | {"limit": 2, "gen_kwargs": GENERATION}
    settings = EvalSettings(data=shared / "datasets", **options)
    run = ours(llm, TaskSuite(names, settings), settings)
    with _data_sets_from(shared / "datasets"):
        stock = simple_evaluate(peer, tasks=names, task_manager=stock_manager, **options)
    assert_equal(run, stock, names)


def test_other_seeds_draw_lm_evals_other_examples(tiny, tmp_path):
    llm, peer = tiny
    task = str(write_quiz(tmp_path, dataset_path=str(tmp_path / "example" / "quiz")))
    settings = EvalSettings(num_fewshot=2, seeds=Seeds(5, 5, 5, 5))
    stock = simple_evaluate(
        peer, tasks=[task], num_fewshot=2, fewshot_random_seed=5, task_manager=TaskManager(include_defaults=False)
    )
    assert_equal(ours(llm, TaskSuite([task], settings), settings), stock, ["quiz"])


@pytest.mark.parametrize("options", [{}, {"apply_chat_template": True, "system_instruction": "Be brief."}])
def test_a_file_of_questions_scores_as_the_same_task_does_in_lm_eval(tiny, tmp_path, options):
    llm, peer = tiny
    metrics = [{"metric": "acc"}, {"metric": "acc_norm"}]
    task = str(write_quiz(tmp_path, dataset_path=str(tmp_path / "example" / "quiz"), metric_list=metrics))
    (file := tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    stock = simple_evaluate(peer, tasks=[task], task_manager=TaskManager(include_defaults=False), **options)
    settings = EvalSettings(**options)
    assert_equal(ours(llm, QuestionSuite(file, settings), settings), stock, ["quiz"])


def test_scores_on_real_weights(parity, real, shared):
    for documents in parity.peers.lm_eval_documents(parity.TASKS, 0, 2, shared / "datasets").values():
        compared = parity.compare(*real, list(chain.from_iterable(documents)))
        assert (compared.scores, compared.unequal, compared.greedy_differs) == (8, 0, 0)


def test_a_few_shot_chat_on_real_weights(real, tmp_path):
    llm, peer = real
    task = str(write_quiz(tmp_path, dataset_path=str(tmp_path / "example" / "quiz")))
    options = {"num_fewshot": 1, "limit": 1, "apply_chat_template": True}
    stock = simple_evaluate(peer, tasks=[task], task_manager=TaskManager(include_defaults=False), **options)
    settings = EvalSettings(**options)
    assert_equal(ours(llm, TaskSuite([task], settings), settings), stock, ["quiz"])


def test_rolling_scores_and_generated_text_on_real_weights(real):
    llm, peer = real
    text = [Instance("loglikelihood_rolling", {}, ("The tide came in twice a day.\n\n5 boats left.",), 0)]
    prompt = [Instance("generate_until", {}, ("One, two, three,", {"until": [" six"], "max_gen_toks": 8}), 0)]
    adapter = TokenseamLM(llm, progress=False)
    assert adapter.loglikelihood_rolling(text) == pytest.approx(peer.loglikelihood_rolling(text), abs=0.003)
    assert adapter.generate_until(prompt) == peer.generate_until(prompt) == [" four, five,"]
