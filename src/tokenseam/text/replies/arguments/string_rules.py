"""Grammar rules for strings that are not written as JSON, and so have no escapes."""

from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from tokenseam.text.replies.arguments.schemas import UnenforceableError
from tokenseam.text.replies.lark import ANY_TEXT, SPACES, GrammarWriter, escaped, lacking, literal, loosely, one_of
from tokenseam.text.replies.slots import KEY
from tokenseam.text.schemas.strings import FORMATS, PATTERN_PART


def allowed_text(option: Mapping[str, Any]) -> str:
    """A terminal's body for the strings that a schema of type string allows."""
    parts = [one_of(map(literal, option["enum"]))] if "enum" in option else []
    if "minLength" in option or "maxLength" in option:
        parts.append(f"/(?s:.){repeated(option.get('minLength', 0), option.get('maxLength'))}/")
    if "pattern" in option:
        parts.append(_matching(str(option["pattern"])))
    if "format" in option:
        if str(option["format"]) not in FORMATS:
            raise UnenforceableError(f"the format {str(option['format'])[:40]!r}")
        parts.append(f"/{FORMATS[option['format']]}/")
    return f"({' & '.join(parts)})" if parts else ANY_TEXT


def repeated(least: object, most: object) -> str:
    if not (type(least) is int and least >= 0 and (most is None or (type(most) is int and most >= least))):
        raise UnenforceableError("bounds on a length that no value meets")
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
    for part in PATTERN_PART.findall(pattern):
        depth += part.startswith("(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    searches = []
    for parts in branches:
        start, end = parts[:1] == ["^"], parts[-1:] == ["$"]
        inner = parts[start : len(parts) - end]
        if {"^", "$", "\\"} & set(inner):
            raise UnenforceableError(f"the pattern {pattern[:40]!r}")
        searches.append(f"{'' if start else '(?s:.*)'}({''.join(inner)}){'' if end else '(?s:.*)'}")
    return f"/{regex_to_lark('|'.join(searches), 'dw')}/"
