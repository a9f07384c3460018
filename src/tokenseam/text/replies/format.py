"""Works out how a model writes reasoning and tool calls, from what its template makes of a few probe conversations."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any
from weakref import WeakKeyDictionary

from tokenseam.errors import TokenseamError
from tokenseam.text.codec import Codec
from tokenseam.text.replies.call_form import CallForm, Slot
from tokenseam.text.replies.parser import ExpectedCalls, ReplyParser
from tokenseam.text.replies.pieces import CallArguments, CallStart, Thought, joined
from tokenseam.text.reply import Reasoning

_QUESTION, _ANSWER, _THOUGHT = "ProbeQuestion", "ProbeAnswer", "ProbeThought"
_NAMES, _IDS = ("probe_first", "probe_other"), ("probeid01", "probeid02")
_ARGUMENTS = {"probe_key": "probe_value"}
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _SCHEMA}} for name in _NAMES
]
_THINKING = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
_THINKING_SWITCHES: tuple[dict[str, bool], ...] = (
    {},
    {"enable_thinking": False},
    {"enable_thinking": True, "thinking": True},
)
# An opening tag at the end of a prompt, perhaps closed at once.
_LAST_TAG = re.compile(r"(<([\w:]+)>)\s*(</\2>\s*)?$|(\[(\w+)\])\s*(\[/\5\]\s*)?$")
# Models mix up the two names, whichever their template uses.
_ARGUMENT_KEYS = dict.fromkeys(("arguments", "parameters"), Slot.ARGUMENTS)
_SLOTS = re.compile(rf'({_NAMES[0]}|{_IDS[0]}|\{{\s*"probe_key":\s*"probe_value"\s*\}})')


@dataclass(frozen=True)
class ReplyFormat:
    header: str = ""
    """The text from the end of a user's content to the start of the reply, less any reasoning block."""
    reasoning: Reasoning | None = None
    shows_tools: bool = False
    calls: CallForm | None = None


_FORMATS: WeakKeyDictionary[Codec, dict[bool, ReplyFormat]] = WeakKeyDictionary()


def reply_format(codec: Codec, with_tools: bool) -> ReplyFormat:
    """The model's reply format, cached. It may differ with tools, for which some models have another template."""
    known = _FORMATS.setdefault(codec, {})
    if with_tools not in known:
        known[with_tools] = _detect_format(codec, with_tools)
    return known[with_tools]


@dataclass(frozen=True)
class _TemplateProbe:
    codec: Codec
    tools: Sequence[Mapping[str, Any]] | None

    def ids(self, *turns: Mapping[str, Any], **switches: bool) -> list[int]:
        """The ids of a question and the given turns; none if the template refuses them."""
        messages = [{"role": "user", "content": _QUESTION}, *turns]
        try:
            return self.codec.encode_chat(
                messages, self.tools, messages[-1]["role"] != "assistant", template_kwargs=switches
            )
        except TokenseamError:
            return []

    def text(self, *turns: Mapping[str, Any], **switches: bool) -> str:
        """What follows the question."""
        return self.codec.decode(self.ids(*turns, **switches)).partition(_QUESTION)[2]

    def reply(self, header: str, turn: Mapping[str, Any]) -> str:
        """What the model would write for `turn`."""
        text = self.text(turn)
        if not text.startswith(header):
            return ""
        text = text.removeprefix(header).removesuffix(self.text(_assistant(_ANSWER)).partition(_ANSWER)[2])
        for token in self.codec.stop_token_ids:
            if spelling := self.codec.decode([token]):
                text = text.partition(spelling)[0]
        return text


def _assistant(content: str, calls: int = 0) -> dict[str, Any]:
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for name, call_id in zip(_NAMES[:calls], _IDS, strict=False)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": tool_calls} if calls else {})


def _detect_format(codec: Codec, with_tools: bool) -> ReplyFormat:
    shows_tools = with_tools and "probe_key" in codec.decode(_TemplateProbe(codec, _TOOLS).ids())
    probe = _TemplateProbe(codec, _TOOLS if shows_tools else None)
    before_answer = probe.text(_assistant(_ANSWER)).partition(_ANSWER)[0]
    reasoning = _reasoning_in_prompt(probe, before_answer)
    prompt = probe.text().partition(reasoning.opener)[0] if reasoning else probe.text()
    header = commonprefix([prompt, before_answer])  # noqa: RUF071 (these are not paths)
    reasoning = reasoning or _reasoning_in_history(probe, header)
    # If the generation prompt ends in text that a finished turn lacks, that turn does not show what the model writes.
    turns_are_replies = prompt.removeprefix(header).strip() in ("", reasoning and reasoning.closer)
    calls = _call_form(probe, header, reasoning) if shows_tools and turns_are_replies else None
    return ReplyFormat(header, reasoning, shows_tools, calls)


