"""A template that shows tools must write calls that can be read back, and must show the model their results."""

import json
from collections.abc import Sequence

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.model.template import REPLACE
from tokenseam.audit.probes import Evidence, Finding, Findings, probe
from tokenseam.errors import TokenseamError
from tokenseam.params import SamplingParams
from tokenseam.text.chat.messages import read_chat
from tokenseam.text.chat.probe import NAMES, PARAMETERS, QUESTION, RESULT, TOOLS, Call, assistant, tool_result
from tokenseam.text.codec import Codec
from tokenseam.text.replies.call_learning import HARD_CALLS, are_calls
from tokenseam.text.replies.format import ReplyFormat, reply_format
from tokenseam.text.replies.pieces import joined
from tokenseam.text.replies.plan import plan_reply
from tokenseam.text.watch.rules import compile_rules
from tokenseam.text.watch.watcher import TextWatcher

_ASKED = [{"role": "user", "content": QUESTION}]


def _format(model: CheckedModel) -> ReplyFormat | None:
    """None for a model that offers no tools, which is no fault."""
    if model.template_error or not model.codec.chat_template_origin:
        return None
    format = reply_format(model.codec, with_tools=True)
    return format if format.shows_tools else None


@probe("template-tool-calls", "reading tool calls back")
def calls_read_back(model: CheckedModel) -> Findings:
    if (format := _format(model)) is None:
        return
    calls, problem = HARD_CALLS[:1], format.why_no_calls
    for written, text in format.samples:
        if not problem:
            calls, problem = list(written), _problem_with_ids(model.codec, written, text)
    if problem:
        yield Finding(
            "warning",
            "The chat template shows the model tools, but its calls cannot be read back. Requests with tools are "
            "refused or limited here, and other engines need a parser written for this model.",
            Evidence(json.dumps(calls, ensure_ascii=False), "the same calls", f"the template {problem}"),
            REPLACE,
        )


def _problem_with_ids(codec: Codec, calls: Sequence[Call], text: str) -> str:
    """Run the template's own ids for the calls through the grammar, the watcher and the parser."""
    tools = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in NAMES]
    # The text has no reasoning, so it follows no prompt, which might have opened a block.
    plan = plan_reply(codec, [], tools, "required")
    ids = [*codec.encode(text, False), min(codec.require_stop_ids())]
    rules = compile_rules(codec, SamplingParams(structured_outputs=plan.structured_outputs), codec.stop_token_ids)
    watcher = TextWatcher(rules, [], len(ids), plan.reply)
    for token in ids:
        if (mask := watcher.mask()) is not None and not mask[token]:
            before = codec.decode(watcher.token_ids)[-60:]
            return f"writes {codec.table.text_of(token)!r} after {before!r}, which a forced call could not"
        watcher.push(token)
    parser = plan.parser()
    pieces = joined(parser.feed(watcher.take()[0]) + parser.finish())
    return "" if are_calls(pieces, calls) else "writes calls that this vocabulary's tokens do not spell"


@probe("template-tool-results", "the results of tool calls")
def results_kept(model: CheckedModel) -> Findings:
    if not (model.templates and _format(model)):
        return
    for count in (1, 2):
        results = [tool_result(index, f"{RESULT}{index}") for index in range(count)]
        messages = [*_ASKED, assistant("", [(name, {}) for name in NAMES[:count]]), *results]
        try:
            text = model.require_template().render(read_chat(messages, TOOLS))
        except TokenseamError:
            continue  # A template that refuses the chat loses nothing silently.
        if lost := [each["content"] for each in results if each["content"] not in text]:
            yield Finding(
                "warning",
                "The chat template shows the model tools, but silently leaves out the result of a call. tokenseam "
                "refuses such a chat, and on other engines the model answers without having seen the result.",
                Evidence(
                    "a call and its result" if count == 1 else "two calls and their results",
                    f"a prompt that holds {lost[0]!r}",
                    repr(text[-200:]),
                ),
                REPLACE,
            )
            return
