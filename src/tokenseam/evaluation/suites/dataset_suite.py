"""A data set in a training format as a suite: the loss on its learned tokens and, if asked for, generated answers."""

import hashlib
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tokenseam.dataset.encoding import examples_of
from tokenseam.dataset.rows import Row, read_dataset
from tokenseam.errors import TokenseamError
from tokenseam.evaluation.divergence import DivergenceTally
from tokenseam.evaluation.execution.document_runner import DocumentRunner
from tokenseam.evaluation.execution.documents import Document, fitted
from tokenseam.evaluation.execution.records import DocumentKey
from tokenseam.evaluation.execution.request_runner import RequestRunner
from tokenseam.evaluation.ratios import EXPONENTIAL, MEAN, SHARE, Ratio
from tokenseam.evaluation.scores import DATASET, Sample, SuiteResult, TaskMetric, mean_stderr
from tokenseam.evaluation.settings import EvalSettings
from tokenseam.evaluation.suites.matching import answer_text, normalized
from tokenseam.params import SamplingParams
from tokenseam.text.codec import Codec
from tokenseam.text.examples import learned_spans
from tokenseam.text.replies.plan import ReplyPlan, plan_reply

_VERSION = 1
_RATIOS: dict[str, Ratio] = {"loss": MEAN, "perplexity": EXPONENTIAL, "stop_rate": SHARE}
_GENERATED = ("exact_match", "normalized_match", "cut_rate")
_LOWER_IS_BETTER = ("loss", "perplexity", "cut_rate")
_MIN_REPLY_TOKENS = 256


