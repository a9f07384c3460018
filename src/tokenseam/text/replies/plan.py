"""Plans a chat's reply: how the watcher treats it, a grammar for its tool calls, and its parser."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.params import StructuredOutputsParams
from tokenseam.text.codec import Codec
from tokenseam.text.replies.call_form import NAME_PATTERN
from tokenseam.text.replies.call_grammar import call_grammar
from tokenseam.text.replies.format import ReplyFormat, reply_format
from tokenseam.text.replies.parser import ExpectedCalls, ReplyParser
from tokenseam.text.reply import Reasoning, Reply

MAX_TOOLS = 512
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_PROMPT_END_TOKENS = 64


@dataclass(frozen=True)
class ReplyPlan:
    reply: Reply
    structured_outputs: StructuredOutputsParams | None = None
    calls: ExpectedCalls | None = None

    def parser(self) -> ReplyParser:
        """A new parser, for one output."""
        return ReplyParser(self.reply.reasoning, self.calls, continues=not self.reply.fresh)


def plan_reply(
    codec: Codec,
    prompt_ids: Sequence[int],
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool | None = True,
    continues: bool = False,
) -> ReplyPlan:
    """`tools` and `tool_choice` are as in OpenAI's API. `continues` says that the prompt ends inside the reply."""
    schemas = _schemas(tools or ())
    forced = _forced(tool_choice, schemas)
    format = reply_format(codec, with_tools=bool(schemas))
    reply = Reply(fresh=not continues, reasoning=_reasoning(format, codec, prompt_ids, continues))
    if schemas and not format.shows_tools:
        raise TokenseamError(
            "this model's chat template ignores tools, so the model would never see them: "
            "leave tools out, or give a template that writes them with --chat-template"
        )
    if not schemas or tool_choice == "none":
        return ReplyPlan(reply)
    if (form := format.calls) is None:
        raise TokenseamError(
            "this model's chat template writes tool calls in a form that tokenseam cannot parse: "
            'set tool_choice to "none" and read any calls from the content'
        )
    # As in OpenAI's API, a named function is called exactly once.
    parallel = parallel_tool_calls is not False and form.between is not None and not isinstance(tool_choice, Mapping)
    strict = {tool["function"]["name"] for tool in tools or () if tool["function"].get("strict")}
    grammar = None
    if forced or strict:
        enforced = forced or {name: schema if name in strict else {} for name, schema in schemas.items()}
        grammar = call_grammar(
            form, enforced, parallel=parallel, optional=not forced, follows_reasoning=reply.reasoning is not None
        )
    return ReplyPlan(
        replace(reply, shown_ids=frozenset(form.markers.values())),
        StructuredOutputsParams(grammar=grammar) if grammar else None,
        ExpectedCalls(form, frozenset(schemas), parallel),
    )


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


def _forced(tool_choice: object, schemas: dict[str, Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    """The tools of which the reply must call one."""
    if tool_choice in (None, "none", "auto"):
        return {}
    name = _function_name(tool_choice)
    if name is None and tool_choice != "required":
        raise TokenseamError(
            'tool_choice must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
        )
    if not schemas:
        raise TokenseamError("tool_choice asks for a call, but there are no tools: add them, or leave it out")
    if name is not None and name not in schemas:
        raise TokenseamError(f"tool_choice names {name[:80]!r}, which is not in tools: add it, or name another")
    return schemas if name is None else {name: schemas[name]}


def _reasoning(format: ReplyFormat, codec: Codec, prompt_ids: Sequence[int], continues: bool) -> Reasoning | None:
    """The reasoning block as the prompt leaves it: still to come, already open, or None if it is over."""
    block = format.reasoning
    if block is None:
        return None
    if continues:
        prompt = codec.decode(prompt_ids)
        written = (prompt.rpartition(format.header)[2] if format.header else prompt).strip()
        is_open = written.startswith(block.opener) and block.closer not in written
        is_past = bool(written)
    else:
        ending = codec.decode(prompt_ids[-_PROMPT_END_TOKENS:]).rstrip()
        is_open, is_past = ending.endswith(block.opener), ending.endswith(block.closer)
    return replace(block, opened_by_prompt=True) if is_open else None if is_past else block
