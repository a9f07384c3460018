"""lm-eval's tasks as a suite. lm-eval builds the requests, sends them to `TokenseamLM` and computes the metrics."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from numbers import Real
from typing import Any

import numpy as np
from lm_eval.api.metrics import mean
from lm_eval.evaluator import evaluate

from tokenseam.evaluation.adapter import TokenseamLM
from tokenseam.evaluation.execution.request_runner import RequestRunner
from tokenseam.evaluation.scores import Aggregate, SuiteResult, TaskMetric
from tokenseam.evaluation.settings import EvalSettings
from tokenseam.evaluation.suites.lm_eval_internals import only_records_outputs, transient_progress_bars
from tokenseam.evaluation.suites.task_loading import load_tasks


class TaskSuite:
    def __init__(self, names: Sequence[str], settings: EvalSettings) -> None:
        self._settings = settings
        self._loaded = load_tasks(names, settings)
        self._random_states = random.getstate(), np.random.get_state()
        self.names = [*self._loaded["groups"], *self._loaded["tasks"]]
        self.metrics = {metric for task in self._loaded["tasks"].values() for metric in task.aggregation()}
        self.sha256 = None

    def grade(self, runner: RequestRunner) -> SuiteResult:
        settings = self._settings
        # Reset the random state, so that each compared model gets the examples and shuffles that it would get alone.
        random.setstate(self._random_states[0])
        np.random.set_state(self._random_states[1])
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(seed=settings.seeds.fewshot)
        with transient_progress_bars():
            # Not `simple_evaluate`, which imports torch wherever it is installed.
            results = evaluate(
                lm=TokenseamLM(runner, seed=settings.seeds.sampling),
                task_dict=self._loaded,
                limit=settings.limit,
                log_samples=runner.keep_samples or any(map(only_records_outputs, self._loaded["tasks"].values())),
                system_instruction=settings.system_instruction,
                apply_chat_template=settings.apply_chat_template,
                fewshot_as_multiturn=settings.apply_chat_template and settings.fewshot_as_multiturn,
                confirm_run_unsafe_code=settings.confirm_run_unsafe_code,
            )
        samples = results.pop("samples", {})
        results |= {"requests": runner.request_counts(), "lm_eval_version": version("lm_eval")}
        return SuiteResult(results, samples, self._measures(results["results"]))

    def _measures(self, scores: Mapping[str, Mapping[str, Any]]) -> list[TaskMetric]:
        """Every score's measure, with each group before its members."""
        groups = self._loaded["groups"]
        members = {name for group in groups.values() for name in group.child_names}

        def walk(name: str, in_groups: frozenset[str]) -> Iterator[TaskMetric]:
            keys = [key for key, value in scores[name].items() if _is_score(key, value)]
            for key in keys:
                yield replace(self._measure(name, key, scores), is_subtask=key in in_groups)
            for member in groups[name].child_names if name in groups else ():
                yield from walk(member, in_groups | set(keys))

        found = [measure for name in self.names if name not in members for measure in walk(name, frozenset())]
        return list({(each.name, each.title): each for each in found}.values())

    def _measure(self, name: str, key: str, scores: Mapping[str, Mapping[str, Any]]) -> TaskMetric:
        metric, _, filter_name = key.partition(",")
        if not (group := self._loaded["groups"].get(name)):
            return TaskMetric(name, metric, filter_name, {name: _aggregate(self._loaded["tasks"][name], metric)})
        tasks = {
            task.task_name: _aggregate(task, metric) for task in group.get_all_tasks() if key in scores[task.task_name]
        }
        weight_by_size = next(each.weight_by_size for each in group.aggregate_metric_list if each.metric == metric)
        return TaskMetric(name, metric, filter_name, tasks, weight_by_size)


def _is_score(key: str, value: Any) -> bool:
    metric, comma, _ = key.partition(",")
    return bool(comma) and not metric.endswith("_stderr") and metric != "bypass" and isinstance(value, Real)


def _aggregate(task: Any, metric: str) -> Aggregate | None:
    function: Aggregate = task.aggregation().get(metric, mean)
    return None if function is mean else function
