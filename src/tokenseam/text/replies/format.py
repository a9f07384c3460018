"""Works out how a model writes reasoning, answers and tool calls, from its template and what its files declare."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from os.path import commonprefix
from typing import Any
from weakref import WeakKeyDictionary

from tokenseam.text.chat.declared import declared_calls, declared_reasoning
from tokenseam.text.chat.layout import TurnLayout, learn_layout
from tokenseam.text.chat.probe import ANSWER, TAG, Call, TemplateProbe, assistant, shared_end, units
from tokenseam.text.codec import Codec
from tokenseam.text.markers import Markers
from tokenseam.text.replies.call_learning import UnlearnedError, Write, hard_turns, learn_calls
from tokenseam.text.replies.forms import AnswerForm, CallForm

_CACHED_FORMATS = 32
_LONGEST_SWITCH = 40


@dataclass(frozen=True)
class ReplyFormat:
    layout: TurnLayout
    answer: AnswerForm
    markers: Mapping[str, int]
    """The control tokens that the forms hold, by spelling."""
    endings: Sequence[str]
    """The spellings of the ids that end a reply."""
    shows_tools: bool = False
    calls: CallForm | None = None
    why_no_calls: str = ""
    """What the template does that leaves its calls unreadable."""
    ends_at_answer: bool = True
    """False if calls hold the id that otherwise ends a reply in its answer."""
    samples: Sequence[tuple[Sequence[Call], str]] = field(default=(), compare=False)
    """Some calls that were read back, each with the text of their reply."""


_FORMATS: WeakKeyDictionary[Codec, dict[str, ReplyFormat]] = WeakKeyDictionary()


def reply_format(codec: Codec, with_tools: bool, template_kwargs: Mapping[str, Any] | None = None) -> ReplyFormat:
    """The model's reply format, cached. Tools may select another template, and a switch another form."""
    switches = {
        name: value
        for name, value in (template_kwargs or {}).items()
        if name != "now" and isinstance(value, bool | int | str) and len(str(value)) <= _LONGEST_SWITCH
    }
    known, key = _FORMATS.setdefault(codec, {}), json.dumps([with_tools, switches], sort_keys=True)
    if (found := known.get(key)) is None:
        if len(known) >= _CACHED_FORMATS:
            known.clear()
        found = known[key] = _learn_format(codec, with_tools, switches)
    return found


def _learn_format(codec: Codec, with_tools: bool, switches: Mapping[str, Any]) -> ReplyFormat:
    probe, config = TemplateProbe(codec.render_sample, with_tools, switches), codec.files.config.options
    prompt = probe.whole_text() if with_tools else ""
    shows_tools = "probe_string" in prompt
    probe = replace(probe, has_tools=shows_tools)
    layout = learn_layout(probe, codec.chat_template or "", declared_reasoning(config))
    stops = [spelling for token in sorted(codec.stop_token_ids) if (spelling := codec.decode([token]))]
    end_of_answer = [] if codec.end_of_answer is None else [codec.decode([codec.end_of_answer])]
    after_answer = probe.text(assistant(ANSWER)).partition(ANSWER)[2]
    format = ReplyFormat(layout, _answer_form(layout, after_answer, stops), {}, stops, shows_tools)
    if with_tools and not prompt:
        format = replace(format, why_no_calls="fails on a chat with ordinary tools")
    elif shows_tools:
        try:
            format = _with_calls(format, partial(_written_reply, probe, format, after_answer))
        except UnlearnedError as error:
            format = replace(format, why_no_calls=str(error))
            with suppress(UnlearnedError):
                format = _with_calls(format, lambda calls, _: declared_calls(config, calls))
    texts = [text for _, text in format.samples]
    ends_at_answer = not any(each in text for each in end_of_answer for text in texts)
    format = replace(format, endings=stops + end_of_answer * ends_at_answer, ends_at_answer=ends_at_answer)
    texts += vars(format.answer).values()
    texts += [format.calls.after_text or ""] if format.calls else []
    controls = {codec.files.spelling_of(token): token for token in sorted(codec.table.control_ids)}
    written = set(Markers(controls).find("\n".join(texts)))
    return replace(
        format, markers={text: token for text, token in controls.items() if token in written and text.strip()}
    )


def _answer_form(layout: TurnLayout, after_answer: str, endings: Sequence[str]) -> AnswerForm:
    opening, block = layout.answer_opening, layout.reasoning
    closing = min((after_answer.partition(ending)[0] for ending in endings), key=len, default=after_answer).strip()
    if closing == after_answer.strip():
        # With no stop id to end it, the text may run on into the next turn.
        closing = "".join(TAG.findall(closing)[:1])
    closing = closing if opening else ""
    if not (block and layout.has_channels):
        return AnswerForm(opening, closing)
    *start, last = "", *units(opening.strip())
    has_headers = any(start) and TAG.fullmatch(last) and block.opener.endswith(last)
    return AnswerForm(opening, closing, block.closer, last if has_headers else "")


def _written_reply(probe: TemplateProbe, format: ReplyFormat, ending: str, calls: Sequence[Call], content: str) -> str:
    """What the model would write for such a turn, less any empty block. `ending` is what follows a plain answer."""
    layout = format.layout
    if not (text := probe.text(assistant(content, calls))):
        return ""
    header = commonprefix([layout.header, text])  # noqa: RUF071 (these are not paths)
    if not layout.shows_replies or header.strip() != layout.header.strip():
        raise UnlearnedError("starts a turn with calls otherwise than its generation prompt does")
    text = layout.without_block(text.removeprefix(header))
    if not any(spelling in text for spelling in format.endings):
        # Of the end of the turn, only whole tags are taken off, since a call may end in the same word or bracket.
        shared = shared_end(text, ending)
        tag = TAG.search(shared)
        return text.removesuffix(shared[tag.start() :] if tag else ending)
    for spelling in format.endings:
        text, _, rest = text.partition(spelling)
        if not content and calls[0][0] not in text and calls[0][0] in rest:
            raise UnlearnedError(f"ends the turn with {spelling.strip()} before it writes a call")
    return text


def _with_calls(format: ReplyFormat, write: Write) -> ReplyFormat:
    form, answer = learn_calls(write), format.answer
    if answer.separator and not (form.after_text or "").startswith(answer.separator):
        form = replace(form, after_text=answer.separator + form.opening)
    samples = [(calls, write(calls, "")) for calls in hard_turns(form)]
    return replace(format, calls=form, why_no_calls="", samples=samples)
