"""Grammar rules for strings that are not written as JSON, and so have no escapes."""

import re
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from tokenseam.text.replies.arguments.schemas import unenforceable
from tokenseam.text.replies.lark import ANY_TEXT, SPACES, GrammarWriter, escaped, lacking, literal, loosely, one_of
from tokenseam.text.replies.slots import KEY

_DAY = "((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|[12][0-9]))"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_BYTE, _HEX = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])", "[0-9a-fA-F]"
_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_FORMATS = {
    "date": f"[0-9]{{4}}-{_DAY}",
    "time": _TIME,
    "date-time": f"[0-9]{{4}}-{_DAY}[tT]{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_SPAN})?|{_SPAN}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:\x2f?#@!$&'()*+,;=-]|%{_HEX}{{2}})*",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def allowed_text(option: Mapping[str, Any]) -> str:
    """A terminal's body for the strings that a schema of type string allows."""
    parts = [one_of(map(literal, option["enum"]))] if "enum" in option else []
    if "minLength" in option or "maxLength" in option:
        parts.append(f"/(?s:.){repeated(option.get('minLength', 0), option.get('maxLength'))}/")
    if "pattern" in option:
        parts.append(_matching(str(option["pattern"])))
    if "format" in option:
        if str(option["format"]) not in _FORMATS:
            raise unenforceable(f"the format {str(option['format'])[:40]!r}")
        parts.append(f"/{_FORMATS[option['format']]}/")
    return f"({' & '.join(parts)})" if parts else ANY_TEXT


def repeated(least: object, most: object) -> str:
    if not (type(least) is int and least >= 0 and (most is None or (type(most) is int and most >= least))):
        raise unenforceable("bounds on a length that no value meets")
    return f"{{{least},{'' if most is None else most}}}"


def closed_text(
    grammar: GrammarWriter,
    text: str,
    closer: str,
    followers: Sequence[str],
    spaces: Sequence[str] = ("",),
    key: str = KEY,
) -> str:
    """A rule for `text`, its closer, and one of `spaces`. One of `followers` comes next.

    The text may hold the closer's spelling, except where the parser would take that for its end.
    """
    space, parts, closer = one_of(map(literal, spaces)), grammar.split(closer, key), closer.replace(KEY, key)
    start = parts[0] if isinstance(parts[0], str) else ""
    # A follower counts up to where it differs from the closer. Longer patterns exhaust the lexer.
    core = closer.strip()
    heads = [each[: len(commonprefix([core, each])) + 1] for each in followers]  # noqa: RUF071 (these are not paths)
    endings = [escaped(core) + SPACES + loosely(head) for head in heads]
    if start != closer:
        body = grammar.terminal(f"({text} {literal(start)}) & {lacking('|'.join(endings))}")
        return f"{body} {grammar.of_parts(parts[1:] if start else parts)} {space}"
    # The terminal must end at a follower's first character, so that the rules hold the model from there on.
    endings += dict.fromkeys(escaped(closer + each + head[0]) for each in spaces for head in heads)
    return grammar.terminal(f"({text} {literal(closer)} {space}) & {lacking('|'.join(endings))}")


def _matching(pattern: str) -> str:
    """The texts in which a JSON Schema's pattern is found. It is anchored only where it says so."""
    from llguidance import regex_to_lark

    branches, depth = [list[str]()], 0
    for part in _PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    searches = []
    for parts in branches:
        start, end = parts[:1] == ["^"], parts[-1:] == ["$"]
        inner = parts[start : len(parts) - end]
        if {"^", "$", "\\"} & set(inner):
            raise unenforceable(f"the pattern {pattern[:40]!r}")
        searches.append(f"{'' if start else '(?s:.*)'}({''.join(inner)}){'' if end else '(?s:.*)'}")
    return f"/{regex_to_lark('|'.join(searches), 'dw')}/"
