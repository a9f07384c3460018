"""Writes a final assistant message that is to be continued. The template never sees it, so cannot change or cut it."""

import re

from tokenseam.errors import TokenseamError
from tokenseam.text.chat.layout import TurnLayout
from tokenseam.text.chat.tags import TAG_PATTERN, without_tags


def with_prefill(start: str, thought: str, content: str, layout: TurnLayout) -> str:
    """`start` is the chat up to the content of a last message with no reasoning."""
    if (block := layout.reasoning) is None:
        if thought:
            raise TokenseamError(
                "the last message has reasoning, for which this model has no markers, so it cannot be continued: "
                "move that text into its content"
            )
        return start + content
    plain, opener = without_tags(content), block.opener + layout.padding[0]
    if thought:
        closer = layout.padding[1] + block.closer + block.gap + layout.answer_opening
        return _without_lead(start, layout) + opener + thought + (closer + content if content else "")
    if not plain.lstrip().startswith(block.opener):
        # A reply to a prompt that opened the block holds only its closer.
        if not (block.closer in plain and layout.prompt_may_open):
            return start + content
        content = opener + content
    for marker in (block.opener, block.closer, layout.answer_opening.strip()):
        content = _as_markup(marker, content)
    return _without_lead(start, layout) + content


def _without_lead(start: str, layout: TurnLayout) -> str:
    """The text less the empty block and the marker that the template wrote before the content."""
    assert layout.reasoning
    opener, closer = re.escape(layout.reasoning.opener), re.escape(layout.reasoning.closer)
    lone_closer = "" if layout.has_channels else rf"|{closer}\s*\Z"
    return re.sub(rf"{opener}\s*({closer}\s*)?\Z{lone_closer}", "", start.removesuffix(layout.answer_opening))


def _as_markup(marker: str, content: str) -> str:
    """Take the tags out of the marker's first spelling, so that it is encoded as the template's own would be."""
    tagged = "".join(f"{re.escape(character)}(?:{TAG_PATTERN})?" for character in marker)
    return re.sub(tagged, lambda _: marker, content, count=1)
