"""`tokenseam eval`: lm-eval's tasks or a user's own data, on one model or on several to compare them."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from tokenseam.cli.evaluate_options import (
    ComparedModels,
    ComparisonOptions,
    RunOptions,
    TaskOptions,
    with_lm_eval_flags,
)
from tokenseam.cli.options import Json, expand_groups
from tokenseam.cli.terminal import notify, write
from tokenseam.errors import TokenseamError, import_extra

if TYPE_CHECKING:
    from tokenseam.evaluation.gates import Bound
    from tokenseam.evaluation.run import Evaluation
    from tokenseam.evaluation.scores import Suite
    from tokenseam.evaluation.settings import EvalSettings


@with_lm_eval_flags
@expand_groups
def evaluate(
    loading: ComparedModels,
    tasks: TaskOptions,
    comparing: ComparisonOptions,
    running: RunOptions,
    as_json: Json = False,
) -> None:
    """Score a model on lm-eval's tasks or on your own data, and compare models or backends."""
    from tokenseam.evaluation import run
    from tokenseam.evaluation.report import json_output, text_report
    from tokenseam.evaluation.run_specs import check_models, expand_specs

    if running.log_samples and not (running.output or as_json):
        raise TokenseamError("--log-samples has nowhere to write: add --output DIR or --json")
    against = {
        "model": comparing.against,
        "revision": comparing.against_revision,
        "backend": comparing.against_backend,
        "dtype": comparing.against_dtype,
    }
    earlier = _earlier_folder(against)
    specs = expand_specs(
        loading.model,
        vars(loading),
        loading.backend or [],
        loading.dtype or [],
        comparing.pair_encoding or [],
        {} if earlier else against,
    )
    compares = bool(earlier) or len(specs) > 1
    _check_drop(comparing.fail_on_drop, compares)
    if comparing.kl and not (compares or running.output):
        raise TokenseamError("--kl has nothing to compare and nowhere to write: add --against, or --output DIR")
    with redirect_stdout(sys.stderr):  # lm-eval, its tasks and Ray print as they go.
        settings = _settings(tasks, comparing, running)
        check_models(specs, settings.apply_chat_template)  # First, since a large group of tasks takes a minute to load.
        suites = _suites(tasks, settings)
        bounds = _bounds(comparing, suites, has_kl=compares and bool(tasks.dataset) and comparing.kl is not False)
        evaluation = run.evaluate(suites, specs, settings, earlier)
    try:
        write(json_output.as_json(evaluation, running.log_samples) if as_json else text_report.as_text(evaluation))
    finally:
        if folder := settings.output:
            json_output.write_output(evaluation, folder)
            notify(f"wrote results.json, samples.jsonl and report.html to {folder}")
    _gate(evaluation, comparing, bounds)


def _earlier_folder(against: dict[str, str | None]) -> Path | None:
    from tokenseam.evaluation.earlier_run import output_folder

    folder = output_folder(against["model"]) if against["model"] else None
    if folder and (given := [name for name, value in against.items() if value is not None and name != "model"]):
        raise TokenseamError(f"{folder} holds a run that is done, so --against-{given[0]} cannot apply: leave it out")
    return folder


