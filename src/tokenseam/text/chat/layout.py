"""Learns from a template how the assistant's turn begins, and what marks its reasoning and its answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from tokenseam.text.chat.messages import REASONING_KEYS, Message
from tokenseam.text.chat.probe import (
    ANSWER,
    NAMES,
    RESULT,
    TAG,
    THOUGHT,
    TemplateProbe,
    assistant,
    leading_space,
    shared_start,
    tool_result,
    trailing_space,
    units,
)
from tokenseam.text.reply import Reasoning

_THINKING_ON = {"enable_thinking": True, "thinking": True}
_THINKING_OFF = {"enable_thinking": False, "thinking": False}
_CALL = [(NAMES[0], {"probe_string": "probe_value"})]
# An opening tag at the end of a prompt, perhaps closed at once.
_LAST_TAG = re.compile(r"(?:(<([\w:]+)>)(\s*)(?:</\2>(\s*))?|(\[(\w+)\])(\s*)(?:\[/\6\](\s*))?)\Z")
# Markers that carry the block's name between two tags, as in <|open|>think<|sep|> and <|close|>think<|sep|>.
_NAMED_PAIR = re.compile(
    rf"(?P<opener>(?:{TAG.pattern})(?P<rest>\w+(?:{TAG.pattern}))){THOUGHT}(?P<closer>(?:{TAG.pattern})(?P=rest))"
)
_CLOSING_TAG = re.compile(r"([<\[◁])/([\w:]*(?:think|thought|reason)[\w:]*[>\]▷])", re.IGNORECASE)


@dataclass(frozen=True)
class TurnLayout:
    """A reply reads `header [opener thought closer gap] answer_opening answer`."""

    header: str = ""
    """The text from the end of a user's content to the start of the reply."""
    header_after_result: str = ""
    """The same from the end of a tool's result."""
    reasoning: Reasoning | None = None
    padding: tuple[str, str] = ("", "")
    """The whitespace on each side of a thought."""
    answer_opening: str = ""
    gap_when_empty: str = ""
    """The whitespace between an empty block and the answer."""
    prompt_may_open: bool = False
    """Whether the generation prompt opens the block, at least under some switch."""
    shows_replies: bool = False
    """Whether a finished turn goes on from the generation prompt, and so shows what the model writes."""

    @property
    def has_channels(self) -> bool:
        """Whether reasoning, answer and calls are messages of their own, so that the closer begins the next one."""
        if self.reasoning is None:
            return False
        # The tag that ends a message may differ between the user's and the assistant's.
        first, *rest = units(self.reasoning.closer)
        return self.header.rstrip().endswith("".join(rest) if TAG.match(first) and rest else self.reasoning.closer)

    def without_block(self, reply: str) -> str:
        """The reply less the empty block, or the half of one, with which it starts."""
        if (block := self.reasoning) is None:
            return reply
        opener, closer, gap = map(re.escape, (block.opener, block.closer, block.gap))
        return re.sub(rf"\A\s*(({opener}\s*)?{closer}({gap})?|{opener}\s*\Z)", "", reply)


def learn_layout(probe: TemplateProbe, source: str, declared: Reasoning | None) -> TurnLayout:
    """`source` is the template's text, and `declared` the block that the model's files name."""
    prompt, before_answer = probe.text(), _before(probe.text(assistant(ANSWER)), ANSWER)
    found = next(_blocks_around_thoughts(probe), None) or _block_in_prompt(probe, before_answer)
    if declared and not (found and found.reasoning and found.reasoning.opener.startswith(declared.opener)):
        found = TurnLayout(reasoning=declared)
    layout = found or _block_in_source(source)
    after_result = probe.text(assistant("", _CALL), tool_result(0, RESULT)).partition(RESULT)[2]
    header = _header(prompt, before_answer)
    if block := layout.reasoning:
        if layout.header and header.startswith(layout.header) and header.removeprefix(layout.header).strip():
            header = layout.header
        header, after_result = (_without_last_block(text, block) for text in (header, after_result))
        prompts = (prompt, probe.text(**_THINKING_ON))
        layout = replace(layout, prompt_may_open=any(each.rstrip().endswith(block.opener) for each in prompts))
    layout = replace(layout, header=header, header_after_result=after_result)
    lead = before_answer.removeprefix(header)
    if block and block.closer in lead:
        gap = leading_space(lead.partition(block.closer)[2])
        layout = replace(layout, reasoning=replace(block, gap=block.gap or gap), gap_when_empty=gap)
    opening = layout.without_block(lead)
    if layout.without_block(prompt.rpartition(header)[2] if header.strip() else prompt).strip() not in (
        "",
        opening.strip(),
    ):
        return layout
    return replace(layout, answer_opening=opening if opening.strip() else "", shows_replies=True)


