"""Compares a generated reply with a data set's answer."""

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
    parser, parts = plan.parser(), []
    for piece in [*parser.feed(text), *parser.finish(is_cut)]:
        match piece:
            case Content(part) | CallArguments(_, part):
                parts.append(part)
            case CallStart(_, name, _):
                parts.append(f"\n{name} ")
    return "".join(parts).strip()


def normalized(text: str) -> str:
    """Without differences of case, Unicode form, punctuation and spacing. Punctuation alone stays as it is."""
    text = unicodedata.normalize("NFKC", text).casefold()
    pieces = _NUMBER_OR_CHARACTER.findall(text)
    words = "".join(" " if len(each) == 1 and _is_punctuation(each) else each for each in pieces).split()
    return " ".join(words or text.split())


def _is_punctuation(character: str) -> bool:
    return character == "`" or (unicodedata.category(character).startswith("P") and character not in "#%")
