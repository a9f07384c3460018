"""A file of multiple-choice questions as a suite. It is prompted and scored like lm-eval's ARC, without lm-eval."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.evaluation.execution.records import DocumentKey
from tokenseam.evaluation.execution.request_runner import RequestRunner
from tokenseam.evaluation.scores import Sample, SuiteResult, TaskMetric, mean_stderr
from tokenseam.evaluation.settings import EvalSettings
from tokenseam.evaluation.suites.answer_key import READINGS
from tokenseam.evaluation.suites.question_file import Question, read_questions
from tokenseam.text.eval_prompts import UserText

_PROMPT = "Question: {question}\nAnswer:"
_METRICS = ("acc", "acc_norm")
_VERSION = 1


class QuestionSuite:
    def __init__(self, path: Path, settings: EvalSettings, answers_as: str | None = None) -> None:
        if answers_as is not None and answers_as not in READINGS:
            raise TokenseamError(f"answers cannot be read as {answers_as!r}: use {', '.join(READINGS)}")
        if settings.num_fewshot:
            raise TokenseamError(f"{path} has no examples to draw from: leave --num-fewshot out")
        self._path = path
        self._settings = settings
        self._questions = read_questions(path, answers_as)
        self.names = [path.stem]
        self.metrics = set(_METRICS)
        self.sha256 = None

    def grade(self, runner: RequestRunner) -> SuiteResult:
        (name,) = self.names
        questions = self._questions[: self._settings.limited(len(self._questions))]
        asked = [(DocumentKey(name, number), *self._texts(runner, each)) for number, each in enumerate(questions)]
        samples = [
            _sample(number, question, context, continuations, scores)
            for number, (question, (_, context, continuations), scores) in enumerate(
                zip(questions, asked, runner.score(asked), strict=True)
            )
        ]
        scores: dict[str, Any] = {"name": name, "alias": name, "sample_len": len(samples)}
        for metric in _METRICS:
            values = [sample[metric] for sample in samples]
            stderr = mean_stderr(values) if len(values) > 1 else "N/A"
            scores |= {f"{metric},none": statistics.fmean(values), f"{metric}_stderr,none": stderr}
        config = {"task": name, "dataset_path": str(self._path), "output_type": "multiple_choice"}
        results = {
            "results": {name: scores},
            "group_subtasks": {},
            "configs": {name: config | {"doc_to_text": _PROMPT.format(question="{{question}}"), "num_fewshot": 0}},
            "versions": {name: _VERSION},
            "n-shot": {name: 0},
            "higher_is_better": {name: dict.fromkeys(_METRICS, True)},
            "n-samples": {name: {"original": len(self._questions), "effective": len(samples)}},
            "requests": runner.request_counts(with_deviations=False),
        }
        measures = [TaskMetric(name, metric, "none", {name: None}) for metric in _METRICS]
        return SuiteResult(results, {name: samples} if runner.keep_samples else {}, measures)

    def _texts(self, runner: RequestRunner, question: Question) -> tuple[str, list[str]]:
        text, system = _PROMPT.format(question=question.question), self._settings.system_instruction
        if not self._settings.apply_chat_template:
            return UserText(f"{system}\n\n{text}" if system else text), [f" {each}" for each in question.choices]
        opening = [{"role": "system", "content": system}] if system else []
        return runner.encoder.chat([*opening, {"role": "user", "content": text}]), question.choices


def _sample(
    number: int, question: Question, context: str, continuations: Sequence[str], scores: list[tuple[float, bool]]
) -> Sample:
    logprobs = [logprob for logprob, _ in scores]
    per_character = [logprob / len(choice) for logprob, choice in zip(logprobs, question.choices, strict=True)]
    return {
        "doc_id": number,
        "doc": question._asdict(),
        "target": question.answer,
        "arguments": [(context, continuation) for continuation in continuations],
        "resps": [[score] for score in scores],
        "filtered_resps": scores,
        "filter": "none",
        "metrics": list(_METRICS),
        "acc": float(logprobs.index(max(logprobs)) == question.answer),
        "acc_norm": float(per_character.index(max(per_character)) == question.answer),
    }