def _settings(tasks: TaskOptions, comparing: ComparisonOptions, running: RunOptions) -> "EvalSettings":
    from tokenseam.evaluation.settings import EvalSettings, read_date, read_seeds

    if not (tasks.tasks or tasks.questions or tasks.dataset):
        raise TokenseamError(
            "there is nothing to ask: give --tasks a name such as arc_easy, or --questions or --dataset a file"
        )
    if not tasks.dataset and (tasks.generate or comparing.kl is not None):
        raise TokenseamError("--generate, --kl and --no-kl apply to --dataset: leave them out")
    if tasks.max_tokens is not None and not tasks.generate:
        raise TokenseamError("--max-tokens applies to --generate: add that, or for tasks use --gen-kwargs")
    if tasks.answers_as and not tasks.questions:
        raise TokenseamError("--answers-as applies to --questions: leave it out")
    if not tasks.apply_chat_template and (tasks.fewshot_as_multiturn or (tasks.template_date and not tasks.dataset)):
        raise TokenseamError("--fewshot-as-multiturn and --template-date apply to chats: add --apply-chat-template")
    gen_kwargs, metadata = {}, {}
    if tasks.tasks:
        import_extra("lm_eval", "eval", "--tasks")
        from tokenseam.evaluation.suites.lm_eval_internals import read_keywords

        gen_kwargs = read_keywords("--gen-kwargs", tasks.gen_kwargs or [])
        metadata = read_keywords("--metadata", tasks.metadata or [])
    elif tasks.gen_kwargs or tasks.metadata or tasks.include_path or tasks.data:
        raise TokenseamError("--gen-kwargs, --metadata, --include-path and --data apply to --tasks: leave them out")
    return EvalSettings(
        num_fewshot=tasks.num_fewshot,
        limit=tasks.limit,
        apply_chat_template=tasks.apply_chat_template,
        fewshot_as_multiturn=tasks.fewshot_as_multiturn is not False,
        system_instruction=tasks.system_instruction,
        gen_kwargs=gen_kwargs,
        seeds=read_seeds(tasks.seed),
        data=tasks.data,
        include_paths=tasks.include_path or (),
        metadata=metadata,
        confirm_run_unsafe_code=tasks.confirm_run_unsafe_code,
        template_date=read_date(tasks.template_date),
        generate=tasks.generate,
        max_tokens=tasks.max_tokens,
        with_kl=comparing.kl,
        output=running.output and running.output.expanduser(),
        keep_samples=running.log_samples or running.output is not None,
        workers=running.workers,
        ray_address=running.ray_address,
    )


def _suites(tasks: TaskOptions, settings: "EvalSettings") -> list["Suite"]:
    from tokenseam.evaluation.suites.question_suite import QuestionSuite

    suites: list[Suite] = [QuestionSuite(path, settings, tasks.answers_as) for path in tasks.questions or ()]
    if tasks.dataset:
        from tokenseam.evaluation.suites.dataset_suite import DatasetSuite

        suites += [DatasetSuite(path.expanduser(), settings) for path in tasks.dataset]
    if tasks.tasks:
        from tokenseam.evaluation.suites.task_suite import TaskSuite

        suites.append(TaskSuite([name.strip() for name in ",".join(tasks.tasks).split(",") if name.strip()], settings))
    return suites


def _check_drop(most: float | None, compares: bool) -> None:
    if most is not None and not compares:
        raise TokenseamError("--fail-on-drop has nothing to compare: add --against, or a second --backend")
    if most is not None and not 0 <= most < 1:
        raise TokenseamError(f"--fail-on-drop is {most:g}: give a number from 0 to below 1, such as 0.01 for one point")


def _bounds(comparing: ComparisonOptions, suites: list["Suite"], has_kl: bool) -> list["Bound"]:
    from tokenseam.evaluation import gates

    given = {gates.FLOOR: comparing.fail_under, gates.CEILING: comparing.fail_over}
    bounds = [gates.read_bound(flag, text) for flag, texts in given.items() for text in texts or ()]
    metrics = {metric for suite in suites for metric in suite.metrics}.union(gates.DIVERGENCE_METRICS if has_kl else ())
    for bound in bounds:
        if bound.metric in gates.DIVERGENCE_METRICS and not has_kl:
            raise TokenseamError(f"{bound.metric} needs --dataset and --against, and no --no-kl: change the command")
        gates.check_bound(bound, [name for suite in suites for name in suite.names], metrics)
    return bounds


def _gate(evaluation: "Evaluation", comparing: ComparisonOptions, bounds: list["Bound"]) -> None:
    from tokenseam.evaluation import gates

    failures = [] if comparing.fail_on_drop is None else list(gates.drops(evaluation, comparing.fail_on_drop))
    for bound in bounds:
        # The model that --against names is not on trial, and no baseline has a divergence.
        spares_baseline = comparing.against is not None or bound.metric in gates.DIVERGENCE_METRICS
        failures += gates.breaches(evaluation.runs[spares_baseline:], bound)
    for failure in failures:
        notify(f"failed: {failure}")
    if failures:
        raise typer.Exit(1)
