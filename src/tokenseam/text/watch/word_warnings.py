"""Points out the entries of a word list that were probably meant otherwise. Nothing here changes what is banned."""

import re

_SHOWN_LENGTH = 60
_SIGNS = {
    r"[\x00-\x08\x0e-\x1f]": "matches only with its control characters: type it again",
    r"\*|\w[?%]\w|\.\+|\\[bdsw]|\w[(\[]|[)\]]\w|^\^|^/.*/\w?$": (
        "is not read as a pattern, and matches only as it is written: list each form of the word"
    ),
    r"\s(--?|[–=]|[-=]>|→)\s|—|\S:\s|\s(\(|#|//)|\s\s|\t": (
        "is one phrase, with what looks like a note: keep only the word"
    ),
    r"^\w+(\s?/\s?\w+)+$|[\r\n]": "is one phrase: give each word its own line",
    r"""\w[.:!?…"”“»]+$|^[-•·"“„«]|^['‘].*['’]$|^\d+[.)][^\W\d]""": (
        "matches only with its punctuation: take that off to ban the bare word"
    ),
}
_SPLIT_NUMBER = re.compile(r"(?<!\d)\d+(,\d+)+")
_CONJUNCTION = re.compile(r"(\b\w+,? )?(?<!\S)(and|or|&) \w+")


def entry_warnings(entries: list[str]) -> list[str]:
    """At most one warning of each kind, so that a long list does not flood the screen."""
    warnings = []
    for sign, advice in _SIGNS.items():
        if found := list(filter(re.compile(sign).search, entries)):
            others = f" (like {len(found) - 1:,} more)" if len(found) > 1 else ""
            warnings.append(f"{shown(found[0])}{others} {advice}")
            warned = set(found)
            entries = [entry for entry in entries if entry not in warned]
    return warnings


def splitting_warnings(line: str) -> list[str]:
    """For a line that was split into several entries, less its quoted ones."""
    warnings = []
    if number := _SPLIT_NUMBER.search(line):
        warnings.append(f"{shown(number[0])} is split at its comma: put it in double quotes to ban it whole")
    if joined := _CONJUNCTION.search(line):
        warnings.append(f"the {joined[2]!r} in {shown(joined[0])} is part of an entry: put only commas between entries")
    return warnings


def shown(entry: str) -> str:
    return repr(entry if len(entry) <= _SHOWN_LENGTH else entry[:_SHOWN_LENGTH] + "...")
