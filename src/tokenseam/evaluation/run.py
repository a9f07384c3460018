"""Runs one evaluation: scores each model in turn on every suite, and compares each run with the first."""

import gc
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.evaluation.comparison import Comparison, compare
from tokenseam.evaluation.earlier_run import paired_with, read_baseline
from tokenseam.evaluation.execution import costs
from tokenseam.evaluation.execution.answer_store import (
    AnswerStore,
    first_date,
    mark_if_new,
    open_database,
    predates_native,
    weights_stamp,
)
from tokenseam.evaluation.execution.distribution_folder import DistributionFolder
from tokenseam.evaluation.execution.ray_workers import ray_model
from tokenseam.evaluation.execution.records import DocumentKey, Records
from tokenseam.evaluation.execution.request_runner import RequestRunner
from tokenseam.evaluation.execution.work import local_model
from tokenseam.evaluation.publishing import public_names, without_paths
from tokenseam.evaluation.run_specs import RunSpec
from tokenseam.evaluation.scores import FORMAT_VERSION, ModelRun, Sample, Suite
from tokenseam.evaluation.settings import EvalSettings, read_date
from tokenseam.llm import LLM
from tokenseam.runtimes.backends import AUTO_BEFORE_NATIVE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    runs: list[ModelRun]
    comparisons: list[Comparison]
    """Each later run, compared with the first."""


def evaluate(
    suites: Sequence[Suite], specs: Sequence[RunSpec], settings: EvalSettings, earlier: Path | None = None
) -> Evaluation:
    """The baseline is the run in the `earlier` output folder, or else the first spec."""
    datasets = [suite.names[0] for suite in suites if suite.sha256]
    compares = bool(earlier) or len(specs) > 1
    _check(suites, specs, settings, compares and bool(datasets))
    stored = read_baseline(earlier, suites, settings) if earlier else None
    with ExitStack() as files:
        database = files.enter_context(open_database(settings.output)) if settings.output else None
        today = settings.template_date or (read_date(stored.results["config"]["template_date"]) if stored else None)
        today = today or (first_date(database, date.today()) if database else date.today())
        settings = replace(settings, keep_samples=settings.keep_samples or compares, template_date=today)
        if database:
            mark_if_new(database)
            specs = _as_before_native(specs) if predates_native(database) else specs
        distributions = None
        if datasets and settings.with_kl is not False and (compares or settings.output):
            distributions = DistributionFolder(settings.output, files, is_needed=compares or bool(settings.with_kl))
            if earlier and stored:
                distributions.open_earlier(earlier, stored.results.get("distributions", {}), datasets)
        order = list(range(len(specs)))
        if not (earlier or distributions):
            # The baseline runs last if no other needs it, so that the models that are likelier to fail do so early.
            order = [*order[1:], 0]
        done: dict[int, ModelRun] = {}
        for at in order:
            if done:
                gc.collect()  # This model needs the memory of the one before.
            done[at] = _run(suites, specs[at], settings, database, distributions)
            if earlier and stored:
                stored = paired_with(stored, done[at], earlier)
    runs = _for_publishing([*([stored] if stored else []), *(done[at] for at in sorted(done))])
    return Evaluation(runs, [compare(runs[0], run) for run in runs[1:]])


def _check(suites: Sequence[Suite], specs: Sequence[RunSpec], settings: EvalSettings, compares_data: bool) -> None:
    if twice := [name for name, count in Counter(n for suite in suites for n in suite.names).items() if count > 1]:
        raise TokenseamError(f"two sets of questions or tasks are named {twice[0]}: rename the file")
    has_server = any(spec.is_remote for spec in specs)
    if settings.has_workers and has_server:
        raise TokenseamError("workers cannot work with a remote backend: give --backend several URLs with commas")
    needs_logits = compares_data if settings.with_kl is None else settings.with_kl
    if needs_logits and (has_server or settings.has_workers):
        which = "a server does" if has_server else "workers do"
        raise TokenseamError(
            f"KL divergence needs the logits of the whole vocabulary, which {which} not give: "
            "run the models here, or add --no-kl to compare their scores alone"
        )
    if any(suite.sha256 for suite in suites) and any(spec.pair_encoding != "joint" for spec in specs):
        raise TokenseamError("a data set is encoded as in training, so --pair-encoding cannot apply: leave it out")


