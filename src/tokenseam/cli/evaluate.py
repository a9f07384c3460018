"""`tokenseam eval`: lm-eval's tasks or a user's own questions, on one model or on several to compare them."""

import sys
from contextlib import redirect_stdout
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
    """Score a model on lm-eval's tasks or on your own questions, and compare models or backends."""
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
    specs = expand_specs(
        vars(loading), loading.backend or [], loading.dtype or [], comparing.pair_encoding or [], against
    )
    _check_gate(comparing.fail_on_drop, len(specs))
    with redirect_stdout(sys.stderr):  # lm-eval, its tasks and Ray print as they go.
        settings = _settings(tasks, running)
        check_models(specs, settings.apply_chat_template)  # First, since a large group of tasks takes a minute to load.
        evaluation = run.evaluate(_suites(tasks, settings), specs, settings)
    try:
        write(json_output.as_json(evaluation, running.log_samples) if as_json else text_report.as_text(evaluation))
    finally:
        if folder := settings.output:
            json_output.write_output(evaluation, folder)
            notify(f"wrote results.json, samples.jsonl and report.html to {folder}")
    if comparing.fail_on_drop is not None:
        _gate(evaluation, comparing.fail_on_drop)


def _settings(tasks: TaskOptions, running: RunOptions) -> "EvalSettings":
    from tokenseam.evaluation.settings import EvalSettings, read_date, read_seeds

    if not (tasks.tasks or tasks.questions):
        raise TokenseamError("there is nothing to ask: give --tasks a name such as arc_easy, or --questions a file")
    if tasks.answers_as and not tasks.questions:
        raise TokenseamError("--answers-as applies to --questions: leave it out")
    if not tasks.apply_chat_template and (tasks.fewshot_as_multiturn or tasks.template_date):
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
        output=running.output and running.output.expanduser(),
        keep_samples=running.log_samples or running.output is not None,
        workers=running.workers,
        ray_address=running.ray_address,
    )


def _suites(tasks: TaskOptions, settings: "EvalSettings") -> list["Suite"]:
    from tokenseam.evaluation.suites.question_suite import QuestionSuite

    suites: list[Suite] = [QuestionSuite(path, settings, tasks.answers_as) for path in tasks.questions or ()]
    if tasks.tasks:
        from tokenseam.evaluation.suites.task_suite import TaskSuite

        suites.append(TaskSuite([name.strip() for name in ",".join(tasks.tasks).split(",") if name.strip()], settings))
    return suites


def _check_gate(most: float | None, runs: int) -> None:
    if most is not None and runs < 2:
        raise TokenseamError("--fail-on-drop has nothing to compare: add --against, or a second --backend")
    if most is not None and not 0 <= most < 1:
        raise TokenseamError(f"--fail-on-drop is {most:g}: give a number from 0 to below 1, such as 0.01 for one point")


def _gate(evaluation: "Evaluation", most: float) -> None:
    from tokenseam.evaluation.comparison import drops

    baseline = evaluation.runs[0]
    if not baseline.measures:
        raise TokenseamError("--fail-on-drop has no score to judge: name a task that has a metric")
    failures = [(each.label, *drop) for each in evaluation.comparisons for drop in drops(baseline, each, most)]
    for label, measure, change in failures:
        notify(
            f"failed: {measure.name} {measure.title} went from {change.baseline:.4f} to {change.score:.4f} under "
            f"{label}, which is more than --fail-on-drop {most:g} allows"
        )
    if failures:
        raise typer.Exit(1)
