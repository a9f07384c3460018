"""Plans a chat's reply: how the watcher treats it, its grammars, and its parser."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tokenseam.errors import TokenseamError
from tokenseam.params import StructuredOutputsParams
from tokenseam.text.chat.layout import TurnLayout
from tokenseam.text.codec import Codec
from tokenseam.text.replies.call_reader import ExpectedCalls
from tokenseam.text.replies.format import ReplyFormat, reply_format
from tokenseam.text.replies.forms import NAME_PATTERN, AnswerForm
from tokenseam.text.replies.grammars import AllowedCalls, call_grammar, in_answer_form, text_grammar
from tokenseam.text.replies.parser import ReplyParser
from tokenseam.text.reply import Reasoning, Reply

MAX_TOOLS = 512
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_PROMPT_END_TOKENS = 64


@dataclass(frozen=True)
class ReplyPlan:
    reply: Reply
    structured_outputs: StructuredOutputsParams | None
    """What takes the place of the request's own."""
    answer: AnswerForm
    endings: Sequence[str]
    calls: ExpectedCalls | None = None

    def parser(self) -> ReplyParser:
        """A new parser, for one output."""
        return ReplyParser(self.reply.reasoning, self.calls, not self.reply.fresh, self.answer, self.endings)


class _Choice(NamedTuple):
    names: list[str]
    """The tools that may be called."""
    is_forced: bool = False
    is_single: bool = False


class _Start(NamedTuple):
    """Where the prompt leaves the reply."""

    reasoning: Reasoning | None
    """The block, if it is open or still to come."""
    gap: str = ""
    """What is missing of the whitespace after a closed block."""
    is_in_answer: bool = False