class DatasetSuite:
    def __init__(self, path: Path, settings: EvalSettings) -> None:
        if settings.num_fewshot:
            raise TokenseamError(f"{path} is scored as it is, with no examples: leave --num-fewshot out")
        self._path, self._settings = path, settings
        self.names = [path.stem]
        self.metrics = {*_RATIOS, *(_GENERATED if settings.generate else ())}
        self._total = sum(1 for _ in read_dataset(path))
        digest = hashlib.sha256()
        for row in self._rows():
            given = row.messages, row.tools, row.template_kwargs, row.prompt, row.completion, row.text
            digest.update(repr([*given, row.input_ids, row.labels]).encode(errors="backslashreplace"))
        self.sha256 = digest.hexdigest()
        """Of the rows that are scored, however the file spells them."""

    def grade(self, runner: RequestRunner) -> SuiteResult:
        (name,), codec = self.names, runner.model.codec
        # This first pass also finds any row that cannot be encoded, before the model has worked for hours.
        sizes = [len(document.learned_ids) for document in self._documents(runner)]
        scorer = DocumentRunner(runner, name, len(sizes), sum(sizes))
        tally = DivergenceTally(name, codec.table) if scorer.compares else None
        samples: list[Sample] = []
        for document, score in scorer.run(self._documents(runner)):
            loss = -score.logprob, sizes[document.number]
            stops = score.stops, len(document.stop_rows(codec.stop_token_ids))
            values = {"loss": loss, "perplexity": loss, "stop_rate": stops if document.has_answers else (0, 0)}
            about = {"doc_id": document.number, "doc": {"line": document.line}, "filter": "none"}
            samples.append(about | {"logprob": score.logprob} | values)
            if tally:
                tally.add(document, score.tokens)
        metrics = [metric for metric in _RATIOS if any(sample[metric][1] for sample in samples)]
        if self._settings.generate:
            self._generate(runner, samples)
            metrics += _GENERATED
        for sample in samples:
            sample["metrics"] = metrics
        measures = [TaskMetric(name, metric, "none", {name: _RATIOS.get(metric)}) for metric in metrics]
        results = self._results(samples, metrics, sum(sizes)) | {"requests": runner.request_counts(False)}
        return SuiteResult(results, {name: samples}, measures, divergences=[tally.result()] if tally else [])

    def _results(self, samples: list[Sample], metrics: list[str], tokens: int) -> dict[str, Any]:
        (name,) = self.names
        scores: dict[str, Any] = {"name": name, "alias": name, "sample_len": len(samples), "tokens": tokens}
        for metric in metrics:
            values = [sample[metric] for sample in samples]
            if ratio := _RATIOS.get(metric):
                score, stderr = ratio(values), ratio.stderr(values)
            else:
                score, stderr = statistics.fmean(values), mean_stderr(values)
            scores |= {f"{metric},none": score, f"{metric}_stderr,none": "N/A" if stderr is None else stderr}
        config = {"task": name, "dataset_path": str(self._path), "output_type": DATASET, "sha256": self.sha256}
        return {
            "results": {name: scores},
            "group_subtasks": {},
            "configs": {name: config},
            "versions": {name: _VERSION},
            "n-shot": {},
            "higher_is_better": {name: {metric: metric not in _LOWER_IS_BETTER for metric in metrics}},
            "n-samples": {name: {"original": self._total, "effective": len(samples)}},
        }

    def _rows(self) -> Iterator[Row]:
        settings = self._settings
        for row in islice(read_dataset(self._path), settings.limited(self._total)):
            if settings.generate and row.text is not None:
                raise TokenseamError(f"{row.place} is plain text, with no answer to generate: leave --generate out")
            if settings.apply_chat_template and row.prompt is not None and row.completion is not None:
                turns = [{"role": "user", "content": row.prompt}, {"role": "assistant", "content": row.completion}]
                row = replace(row, messages=turns, prompt=None, completion=None)
            if settings.system_instruction:
                if not row.messages or row.input_ids or row.messages[0]["role"] in ("system", "developer"):
                    raise TokenseamError(
                        f"{row.place} is tokenized, is no chat or has a system message: leave --system-instruction out"
                    )
                row = replace(row, messages=[{"role": "system", "content": settings.system_instruction}, *row.messages])
            yield row

    def _encoded(self, runner: RequestRunner) -> Iterator[tuple[Row, list[tuple[list[int], list[range]]]]]:
        """Each row, with the ids and the learned spans of its examples."""
        for row in self._rows():
            if row.messages:
                row = replace(row, template_kwargs={"now": runner.today} | dict(row.template_kwargs or {}))
            examples = [
                (each["input_ids"], [range(*span) for span in spans])
                for each in examples_of(runner.model.codec, row)
                if (spans := learned_spans(each["labels"]))
            ]
            if not examples:
                raise TokenseamError(f"{row.place} has no learned token, so nothing to score: take the row out")
            if (largest := max(max(ids) for ids, _ in examples)) >= runner.model.vocab_size:
                raise TokenseamError(
                    f"{row.place} has id {largest}, for which the model has no weights: take that token out"
                )
            yield row, examples

    def _documents(self, runner: RequestRunner) -> Iterator[Document]:
        window, bos = runner.model.window, runner.model.codec.bos_token_id
        for number, (row, examples) in enumerate(self._encoded(runner)):
            pieces = [piece for ids, spans in examples for piece in fitted(ids, spans, window, bos)]
            is_cut = any(spans[-1].stop > window + 1 for _, spans in examples)
            yield Document(number, row.line, pieces, is_cut, has_answers=row.text is None)

    def _generate(self, runner: RequestRunner, samples: list[Sample]) -> None:
        """Generate each row's last answer, greedily, from the ids that precede it in training."""
        codec, sources = runner.model.codec, [DocumentKey(self.names[0], each["doc_id"]) for each in samples]
        work, plans = [], []
        for source, sample, (row, examples) in zip(sources, samples, self._encoded(runner), strict=True):
            ids, (*_, span) = examples[-1]
            prompt = ids[: span.start]
            enough = min(max(_MIN_REPLY_TOKENS, 2 * len(span)), runner.model.window // 2)
            params = SamplingParams(temperature=0, max_tokens=self._settings.max_tokens or enough)
            work.append(runner.fit_generation(source, prompt, params, "--max-tokens"))
            plans.append(_reply_plan(codec, row, prompt))
            sample["arguments"] = [(codec.decode(prompt), {"max_gen_toks": params.max_tokens})]
            sample["target"] = answer_text(codec, plans[-1], ids[span.start : span.stop])
        for sample, plan, record in zip(samples, plans, runner.generate_encoded(sources, work), strict=True):
            is_cut = record.finish_reason == "length"
            reply = answer_text(codec, plan, record.parts[0][1], is_cut)
            sample |= {"resps": [[record.text]], "filtered_resps": [reply], "cut_rate": float(is_cut)}
            sample["exact_match"] = float(not is_cut and reply == sample["target"])
            sample["normalized_match"] = float(not is_cut and normalized(reply) == normalized(sample["target"]))


def _reply_plan(codec: Codec, row: Row, prompt: list[int]) -> ReplyPlan | None:
    if not row.messages:
        return None
    try:
        return plan_reply(codec, prompt, row.tools, template_kwargs=row.template_kwargs)
    except TokenseamError:  # Calls that cannot be parsed stay in the text, and are compared there.
        return plan_reply(codec, prompt, template_kwargs=row.template_kwargs)