def _reasoning_in_prompt(probe: _TemplateProbe, before_answer: str) -> Reasoning | None:
    """A reasoning tag that ends the generation prompt under some switch, and does not start every turn."""
    for switches in _THINKING_SWITCHES:
        if found := _LAST_TAG.search(probe.text(**switches)):
            opener = found[1] or found[4]
            if not before_answer.rstrip().endswith(opener):
                return Reasoning(opener, f"{opener[0]}/{opener[1:]}", False)
    return None


def _reasoning_in_history(probe: _TemplateProbe, header: str) -> Reasoning | None:
    """The text that the template puts around a message's reasoning, or the block that it cuts from an old turn."""
    opener, _, rest = probe.reply(header, _assistant(_ANSWER) | _THINKING).partition(_THOUGHT)
    closer, answer, _ = rest.partition(_ANSWER)
    if answer and opener.strip() and closer.strip():
        return Reasoning(opener.strip(), closer.strip(), False)
    later = probe.text(_assistant(f"<think>{_THOUGHT}</think>{_ANSWER}"), {"role": "user", "content": "Go on."})
    return Reasoning("<think>", "</think>", False) if _ANSWER in later and _THOUGHT not in later else None


def _call_form(probe: _TemplateProbe, header: str, reasoning: Reasoning | None) -> CallForm | None:
    one, two = (probe.reply(header, _assistant("", count)) for count in (1, 2))
    if reasoning:
        one, two = (
            text.split(reasoning.closer)[1].lstrip() if reasoning.closer in text else text for text in (one, two)
        )
    form = _object_form(one) or _marked_form(one)
    if form is None:
        return None
    first = one.removesuffix(form.closing)
    second = one.removeprefix(form.opening).replace(_NAMES[0], _NAMES[1]).replace(_IDS[0], _IDS[1])
    if two.startswith(first) and two.endswith(second):
        form = replace(form, between=two[len(first) : -len(second)])
    controls = probe.codec.table.control_ids.intersection(probe.ids(_assistant("", 1)) + probe.ids(_assistant("", 2)))
    spellings = {probe.codec.decode([token]): token for token in sorted(controls)}
    form = replace(form, markers={text: token for text, token in spellings.items() if text in one or text in two})
    after_thinking = probe.reply(header, _assistant("", 1) | _THINKING)
    return form if _parses(after_thinking or one, form, reasoning) else None


def _parts(call: str) -> tuple[str | Slot, ...]:
    slots = {_NAMES[0]: Slot.NAME, _IDS[0]: Slot.ID}
    return tuple(slots.get(part, Slot.ARGUMENTS) if n % 2 else part for n, part in enumerate(_SLOTS.split(call)))


def _object_form(text: str) -> CallForm | None:
    """The form whose call is one JSON object of nothing but a name, arguments and perhaps an id."""
    slots = {json.dumps(_NAMES[0]): Slot.NAME, json.dumps(_IDS[0]): Slot.ID, json.dumps(_ARGUMENTS): Slot.ARGUMENTS}
    start = text.find("{")
    with suppress(ValueError, KeyError):
        call, end = json.JSONDecoder().raw_decode(text, start if start >= 0 else len(text))
        keys = _ARGUMENT_KEYS | {key: slots[json.dumps(value)] for key, value in call.items()}
        return CallForm(text[:start], _parts(text[start:end]), None, text[end:], keys, {})
    return None


def _marked_form(text: str) -> CallForm | None:
    """The form in which markers set off a name, perhaps an id, and last the arguments."""
    parts = _parts(text)
    if parts[1::2] not in ((Slot.NAME, Slot.ARGUMENTS), (Slot.NAME, Slot.ID, Slot.ARGUMENTS)):
        return None
    opening, closing = str(parts[0]), str(parts[-1])
    # A brace in the opening means a JSON object with keys that we do not know.
    return CallForm(opening, parts[1:-1], None, closing, {}, {}) if opening.strip() and "{" not in opening else None


def _parses(reply: str, form: CallForm, reasoning: Reasoning | None) -> bool:
    """Whether the parser, given this form, gets back the probe's call and nothing else."""
    parser = ReplyParser(reasoning, ExpectedCalls(form, _NAMES, True))
    match [piece for piece in joined(parser.feed(reply) + parser.finish()) if piece != Thought(_THOUGHT)]:
        case [CallStart(name=name), CallArguments(text=arguments)]:
            return name == _NAMES[0] and bool(_SLOTS.fullmatch(arguments))
    return False
