"""Finds the variables with which a chat template turns reasoning on or off, or sets its effort."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, get_args

from tokenseam.errors import TokenseamError
from tokenseam.text.chat.probe import TemplateProbe
from tokenseam.text.codec import Codec

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_USUAL_EFFORTS = ("low", "medium", "high")


def thinks_at(effort: str | None) -> bool | None:
    """Whether an effort turns reasoning on or off. A level of a template's own does neither."""
    return effort != "none" if effort in _EFFORTS else None


def reasoning_variables(
    codec: Codec, thinks: bool | None, effort: str | None, given: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The request's `given` variables, and its settings under this template's names, if the model can reason."""
    switches = {} if thinks is None else dict.fromkeys(_switches(codec), thinks)
    variables: dict[str, Any] = {**switches, **(given or {})}
    if thinks is False:
        # A model that cannot stop reasoning does as little of it as it can.
        effort = None if switches else "none"
    if effort and effort not in _EFFORTS:
        if not _efforts(codec):
            raise TokenseamError(f"reasoning_effort {effort!r} is unknown: use {', '.join(_EFFORTS)}")
        variables["reasoning_effort"] = effort
    elif effort and (known := [each for each in _efforts(codec) if each != "none" or effort == "none"]):
        wanted = _EFFORTS.index(effort)
        variables["reasoning_effort"] = min(known, key=lambda each: abs(_EFFORTS.index(each) - wanted))
    return variables


@lru_cache(maxsize=8)
def _switches(codec: Codec) -> list[str]:
    """Many templates use the word `thinking` for a message's reasoning, so it is a switch only if it acts as one."""
    names = ["enable_thinking"] if "enable_thinking" in (codec.chat_template or "") else []
    return names + ["thinking"] * (_prompt(codec, "thinking", True) != _prompt(codec, "thinking", False))


@lru_cache(maxsize=8)
def _efforts(codec: Codec) -> list[Effort]:
    """The levels that the template takes. One that prints any value knows only the usual ones and those it names."""
    source = codec.chat_template
    if source is None:
        return [effort for effort in _EFFORTS if _prompt(codec, "reasoning_effort", effort)]
    if "reasoning_effort" not in source:
        return []
    named = [each for each in _EFFORTS if each in _USUAL_EFFORTS or f'"{each}"' in source or f"'{each}'" in source]
    return [effort for effort in named if _prompt(codec, "reasoning_effort", effort)] or named


def _prompt(codec: Codec, name: str, value: bool | str) -> str:
    return TemplateProbe(codec.render_sample, False, {name: value}).whole_text()
