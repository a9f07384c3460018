"""The arguments and options that several commands share, each defined once.

A command takes a whole group as one parameter:

    @expand_groups
    def serve(loading: GeneratorOptions, port: int = 8000) -> None:
        pipeline = load_pipeline(**loading.keywords())
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tokenseam.runtimes import backends

if TYPE_CHECKING:
    from tokenseam.llm import LLM

model_option = functools.partial(Option, rich_help_panel="Model")

BACKENDS = f"What runs the model: auto, {', '.join(backends.BACKENDS)}, or servers' URLs separated by commas."
DTYPES = "The precision: auto, float32, bfloat16, float16 or int8. auto never quantizes."

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help=(
            "A Hub id such as owner/name, or owner/name:Q4_K_M for one of its GGUF files. "
            "Or a model's folder, a GGUF file, an OpenVINO IR folder or a LoRA adapter."
        ),
        show_default=False,
    ),
]
Revision = Annotated[str | None, model_option(help="A branch, tag or commit on the Hub.")]
Tokenizer = Annotated[str | None, model_option(metavar="MODEL", help="Take the vocabulary from this Hub id or folder.")]
ChatTemplate = Annotated[
    str | None, model_option(metavar="FILE", help="A Jinja chat template, in place of the model's.")
]
EosToken = Annotated[
    list[str] | None, model_option(metavar="TOKEN", help="An end-of-sequence token that the configs lack. Repeatable.")
]
AllowControlText = Annotated[
    bool, model_option("--allow-control-text", help="Let messages spell control tokens. Only for text that you trust.")
]
System = Annotated[str | None, Option(metavar="TEXT", help="The system message.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """What every command that runs a model takes. The names are `LLM`'s."""

    model: Model
    backend: Annotated[str, model_option(help=BACKENDS)] = "auto"
    backend_model: Annotated[
        str | None, model_option(metavar="NAME", help="Which of a remote backend's models to use, if it has several.")
    ] = None
    backend_timeout: Annotated[
        float | None,
        model_option(metavar="SECONDS", help="How long a remote backend may be silent.", show_default="300"),
    ] = None
    dtype: Annotated[str, model_option(help=DTYPES)] = "auto"
    revision: Revision = None
    tokenizer: Tokenizer = None
    chat_template: ChatTemplate = None
    eos_token: EosToken = None
    allow_control_text: AllowControlText = False
    trust_remote_code: Annotated[
        bool,
        model_option("--trust-remote-code", help="Let the torch backend run the Python code among a model's files."),
    ] = False
    max_model_len: Annotated[int | None, model_option(help="The window in tokens.", show_default="the model's")] = None
    threads: Annotated[
        int | None, model_option(help="Threads to compute on.", show_default="the cores that the process may use")
    ] = None
    cache_size: Annotated[float | None, model_option(metavar="GIB", help="The most memory for cached tokens.")] = None
    max_num_seqs: Annotated[int, model_option(help="The most sequences in one step, or at each remote backend.")] = 256

    def keywords(self) -> dict[str, Any]:
        return asdict(self)

    def load(self) -> "LLM":
        from tokenseam.llm import LLM

        return LLM(**self.keywords())


@dataclass(frozen=True, kw_only=True)
class GeneratorOptions(ModelOptions):
    """The same, for the commands that generate."""

    draft_model: Annotated[
        str | None, model_option(metavar="MODEL", help="Speculate with this smaller model. The output is unchanged.")
    ] = None
    prompt_lookup: Annotated[
        bool | None,
        model_option(
            "--prompt-lookup/--no-prompt-lookup",
            help="Speculate by copying from the prompt. The output is unchanged.",
            show_default=f"on with {', '.join(name for name, row in backends.BACKENDS.items() if row.batch_invariant)}",
        ),
    ] = None


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter, and hand the command the filled dataclass."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            flat += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            flat.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in inspect.signature(group).parameters})
        command(**values)

    expanded.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return expanded
