"""The options of `tokenseam eval`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Option

from tokenseam.errors import TokenseamError
from tokenseam.model_options import BACKEND_HELP, DTYPE_HELP, MODEL_HELP, Help, ModelOptions

_task = functools.partial(Option, rich_help_panel="Tasks, questions and data sets")
_comparison = functools.partial(Option, rich_help_panel="Comparison")
_run = functools.partial(Option, rich_help_panel="Output and workers")

# lm-eval's own flag for each option that both commands have.
_LM_EVAL_FLAGS = {"output": "--output_path"} | {
    name: f"--{name}"
    for name in (
        *("num_fewshot", "apply_chat_template", "fewshot_as_multiturn", "system_instruction", "gen_kwargs"),
        *("include_path", "log_samples", "confirm_run_unsafe_code", "trust_remote_code"),
    )
}


def with_lm_eval_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Accept lm-eval's flags too, as hidden options. As second names they would crowd out the help's text."""
    parameters = inspect.signature(command).parameters
    twins = [
        parameters[name].replace(
            name=f"{name}_twin",
            annotation=Annotated[get_args(parameters[name].annotation)[0], Option(flag, hidden=True)],
        )
        for name, flag in _LM_EVAL_FLAGS.items()
    ]

    @functools.wraps(command)
    def merged(**values: Any) -> None:
        for name, flag in _LM_EVAL_FLAGS.items():
            if (given := values.pop(f"{name}_twin")) != parameters[name].default:
                if values[name] not in (given, parameters[name].default):
                    raise TokenseamError(f"{flag} is given in two spellings: use one")
                values[name] = given
        command(**values)

    merged.__signature__ = inspect.Signature([*parameters.values(), *twins])  # type: ignore[attr-defined]
    return merged


def _compared(text: str) -> Help:
    return Help(f"{text} Repeat it to compare.", "NAME", show_default="auto")


@dataclass(frozen=True, kw_only=True)
class ComparedModels(ModelOptions):
    """`eval` takes several models, backends and dtypes, and has no flags for speculation."""

    model: Annotated[list[str], Help(f"{MODEL_HELP} Name several to compare them.", "MODEL", False)]  # type: ignore[assignment]
    backend: Annotated[list[str] | None, _compared(BACKEND_HELP)] = None  # type: ignore[assignment]
    dtype: Annotated[list[str] | None, _compared(DTYPE_HELP)] = None  # type: ignore[assignment]
    draft_model: None = field(default=None, init=False)
    prompt_lookup: None = field(default=None, init=False)


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    tasks: Annotated[
        list[str] | None, _task(metavar="A,B", help="lm-eval's tasks, groups, tags or patterns, or task YAML files.")
    ] = None
    questions: Annotated[
        list[Path] | None, _task(metavar="FILE", help="Your own multiple-choice questions, in CSV or JSON Lines.")
    ] = None
    answers_as: Annotated[
        str | None, _task(metavar="HOW", help="How to read their answers, if in doubt: text, letter, from-1 or from-0.")
    ] = None
    dataset: Annotated[
        list[Path] | None, _task(metavar="FILE", help="Your own chats, answers or texts, in a format for training.")
    ] = None
    generate: Annotated[bool, _task("--generate", help="Also generate a data set's answers, and match them.")] = False
    max_tokens: Annotated[
        int | None, _task(metavar="N", help="The longest such answer.", show_default="twice the data's, or 256")
    ] = None
    num_fewshot: Annotated[int | None, _task(help="Examples before each question.", show_default="the task's")] = None
    limit: Annotated[
        float | None, _task(metavar="N", help="Only the first N documents of each task, or below 1 that share.")
    ] = None
    apply_chat_template: Annotated[bool, _task("--apply-chat-template", help="Ask in a chat.")] = False
    fewshot_as_multiturn: Annotated[
        bool | None,
        _task(
            "--fewshot-as-multiturn/--one-turn",
            help="In a chat, give each example turns of its own, or put all in one.",
            show_default="turns",
        ),
    ] = None
    system_instruction: Annotated[str | None, _task(metavar="TEXT", help="What comes before every prompt.")] = None
    template_date: Annotated[
        str | None,
        _task(metavar="DATE", help="The date that a chat template sees.", show_default="the run's first day"),
    ] = None
    gen_kwargs: Annotated[list[str] | None, _task(metavar="K=V,K=V", help="Change the tasks' generation_kwargs.")] = (
        None
    )
    seed: Annotated[
        str, _task(metavar="N", help="One seed, or four: for Python, NumPy, sampling and the examples.")
    ] = "0,1234,1234,1234"
    data: Annotated[
        Path | None, _task(metavar="DIR", help="Read each data set from DIR/owner/name, with no network.")
    ] = None
    include_path: Annotated[list[Path] | None, _task(metavar="DIR", help="A folder of your own task YAML files.")] = (
        None
    )
    metadata: Annotated[list[str] | None, _task(metavar="K=V,K=V", help="For the tasks that make their data.")] = None
    confirm_run_unsafe_code: Annotated[
        bool, _task("--confirm-run-unsafe-code", help="Let a task run code that the model writes.")
    ] = False


@dataclass(frozen=True, kw_only=True)
class ComparisonOptions:
    against: Annotated[
        str | None,
        _comparison(metavar="MODEL", help="The baseline: a model such as the original, or an earlier --output folder."),
    ] = None
    against_revision: Annotated[str | None, _comparison(metavar="REVISION", help="Its revision on the Hub.")] = None
    against_backend: Annotated[
        str | None, _comparison(metavar="BACKEND", help="Its backend.", show_default="the first --backend")
    ] = None
    against_dtype: Annotated[
        str | None, _comparison(metavar="DTYPE", help="Its dtype.", show_default="the first --dtype")
    ] = None
    pair_encoding: Annotated[
        list[str] | None,
        _comparison(
            metavar="HOW",
            help="joint, or separate to see what encoding context and continuation apart costs. Repeat it to compare.",
            show_default="joint",
        ),
    ] = None
    fail_on_drop: Annotated[
        float | None,
        _comparison(metavar="X", help="Exit with 1 if a score is worse than the baseline's by more. 0.01 is a point."),
    ] = None
    fail_under: Annotated[
        list[str] | None, _comparison(metavar="METRIC=X", help="Exit with 1 if the metric is below X. Repeatable.")
    ] = None
    fail_over: Annotated[
        list[str] | None, _comparison(metavar="METRIC=X", help="Exit with 1 if the metric is above X. Repeatable.")
    ] = None
    kl: Annotated[
        bool | None,
        _comparison(
            "--kl/--no-kl",
            help="Write to disk the distributions that a data set's KL divergence needs, now or in a later run.",
            show_default="in a comparison, or up to 2 GB",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    output: Annotated[
        Path | None,
        _run(metavar="DIR", help="Write the results, samples and report there, and resume."),
    ] = None
    log_samples: Annotated[bool, _run("--log-samples", help="Put the samples in what --json prints too.")] = False
    workers: Annotated[int | None, _run(metavar="N", help="Spread the run over N copies of the model, with Ray.")] = (
        None
    )
    ray_address: Annotated[
        str | None,
        _run(metavar="HOST:PORT", help="A running Ray cluster for the workers.", show_default="this machine"),
    ] = None
