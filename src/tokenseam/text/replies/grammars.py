"""Writes the Lark grammars that hold a reply to the model's own form, and its calls to each tool's schema."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.params import StructuredOutputsParams
from tokenseam.text.chat.probe import TAG, leading_space
from tokenseam.text.replies.arguments.json_object import JsonArguments
from tokenseam.text.replies.arguments.rule import arguments_rule
from tokenseam.text.replies.forms import AnswerForm, CallForm, is_marker
from tokenseam.text.replies.lark import ANY_TEXT, NOTHING, GrammarWriter, lacking, literal, loosely, one_of
from tokenseam.text.replies.slots import Slot

_SLOT_RULES = {Slot.ID: "/[a-zA-Z0-9_-]{1,64}/", Slot.INDEX: "/[0-9]{1,4}/"}


@dataclass(frozen=True)
class AllowedCalls:
    form: CallForm
    schemas: Mapping[str, Mapping[str, Any]]
    """The parameters of each tool that may be called, by its name."""
    parallel: bool
    strict: Collection[str]
    """The tools whose schemas must be enforced in full."""


def call_grammar(calls: AllowedCalls, answer: AnswerForm, markers: Mapping[str, int], others: Sequence[int]) -> str:
    """For a reply that is all calls. `others` are the control ids that a model may add to a header."""
    grammar, form = GrammarWriter(markers), calls.form
    lead = one_of([NOTHING, literal(leading_space(form.opening))])
    starts = [f"{lead} {grammar.fixed(form.opening.lstrip())} {_calls(grammar, calls)}"]
    match form.call:
        case (Slot.NAME, str(rest), Slot.ARGUMENTS) if answer.header_end and rest.endswith(answer.header_end):
            # Models also put the recipient after the channel, and a token of their own before the kind of content.
            channel, _, kind = rest.removesuffix(answer.header_end).partition(" ")
            token = f"<[{','.join(map(str, others))}]>?" if others else ""
            end = grammar.rule(f'(" "? {token} {literal(kind)})? {grammar.fixed(answer.header_end)}')
            tools = (f"{literal(name)} {end} {_arguments(grammar, calls, name)}" for name in calls.schemas)
            starts.append(f"{grammar.fixed(channel + form.opening)} {one_of(tools)} {grammar.fixed(form.closing)}")
    return grammar.source(one_of(starts), isinstance(form.arguments, JsonArguments))


def text_grammar(calls: AllowedCalls, names: Sequence[str], answer: AnswerForm, markers: Mapping[str, int]) -> str:
    """For free text, up to where the parser would see a call of any of `names` begin, and the calls after it."""
    grammar, form = GrammarWriter(markers), calls.form
    after_text = (form.after_text or "").lstrip()
    openings = [after_text, *([form.opening] if is_marker(form.opening) and not answer.separator else [])]
    limits = [lacking(loosely(_first_marker(each))) for each in openings if each]
    if not is_marker(form.opening) and not answer.opening.strip():
        starts = [f"{{{json.dumps(key)}" for key in form.keys] or names
        pattern = "|".join(loosely(form.opening + start) for start in starts)
        limits.append(rf"~/\s*(<\|\w+\|>\s*)?({pattern})(\W(?s:.*))?/")
    text = grammar.terminal(" & ".join([ANY_TEXT, *limits]))
    bodies = [f"{text} {grammar.fixed(answer.closing)}?"]
    if after_text:
        first = _first_marker(after_text)
        start, *tokens = grammar.split(first)
        if isinstance(start, int):
            opened = f"{text} {grammar.fixed(first)}"
        elif tokens:
            opened = f"{grammar.terminal(f'{text} {literal(start)}')} {grammar.fixed(first.removeprefix(start))}"
        else:
            opened = grammar.rule(f"{text} {literal(first)}", "[lazy]")
        bodies.append(f"{opened} {grammar.fixed(after_text.removeprefix(first))} {_calls(grammar, calls)}")
    return grammar.source(
        f"{grammar.fixed(answer.opening)} {one_of(bodies)}", isinstance(form.arguments, JsonArguments)
    )


def in_answer_form(
    shape: StructuredOutputsParams, answer: AnswerForm, markers: Mapping[str, int]
) -> StructuredOutputsParams:
    """A format with the text around it that the model writes around an answer."""
    if not answer.opening:
        return shape
    from tokenseam.text.watch.grammar_source import grammar_source

    grammar, entry = GrammarWriter(markers), json.loads(grammar_source(shape))
    inner = f"%lark {{\n{entry['lark_grammar']}\n}}" if "lark_grammar" in entry else None
    body = grammar.rule(inner or f"%json {json.dumps(entry['json_schema'])}")
    start = f"{grammar.fixed(answer.opening)} {body} {grammar.fixed(answer.closing)}?"
    return StructuredOutputsParams(grammar=grammar.source(start, inner is None))


def _first_marker(opening: str) -> str:
    """The start of an opening, which commits the model to the rest: its first tag, or else its first word."""
    tag = TAG.match(opening.lstrip())
    return tag[0] if tag else opening.split()[0]


def _calls(grammar: GrammarWriter, calls: AllowedCalls) -> str:
    form = calls.form
    call = grammar.rule(one_of(_call(grammar, calls, name) for name in calls.schemas))
    more = f"({grammar.fixed(form.between)} {call})*" if calls.parallel and form.between is not None else ""
    return f"{call} {more} {grammar.fixed(form.closing)}"


def _call(grammar: GrammarWriter, calls: AllowedCalls, name: str) -> str:
    rules = _SLOT_RULES | {Slot.NAME: literal(name), Slot.ARGUMENTS: _arguments(grammar, calls, name)}
    return " ".join(rules[part] if isinstance(part, Slot) else grammar.fixed(part) for part in calls.form.call)


def _arguments(grammar: GrammarWriter, calls: AllowedCalls, name: str) -> str:
    try:
        return arguments_rule(grammar, calls.form.arguments, name, calls.schemas[name], name in calls.strict)
    except RecursionError as error:
        raise TokenseamError(f"the schema of the tool {name[:80]!r} nests too deeply: flatten it") from error