def _before(text: str, word: str) -> str:
    return text.partition(word)[0] if word in text else ""


def _header(prompt: str, before_answer: str) -> str:
    """The start of a finished turn that the prompt writes too. A prompt may put instructions of its own before it."""
    starts = [start for start in accumulate(units(before_answer)) if start.strip() and prompt.endswith(start)]
    return max([shared_start(prompt, before_answer), *starts], key=len)


def _without_last_block(text: str, block: Reasoning) -> str:
    opener, closer = re.escape(block.opener), re.escape(block.closer)
    return re.sub(rf"{opener}\s*({closer}\s*)?\Z", "", text)


def _turns_with_thoughts() -> Iterator[tuple[Message, Message]]:
    """A turn with a thought in each place where templates look for one, and the same turn without it."""
    answer, thought = assistant(ANSWER), dict.fromkeys(REASONING_KEYS, THOUGHT)
    yield answer | thought, answer
    # Some templates keep only the thought that leads to a call.
    yield assistant("", _CALL) | thought, assistant("", _CALL)
    yield assistant([{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]), answer
    yield assistant({"blocks": [{"type": "thoughts", "text": THOUGHT}, {"type": "response", "text": ANSWER}]}), answer


def _blocks_around_thoughts(probe: TemplateProbe) -> Iterator[TurnLayout]:
    for switches in ({}, _THINKING_ON):
        for turn, plain in _turns_with_thoughts():
            end = NAMES[0] if "tool_calls" in turn else ANSWER
            before, _, after = probe.text(turn, **switches).partition(THOUGHT)
            # A quote before the thought shows that the template printed the message as data.
            if end not in after or before.endswith(("'", '"')):
                continue
            after, lead = _before(after, end), _before(probe.text(plain, **switches), end)
            prompt = probe.text(**switches)
            header = shared_start(_header(prompt, lead), before)
            # A finished turn may lack the words with which the generation prompt opens the block.
            extra = prompt.removeprefix(header).strip() if prompt.startswith(header) else ""
            extra = "" if after.strip().startswith(extra) else extra
            opener = before.removeprefix(header).strip() or extra or _last_marker(header)
            start = before.rpartition(opener)[0] if opener and opener in before else header
            closer = _closer(after.strip(), lead.removeprefix(start.rstrip()).strip(), opener, is_call=end != ANSWER)
            if named := _NAMED_PAIR.search(before + THOUGHT + after):
                opener, closer, start = named["opener"], named["closer"], before.removesuffix(named["opener"])
            if opener and closer:
                gap = leading_space(after.partition(closer)[2]) if end == ANSWER else ""
                block = Reasoning(
                    opener, closer, False, gap, start.removeprefix(header) if start.startswith(header) else ""
                )
                yield TurnLayout(start, reasoning=block, padding=(trailing_space(before), leading_space(after)))


def _last_marker(text: str) -> str:
    """The tag that ends the text, or else its last line."""
    *_, last = "", *units(text.rstrip())
    return last if TAG.fullmatch(last) else TAG.split(text.rstrip())[-1].rpartition("\n")[2].strip()


def _closer(after: str, lead: str, opener: str, is_call: bool) -> str:
    """`after` follows a thought, and `lead` starts the same turn without one."""
    if after == lead:
        return "" if is_call else after
    if after.endswith(lead) and not lead.startswith(opener):
        return after.removesuffix(lead).strip()
    tag = TAG.match(after)
    return tag[0] if tag else "" if is_call else after


def _block_in_prompt(probe: TemplateProbe, before_answer: str) -> TurnLayout | None:
    """A tag that ends the generation prompt under some switch, and does not start every turn."""
    for switches in (_THINKING_OFF, {}, _THINKING_ON):
        if found := _LAST_TAG.search(probe.text(**switches)):
            opener, _, space, gap = found.groups("")[:4] if found[1] else found.groups("")[4:]
            if not before_answer.rstrip().endswith(opener):
                block = Reasoning(opener, f"{opener[0]}/{opener[1:]}", False, gap)
                return TurnLayout(reasoning=block, padding=(space[:1], space[:1]))
    return None


def _block_in_source(source: str) -> TurnLayout:
    """The block that the template only cuts from old turns, writes empty, or asks for in its instructions."""
    found = _CLOSING_TAG.search(source)
    return TurnLayout(reasoning=Reasoning(found[1] + found[2], found[0], False) if found else None)
