"""Compares a generated reply with a data set's answer."""

import json
import re
import unicodedata
from collections.abc import Iterable

from tokenseam.text.codec import Codec
from tokenseam.text.replies.pieces import CallArguments, CallStart, Content
from tokenseam.text.replies.plan import ReplyPlan
from tokenseam.text.watch.detokenizer import hidden_ids

# A number keeps its sign and the marks between its digits, so that -5 is not 5 and 3.14 is not 314.
_NUMBER_OR_CHARACTER = re.compile(r"(?:(?<!\w)-)?(?:(?<![\w.])\.)?\d+(?:[.,:/]\d+)*|.", re.DOTALL)


def answer_text(codec: Codec, plan: ReplyPlan | None, ids: Iterable[int], is_cut: bool = False) -> str:
    """What a reader gets: with a chat's plan, the content and the calls, and none of the reasoning."""
    table = codec.table
    hidden = codec.stop_token_ids | (hidden_ids(table, plan.reply, True) if plan else frozenset())
    text = b"".join(table.bytes_of(token) for token in ids if token not in hidden).decode(errors="replace")
    if plan is None:
        return text.strip()
    parser, content = plan.parser(), ""
    calls: dict[int, list[str]] = {}
    for piece in [*parser.feed(text), *parser.finish(is_cut)]:
        match piece:
            case Content(part):
                content += part
            case CallStart(index, part, _) | CallArguments(index, part):
                calls.setdefault(index, []).append(part)
    lines = [f"{name} {_canonical(''.join(arguments))}" for name, *arguments in calls.values()]
    return "\n".join([content.strip(), *lines]).strip()


def _canonical(arguments: str) -> str:
    """The same text for equal arguments, whatever their order, spacing and escapes."""
    try:
        return json.dumps(json.loads(arguments), sort_keys=True, ensure_ascii=False)
    except (ValueError, RecursionError):  # A call that was cut is no JSON.
        return arguments


def normalized(text: str) -> str:
    """Without differences of case, Unicode form, punctuation and spacing. Punctuation alone stays as it is."""
    text = unicodedata.normalize("NFKC", text).casefold()
    pieces = _NUMBER_OR_CHARACTER.findall(text)
    words = "".join(" " if len(each) == 1 and _is_punctuation(each) else each for each in pieces).split()
    return " ".join(words or text.split())


def _is_punctuation(character: str) -> bool:
    return character == "`" or (unicodedata.category(character).startswith("P") and character not in "#%")
