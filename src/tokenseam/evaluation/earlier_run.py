"""Reads a baseline from an earlier output folder, and checks that it was asked the same as today's models."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from tokenseam.checkpoint.files import find_checkpoint, given_path, read_json
from tokenseam.checkpoint.lora import ADAPTER_CONFIG
from tokenseam.errors import TokenseamError, first_line
from tokenseam.evaluation.execution.answer_store import FILE
from tokenseam.evaluation.execution.records import DocumentKey, Records, RequestRecord
from tokenseam.evaluation.execution.work import compact
from tokenseam.evaluation.publishing import plain, without_paths
from tokenseam.evaluation.scores import FORMAT_VERSION, ModelRun, Sample, Suite
from tokenseam.evaluation.settings import EvalSettings
from tokenseam.runtimes.loading import formats_in

_AGAIN = "or run the baseline again"
_BY_TASK = (
    *("results", "groups", "group_subtasks", "configs", "versions", "n-shot", "higher_is_better", "n-samples"),
    *("requests", "intervals", "distributions"),
)
_NEEDED = ("model", "backend", "dtype", "revision", "vocabulary_sha256", "pair_encoding", "template_date")


def output_folder(name: str) -> Path | None:
    """The folder, if the name is an evaluation's output. One that also holds a model is that model."""
    folder = given_path(name, "baseline")
    if folder.name == "results.json" and folder.is_file():
        return folder.parent
    if not name or not any((folder / file).is_file() for file in ("results.json", FILE)):
        return None
    checkpoint = find_checkpoint(folder)
    return None if ADAPTER_CONFIG in checkpoint.files or formats_in(checkpoint) else folder


def read_baseline(folder: Path, suites: Sequence[Suite], settings: EvalSettings) -> ModelRun:
    """The folder's only run, or the baseline of its comparison, on these suites' tasks. It has no measures yet."""
    if not (folder / "results.json").is_file():
        raise TokenseamError(f"the run in {folder} did not finish: give its command again, and it goes on")
    whole = read_json(folder / "results.json")
    if not isinstance(whole, dict) or not isinstance(version := whole.get("format_version"), int):
        raise TokenseamError(
            f"{folder / 'results.json'} was not written by tokenseam: name a folder that --output made"
        )
    if version > FORMAT_VERSION:
        raise TokenseamError(
            f"{folder} has format version {version}, and this tokenseam reads up to {FORMAT_VERSION}: upgrade it"
        )
    try:
        results = whole["runs"][0] if "runs" in whole else whole
        _check_questions(folder, results, suites, settings)
        names = {name for suite in suites for name in suite.names}
        for key in results.keys() & _BY_TASK:
            results[key] = {name: value for name, value in results[key].items() if name in names}
        samples, records = _read_samples(folder / "samples.jsonl", results.pop("label", None), names)
        for task, counts in results["n-samples"].items():
            if (found := len({each["doc_id"] for each in samples.get(task, ())})) != counts["effective"]:
                raise ValueError(f"samples.jsonl has {found} of the {counts['effective']} documents of {task}")
        if missing := [key for key in _NEEDED if key not in results["config"]]:
            raise KeyError(missing[0])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise TokenseamError(f"the results in {folder} are damaged ({cause}): restore them, {_AGAIN}") from error
    return ModelRun(results | {"from_folder": True}, samples, [], "", records, None)


