"""An evaluation's results as JSON, and the files of an output folder."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tokenseam.evaluation.execution.distribution_folder import remove_unused
from tokenseam.evaluation.execution.records import DocumentKey
from tokenseam.evaluation.publishing import plain
from tokenseam.evaluation.report.html_report import as_html
from tokenseam.evaluation.run import Evaluation
from tokenseam.evaluation.saving import save
from tokenseam.evaluation.scores import FORMAT_VERSION, ModelRun, Sample


def as_json(evaluation: Evaluation, with_samples: bool = False) -> str:
    """One run's results in lm-eval's shape, or several such under "runs"."""
    runs = [
        run.results | ({"samples": {task: list(_samples(run, task)) for task in run.samples}} if with_samples else {})
        for run in evaluation.runs
    ]
    if not evaluation.comparisons:
        return _dumps(runs[0], indent=2)
    whole = {
        "format_version": FORMAT_VERSION,
        "runs": [{"label": run.label} | results for run, results in zip(evaluation.runs, runs, strict=True)],
        "comparisons": [asdict(comparison) for comparison in evaluation.comparisons],
    }
    return _dumps(whole, indent=2)


def write_output(evaluation: Evaluation, folder: Path) -> None:
    lines = (
        _dumps({"format_version": FORMAT_VERSION, "run": run.label, "task": task} | sample)
        for run in evaluation.runs
        for task in run.samples
        for sample in _samples(run, task)
    )
    save(folder / "samples.jsonl", lines)
    save(folder / "results.json", [as_json(evaluation)])
    save(folder / "report.html", [as_html(evaluation)])
    remove_unused(folder, evaluation.runs[0].results.get("distributions", {}))


def _samples(run: ModelRun, task: str) -> Iterator[Sample]:
    for sample in run.samples[task]:
        ids = [
            {"request": number, "context": context.tolist(), "continuation": continuation.tolist()}
            for number, record in enumerate(run.records.get(DocumentKey(task, sample["doc_id"]), ()))
            for context, continuation in record.parts
        ]
        yield sample | {"token_ids": ids}


def _dumps(value: Any, indent: int | None = None) -> str:
    return json.dumps(plain(value), indent=indent, ensure_ascii=False, allow_nan=False) + "\n"