def grade(suites: Sequence[Suite], runner: RequestRunner, settings: EvalSettings) -> ModelRun:
    """Score one loaded model on every suite, and merge their results in lm-eval's shape."""
    started = time.time()
    results: dict[str, Any] = {"format_version": FORMAT_VERSION}
    suite_results = [suite.grade(runner) for suite in suites]
    for each in suite_results:
        for name, value in each.results.items():
            results[name] = results.get(name, {}) | value if isinstance(value, dict) else value
    config = runner.config() | settings.config()
    results |= {"config": config, "date": started, "tokenseam_version": config.pop("tokenseam_version")}
    samples = {task: samples for each in suite_results for task, samples in each.samples.items()}
    measures = [measure for each in suite_results for measure in each.measures]
    _add_finish_reasons(samples, runner.records)
    divergences = [divergence for each in suite_results for divergence in each.divergences]
    table = runner.model.codec.table
    return ModelRun(results, samples, measures, config["model"], runner.records, table, divergences=divergences)


def _add_finish_reasons(samples: Mapping[str, list[Sample]], records: Records) -> None:
    for task, task_samples in samples.items():
        for sample in task_samples:
            requests = records.get(DocumentKey(task, sample["doc_id"]), ())
            if reasons := [each.finish_reason for each in requests if each.finish_reason]:
                sample["finish_reasons"] = reasons


def _as_before_native(specs: Sequence[RunSpec]) -> list[RunSpec]:
    """Make `auto` choose as the first release did, since a stored answer is keyed by the backend that gave it."""
    automatic = [each for each in specs if each.options.backend == "auto"]
    if automatic:
        log.info("the output folder is older than the native backend, so auto leaves that out to reuse its answers.")
    return [
        replace(each, options=replace(each.options, backend=AUTO_BEFORE_NATIVE)) if each in automatic else each
        for each in specs
    ]


def _run(
    suites: Sequence[Suite],
    spec: RunSpec,
    settings: EvalSettings,
    database: sqlite3.Connection | None,
    distributions: DistributionFolder | None,
) -> ModelRun:
    """Load one model, here or on workers, and score it."""
    options = spec.options
    if database and spec.is_remote:
        log.warning("a server cannot show which weights it holds, so its answers are not kept for a later run.")
        database = None
    stamp = weights_stamp(str(options.model), options.revision, options.base) if database else None
    llm = None
    with ExitStack() as workers:
        with spec.with_against_flags():
            if settings.has_workers:
                model = workers.enter_context(ray_model(options, settings.workers, settings.ray_address))
            else:
                llm = LLM(**vars(options))
                model = local_model(llm, options.threads)
        table = model.codec.table
        identity = model.facts | {
            "weights": stamp,
            "remote_code": options.trust_remote_code,
            "decoding": [sorted(table.special_ids), sorted(table.control_ids), table.dummy_space],
        }
        runner = RequestRunner(
            model,
            pair_encoding=spec.pair_encoding,
            today=settings.template_date,
            store=AnswerStore(database, identity) if database else None,
            distributions=distributions,
            keep_samples=settings.keep_samples,
        )
        run = grade(suites, runner, settings)
    if llm and not spec.is_remote:
        run.results.update(size_bytes=costs.size_bytes(llm), tokens_per_second=costs.tokens_per_second(llm))
    if distributions and not distributions.is_complete:
        run.results["distributions"] = distributions.finish()
    if options.base is not None:
        run.results["config"]["base"] = str(options.base)
    return run


def _for_publishing(runs: Sequence[ModelRun]) -> list[ModelRun]:
    """Take the paths out of the results, and add each score's interval."""
    names = public_names([run.results["config"]["model"] for run in runs])
    for run, name in zip(runs, names, strict=True):
        results = run.results
        results |= {key: without_paths(results[key]) for key in ("config", "configs")}
        results["config"]["model"], results["intervals"] = name, {}
        for measure in run.measures:
            results["intervals"].setdefault(measure.name, {})[measure.key] = run.interval(measure)
    return _labelled(runs)


def _labelled(runs: Sequence[ModelRun]) -> list[ModelRun]:
    """Label each run with its backend and dtype, and with whatever else tells it from the others."""
    configs = [run.results["config"] for run in runs]
    labels = []
    for run, config in zip(runs, configs, strict=True):
        parts = [config["backend"], *([] if config["dtype"] == "unknown" else [config["dtype"]])]
        if len({each["model"] for each in configs}) > 1:
            parts.insert(0, config["model"])
        elif len({each["revision"] for each in configs}) > 1:
            parts.insert(0, (config["revision"] or "local")[:8])
        if run.results.get("from_folder"):
            parts.append("(earlier run)")
        labels.append(" ".join(parts) + ("" if config["pair_encoding"] == "joint" else ", SEPARATE encoding"))
    if len(set(labels)) < len(labels):
        labels = [f"{label} ({number})" for number, label in enumerate(labels, 1)]
    return [replace(run, label=label) for run, label in zip(runs, labels, strict=True)]