def paired_with(baseline: ModelRun, run: ModelRun, folder: Path) -> ModelRun:
    """The baseline with today's measures, once it is plain that both saw the same documents."""
    for measure in run.measures:
        if not _is_number(_restored(baseline.results["results"][measure.name].get(measure.key))):
            raise TokenseamError(f"{folder} has no {measure.title} for {measure.name}: ask as it was asked, {_AGAIN}")
        for task in measure.tasks:
            values = baseline.values(measure, task)
            if any(
                _is_number(new) and not _is_number(values.get(at, 0)) for at, new in run.values(measure, task).items()
            ):
                raise TokenseamError(f"a {measure.title} of {task} in {folder} is no number: restore it, {_AGAIN}")
    for task, samples in run.samples.items():
        theirs, ours = _documents(baseline, task, baseline.samples.get(task, [])), _documents(run, task, samples)
        if other := sorted(each for each in theirs.keys() | ours.keys() if theirs.get(each) != ours.get(each)):
            raise TokenseamError(f"document {other[0]} of {task} is another in {folder}: use the same data, {_AGAIN}")
    return replace(baseline, measures=run.measures)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _documents(run: ModelRun, task: str, samples: Sequence[Sample]) -> dict[int, object]:
    """Each document, apart from its place in the file, with the number of its requests."""
    return {
        each["doc_id"]: (
            each.get("doc_hash") or plain(each["doc"] | {"line": None}),
            len(run.records.get(DocumentKey(task, each["doc_id"]), ())),
        )
        for each in samples
    }


def _check_questions(folder: Path, results: Mapping[str, Any], suites: Sequence[Suite], settings: EvalSettings) -> None:
    for name, value in without_paths(settings.config()).items():
        if (then := without_paths(results["config"].get(name))) != value and (then or value or name.endswith("seed")):
            raise TokenseamError(
                f"{folder} was run with {name} {json.dumps(then):.80}, not {json.dumps(value):.80}: give the same, "
                f"{_AGAIN}"
            )
    for suite in suites:
        if missing := [name for name in suite.names if name not in results["results"]]:
            held = ", ".join(results["results"])
            raise TokenseamError(f"{folder} has no scores for {missing[0]}, only for {held:.200}: ask those, {_AGAIN}")
        if suite.sha256 != results["configs"].get(suite.names[0], {}).get("sha256"):
            raise TokenseamError(f"{folder} was run on other rows of {suite.names[0]}: use the same data, {_AGAIN}")


def _read_samples(path: Path, label: str | None, names: set[str]) -> tuple[dict[str, list[Sample]], Records]:
    samples: dict[str, list[Sample]] = {}
    records = Records()
    with path.open(encoding="utf-8-sig", newline="\n") as lines:
        for sample in map(json.loads, filter(str.strip, lines)):
            run, task, ids, _ = (sample.pop(key) for key in ("run", "task", "token_ids", "format_version"))
            if task not in names or label not in (None, run):
                continue
            # JSON has made lists of the tuples, and text of the infinities.
            for metric in sample["metrics"]:
                sample[metric] = _restored(sample[metric])
            if "resps" in sample:
                sample["resps"] = [
                    [_restored(each) if isinstance(each, list) else each for each in answers]
                    for answers in sample["resps"]
                ]
            samples.setdefault(task, []).append(sample)
            if (source := DocumentKey(task, sample["doc_id"])) not in records:  # Each filter repeats the requests.
                for record in _records(sample, ids):
                    records.add(source, record)
    return samples, records


def _restored(value: Any) -> Any:
    """A number, or a tuple that begins with one. Any other text stays text."""
    if isinstance(value, list):
        return tuple(map(_restored, value)) if isinstance(value[-1:] and value[-1], int | float) else value
    return float(value) if value in ("inf", "-inf", "nan") else value


def _records(sample: Sample, ids: Sequence[Mapping[str, Any]]) -> Iterator[RequestRecord]:
    parts = {
        request: [(compact(each["context"]), compact(each["continuation"])) for each in group]
        for request, group in groupby(ids, lambda each: each["request"])
    }
    answers = chain([float(sample["logprob"])] if "logprob" in sample else [], *sample.get("resps", ()))
    for request, answer in enumerate(answers):
        if isinstance(answer, str):
            yield RequestRecord(parts[request], None, answer)
        else:
            yield RequestRecord(parts.get(request, []), float(answer[0] if isinstance(answer, tuple) else answer))
