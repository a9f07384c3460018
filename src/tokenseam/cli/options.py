"""The arguments and options that several commands share, each defined once.

A command takes a whole group as one parameter:

    @expand_groups
    def serve(loading: ModelOptions, port: int = 8000) -> None:
        pipeline = load_pipeline(**vars(loading))
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Annotated, Any, get_args

from typer import Argument, Option

from tokenseam.model_options import Help, ModelOptions
from tokenseam.params import EosTokens, Location

# Typer takes one type for each option, where Python callers have a choice.
_FLAG_TYPES: dict[Any, Any] = {Location: str, Location | None: str | None, EosTokens: list[str] | None}


def _model_flag(name: str, annotation: Any = None) -> Any:
    """Typer's description of a field of `ModelOptions`."""
    kind, shown = get_args(annotation or ModelOptions.__annotations__[name])
    if name == "model":
        return Argument(**shown._asdict())
    # Typer adds a --no- form to a boolean flag unless the flag's name is given.
    names = [f"--{name.replace('_', '-')}"] if kind is bool else []
    return Option(*names, rich_help_panel="Model", **shown._asdict())


Model = Annotated[str, _model_flag("model")]
Revision = Annotated[str | None, _model_flag("revision")]
Base = Annotated[str | None, _model_flag("base")]
Tokenizer = Annotated[str | None, _model_flag("tokenizer")]
ChatTemplateFile = Annotated[str | None, _model_flag("chat_template")]
EosToken = Annotated[list[str] | None, _model_flag("eos_token")]
AllowControlText = Annotated[bool, _model_flag("allow_control_text")]
System = Annotated[str | None, Option(metavar="TEXT", help="The system message.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter, and hand the command the filled dataclass."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            flat += _parameters(parameter.annotation)
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in inspect.signature(group).parameters})
        command(**values)

    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in flat]
    expanded.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    expanded.__annotations__ = {}  # Typer prefers these to the signature, and a field may be named like a group.
    return expanded


def _parameters(group: Any) -> list[inspect.Parameter]:
    """A dataclass's fields in the order written, with each `Help` turned into typer's description."""
    parameters = inspect.signature(group).parameters
    found = []
    for parameter in (parameters[each.name] for each in fields(group) if each.init):
        kind, shown = get_args(parameter.annotation)
        if isinstance(shown, Help):
            flag = _model_flag(parameter.name, parameter.annotation)
            parameter = parameter.replace(annotation=Annotated[_FLAG_TYPES.get(kind, kind), flag])
        found.append(parameter)
    return found