def plan_reply(
    codec: Codec,
    prompt_ids: Sequence[int],
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool | None = True,
    continues: bool = False,
    shape: StructuredOutputsParams | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> ReplyPlan:
    """`tools` and `tool_choice` are as in OpenAI's API, and `shape` is the format of an answer.

    `continues` says that the prompt ends inside the reply.
    """
    schemas = _schemas(tools or ())
    choice = _choice(tool_choice, schemas)
    format = reply_format(codec, bool(schemas), template_kwargs)
    if schemas and not (format.shows_tools or format.why_no_calls):
        raise TokenseamError(
            "this model's chat template ignores tools, so the model would never see them: "
            "leave tools out, or give a template that writes them with --chat-template"
        )
    start = _start(format.layout, codec, prompt_ids, continues)
    gap = start.gap if continues or format.layout.gap_when_empty else ""
    answer = replace(format.answer, opening="" if start.is_in_answer else gap + format.answer.opening)
    shown = _shown_ids(codec, format, bool(choice.names))
    reply = Reply(not continues, shown, start.reasoning, answer.opening.lstrip())
    reply = replace(reply, ends_at_answer=format.ends_at_answer)
    plan = ReplyPlan(reply, shape and in_answer_form(shape, answer, format.markers), answer, format.endings)
    if not choice.names:
        return plan
    if (form := format.calls) is None:
        raise TokenseamError(
            f"this model's chat template {format.why_no_calls}, so tokenseam cannot parse its tool calls: "
            'set tool_choice to "none" and read any calls from the content, or give another --chat-template'
        )
    parallel = parallel_tool_calls is not False and form.between is not None and not choice.is_single
    plan = replace(plan, calls=ExpectedCalls(form, schemas, parallel, may_follow_text=shape is None))
    strict = {tool["function"]["name"] for tool in tools or () if tool["function"].get("strict")}
    if not (choice.is_forced or strict or shape or len(choice.names) < len(schemas)):
        return plan
    held = {name: schemas[name] if choice.is_forced or name in strict else {} for name in choice.names}
    opening = form.after_text if start.is_in_answer and form.after_text else start.gap + form.opening
    allowed = AllowedCalls(replace(form, opening=opening), held, parallel, strict)
    others = sorted(codec.table.control_ids - codec.stop_token_ids - {*format.markers.values()})
    calls = StructuredOutputsParams(grammar=call_grammar(allowed, answer, format.markers, others))
    if choice.is_forced:
        return replace(plan, structured_outputs=calls)
    if shape is None:
        text = text_grammar(AllowedCalls(form, held, parallel, strict), list(schemas), answer, format.markers)
        plan = replace(plan, structured_outputs=StructuredOutputsParams(grammar=text))
    return replace(plan, reply=replace(reply, calls=calls))


def _shown_ids(codec: Codec, format: ReplyFormat, has_calls: bool) -> frozenset[int]:
    """The special ids that the parser must see. An opening that is one token needs no parser to be left out."""
    if has_calls and format.answer.header_end:
        return codec.table.special_ids
    opening = "" if format.answer.opening.strip() in format.markers else format.answer.opening
    wanted = opening + format.answer.separator + (format.answer.closing if opening else "")
    return frozenset(token for spelling, token in format.markers.items() if has_calls or spelling in wanted)


def _schemas(tools: Sequence[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    if len(tools) > MAX_TOOLS:
        raise TokenseamError(f"tools has {len(tools)} entries, and the limit is {MAX_TOOLS}: send fewer")
    schemas: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(tools):
        name = _function_name(tool)
        if name is None:
            raise TokenseamError(f'tools[{index}] must be {{"type": "function", "function": {{"name": ...}}}}')
        if not re.fullmatch(NAME_PATTERN, name):
            raise TokenseamError(f"the name of tools[{index}] may hold only letters, digits and _ - . / : so rename it")
        if name in schemas:
            raise TokenseamError(f"tools[{index}] has the name of an earlier tool: rename or remove one")
        schema = tool["function"].get("parameters")
        if not (schema is None or (isinstance(schema, Mapping) and schema.get("type", "object") == "object")):
            raise TokenseamError(f'the parameters of tools[{index}] must be a JSON Schema with "type": "object"')
        schemas[name] = schema or _NO_PARAMETERS
    return schemas


def _function_name(entry: object) -> str | None:
    match entry:
        case {"function": {"name": str(name)}, **rest} if rest.get("type", "function") == "function":
            return name
    return None


def _choice(tool_choice: object, schemas: Mapping[str, object]) -> _Choice:
    match tool_choice:
        case "none":
            return _Choice([])
        case None | "auto":
            return _Choice(list(schemas))
        case "required":
            choice = _Choice(list(schemas), is_forced=True)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}} if (
            tools and all(map(_function_name, tools))
        ):
            choice = _Choice([*dict.fromkeys(str(_function_name(tool)) for tool in tools)], mode == "required")
        case _ if name := _function_name(tool_choice):
            # As in OpenAI's API, a named function is called exactly once.
            choice = _Choice([name], is_forced=True, is_single=True)
        case _:
            raise TokenseamError(
                'tool_choice must be "none", "auto", "required", {"type": "function", "function": {"name": ...}}, or '
                '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [such functions]}}'
            )
    if not schemas:
        raise TokenseamError("tool_choice asks for a call, but there are no tools: add them, or leave it out")
    if unknown := [each for each in choice.names if each not in schemas]:
        raise TokenseamError(f"tool_choice names {unknown[0][:80]!r}, which is not in tools: add it, or name another")
    return choice


def _start(layout: TurnLayout, codec: Codec, prompt_ids: Sequence[int], continues: bool) -> _Start:
    block = layout.reasoning
    if not (block or layout.answer_opening):
        return _Start(None)
    prompt = codec.decode(prompt_ids if continues else prompt_ids[-_PROMPT_END_TOKENS:])
    written = ""
    if continues:
        headers = [each.rstrip() for each in (layout.header, layout.header_after_result) if each.strip()]
        written = min((prompt.rpartition(header)[2] for header in headers), key=len, default=prompt).strip()
    ending, opening = prompt.rstrip(), layout.answer_opening.strip()
    if opening and ending.endswith(opening):
        return _Start(None, is_in_answer=True)
    if block is None:
        return _Start(None, is_in_answer=bool(written))
    if (
        (written.startswith(block.opener) and block.closer not in written)
        if continues
        else ending.endswith(block.opener)
    ):
        return _Start(replace(block, opened_by_prompt=True))
    # Where a reply has channels, every generation prompt ends as the closer does.
    if ending.endswith(block.closer) and (
        not layout.has_channels or ending.removesuffix(block.closer).rstrip().endswith(block.opener)
    ):
        return _Start(None, block.gap[len(prompt) - len(ending) :])
    return _Start(None, is_in_answer=True) if written else _Start(block)
