"""One evaluation: puts every suite to each model in turn, and compares each run with the first."""

import gc
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.evaluation.comparison import Comparison, compare
from tokenseam.evaluation.examiner import Examiner
from tokenseam.evaluation.graded import Run, Suite
from tokenseam.evaluation.journal import Journal, first_date, open_database, predates_native, weights_stamp
from tokenseam.evaluation.lineup import Entrant
from tokenseam.evaluation.settings import Settings
from tokenseam.evaluation.subject import Subject, local_subject
from tokenseam.evaluation.workers import ray_subject
from tokenseam.llm import LLM
from tokenseam.runtimes.backends import AUTO_BEFORE_NATIVE

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    runs: list[Run]
    comparisons: list[Comparison]
    """Of each later run with the first."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    output: Path | None = None
    """Where finished requests are kept."""
    keep_samples: bool = False
    today: date | None = None
    workers: int | None = None
    ray_address: str | None = None

    @property
    def has_workers(self) -> bool:
        return self.workers is not None or self.ray_address is not None


def evaluate(suites: Sequence[Suite], entrants: Sequence[Entrant], settings: Settings, plan: Plan) -> Evaluation:
    if twice := [name for name, count in Counter(n for suite in suites for n in suite.names).items() if count > 1]:
        raise TokenseamError(f"two sets of questions or tasks are named {twice[0]}: rename the file")
    if plan.has_workers and any(entrant.is_remote for entrant in entrants):
        raise TokenseamError("workers cannot work with a remote backend: give --backend several URLs with commas")
    keep_samples = plan.keep_samples or len(entrants) > 1
    with open_database(plan.output) if plan.output else nullcontext() as database:
        today = plan.today or (first_date(database, date.today()) if database else date.today())
        plan = replace(plan, keep_samples=keep_samples, today=today)
        if database and predates_native(database):
            entrants = _as_before_native(entrants)
        runs: list[Run] = []
        # The baseline goes last, as the one that is least likely to turn out not to load.
        for entrant in [*entrants[1:], entrants[0]]:
            runs.append(_run(suites, entrant, settings, plan, database))
            gc.collect()  # The next model needs this one's memory.
    runs = _labelled([runs[-1], *runs[:-1]])
    return Evaluation(runs, [compare(runs[0], run) for run in runs[1:]])


def grade(suites: Sequence[Suite], examiner: Examiner, settings: Settings, keep_samples: bool) -> Run:
    started = time.time()
    results: dict[str, Any] = {"format_version": FORMAT_VERSION}
    graded = [suite.grade(examiner, keep_samples) for suite in suites]
    for each in graded:
        for name, value in each.results.items():
            results[name] = results.get(name, {}) | value if isinstance(value, dict) else value
    config = examiner.config() | settings.config()
    results |= {"config": config, "date": started, "tokenseam_version": config.pop("tokenseam_version")}
    samples = {task: samples for each in graded for task, samples in each.samples.items()}
    measures = [measure for each in graded for measure in each.measures]
    return Run(results, samples, measures, config["model"], examiner.exchanges, examiner.subject.codec.table)


def _as_before_native(entrants: Sequence[Entrant]) -> list[Entrant]:
    """A stored answer is found only by the backend that gave it."""
    automatic = [each for each in entrants if each.options.get("backend", "auto") == "auto"]
    if automatic:
        log.info("the output folder is older than the native backend, so auto leaves that out to reuse its answers.")
    return [
        replace(each, options={**each.options, "backend": AUTO_BEFORE_NATIVE}) if each in automatic else each
        for each in entrants
    ]


def _run(
    suites: Sequence[Suite], entrant: Entrant, settings: Settings, plan: Plan, database: sqlite3.Connection | None
) -> Run:
    options = entrant.options
    if database and entrant.is_remote:
        log.warning("a server cannot show which weights it holds, so its answers are not kept for a later run.")
        database = None
    stamp = weights_stamp(options["model"], options.get("revision")) if database else None
    with _subject(entrant, plan) as subject:
        table = subject.codec.table
        identity = subject.facts() | {
            "weights": stamp,
            "remote_code": options.get("trust_remote_code"),
            "decoding": [sorted(table.special_ids), sorted(table.control_ids), table.dummy_space],
        }
        examiner = Examiner(
            subject,
            pair_encoding=entrant.pair_encoding,
            today=plan.today,
            journal=Journal(database, identity) if database else None,
            keep_exchanges=plan.keep_samples,
        )
        return grade(suites, examiner, settings, plan.keep_samples)


@contextmanager
def _subject(entrant: Entrant, plan: Plan) -> Iterator[Subject]:
    with ExitStack() as held:
        with entrant.naming_own_options():
            if plan.has_workers:
                subject = held.enter_context(ray_subject(entrant.options, plan.workers, plan.ray_address))
            else:
                subject = local_subject(LLM(**entrant.options))
        yield subject


def _labelled(runs: Sequence[Run]) -> list[Run]:
    """Each is named by its backend and dtype, and by whatever else tells it from the others."""
    configs = [run.results["config"] for run in runs]
    labels = []
    for config in configs:
        parts = [config["backend"], *([] if config["dtype"] == "unknown" else [config["dtype"]])]
        if len({each["model"] for each in configs}) > 1:
            parts.insert(0, config["model"])
        elif len({each["revision"] for each in configs}) > 1:
            parts.insert(0, config["revision"][:8])
        labels.append(" ".join(parts) + ("" if config["pair_encoding"] == "joint" else ", SEPARATE encoding"))
    if len(set(labels)) < len(labels):
        labels = [f"{label} ({number})" for number, label in enumerate(labels, 1)]
    return [replace(run, label=label) for run, label in zip(runs, labels, strict=True)]
