"""The options with which a model is loaded. `LLM`'s signature and the command line's flags are both made from them."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Concatenate, NamedTuple, ParamSpec, get_type_hints

from tokenseam.params import EosTokens, Location
from tokenseam.runtimes.backends import BACKENDS

_Arguments = ParamSpec("_Arguments")

BACKEND_HELP = f"What runs the model: auto, {', '.join(BACKENDS)}, or servers' URLs separated by commas."
DTYPE_HELP = "The precision: auto, float32, bfloat16, float16 or int8. auto never quantizes."
MODEL_HELP = (
    "A Hub id such as owner/name, or owner/name:Q4_K_M for one of its GGUF files. "
    "Or a model's folder, a GGUF file, an OpenVINO IR folder or a LoRA adapter."
)
_LOOKUP_DEFAULT = f"on with {', '.join(name for name, row in BACKENDS.items() if row.batch_invariant)}"


class Help(NamedTuple):
    """How `--help` shows an option."""

    help: str
    metavar: str | None = None
    show_default: str | bool = True


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[Location, Help(MODEL_HELP, "MODEL", show_default=False)]
    backend: Annotated[str, Help(BACKEND_HELP)] = "auto"
    backend_model: Annotated[
        str | None, Help("Which of a remote backend's models to use, if it has several.", "NAME")
    ] = field(default=None, kw_only=True)
    backend_timeout: Annotated[
        float | None, Help("How long a remote backend may be silent.", "SECONDS", show_default="300")
    ] = field(default=None, kw_only=True)
    dtype: Annotated[str, Help(DTYPE_HELP)] = "auto"
    _: KW_ONLY
    revision: Annotated[str | None, Help("A branch, tag or commit on the Hub.")] = None
    base: Annotated[Location | None, Help("An adapter's base, in place of the one that it names.", "MODEL")] = None
    tokenizer: Annotated[Location | None, Help("Take the vocabulary from this Hub id or folder.", "MODEL")] = None
    chat_template: Annotated[Location | None, Help("A Jinja chat template, in place of the model's.", "FILE")] = None
    eos_token: Annotated[EosTokens, Help("An end-of-sequence token that the configs lack. Repeatable.", "TOKEN")] = None
    allow_control_text: Annotated[bool, Help("Let messages spell control tokens. Only for text that you trust.")] = (
        False
    )
    trust_remote_code: Annotated[bool, Help("Let the torch backend run the Python code among a model's files.")] = False
    max_model_len: Annotated[int | None, Help("The window in tokens.", show_default="the model's")] = None
    threads: Annotated[
        int | None, Help("Threads to compute on.", show_default="the cores that the process may use")
    ] = None
    cache_size: Annotated[float | None, Help("The most memory for cached tokens.", "GIB")] = None
    max_num_seqs: Annotated[int, Help("The most sequences in one step, or at each remote backend.")] = 256
    draft_model: Annotated[
        Location | None, Help("Speculate with this smaller model. The output is unchanged.", "MODEL")
    ] = None
    prompt_lookup: Annotated[
        bool | None,
        Help("Speculate by copying from the prompt. The output is unchanged.", show_default=_LOOKUP_DEFAULT),
    ] = None


# The options that only one kind of backend takes, each with its default.
LOCAL_ONLY: dict[str, Any] = {
    name: getattr(ModelOptions, name) for name in ("dtype", "threads", "cache_size", "draft_model", "prompt_lookup")
}
REMOTE_ONLY: dict[str, Any] = dict.fromkeys(("backend_model", "backend_timeout"))


def with_arguments_of(
    record: Callable[_Arguments, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, _Arguments], None]]:
    """Show a dataclass's fields as a method's parameters, to `help`, editors and type checkers."""

    def decorate(method: Any) -> Any:
        types, own = get_type_hints(record), inspect.signature(method)
        fields = [each.replace(annotation=types[each.name]) for each in inspect.signature(record).parameters.values()]
        method.__signature__ = own.replace(parameters=[own.parameters["self"], *fields])
        return method

    return decorate


def is_url(backend: str) -> bool:
    return "://" in str(backend)
