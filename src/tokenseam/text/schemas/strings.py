"""The formats and patterns of strings, as regular expressions that llguidance can compile."""

import re

from tokenseam.errors import TokenseamError

MAX_OPTIONAL_PARTS = 5000
"""The most `?` and `*` in one pattern. A run of them takes quadratic time to compile."""
PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)

_DAY = "((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|[12][0-9]))"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_BYTE, _HEX = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])", "[0-9a-fA-F]"
_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
FORMATS = {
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
"""Those of JSON Schema's formats that llguidance knows."""
OTHER_FORMATS = {
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "base64": "([a-zA-Z0-9+/]{4})*([a-zA-Z0-9+/]{2}==|[a-zA-Z0-9+/]{3}=)?",
}
"""Formats that pydantic writes."""
FORMATS_OF_ANY_TEXT = ("binary", "password", "path", "file-path", "directory-path")

WITHOUT_LOOK_AHEAD = {
    # An email address in zod 4.1.
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^([\w'+-]+\.)*[\w'+-]*[\w+-]@([a-zA-Z0-9][a-zA-Z0-9-]*\.)+[a-zA-Z]{2,}$"
    ),
    # A Decimal in pydantic 2.12.
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}
"""Patterns that libraries write for common types, each with one that matches the same texts."""


def is_regular(pattern: str) -> bool:
    """Whether it does without look-around, word boundaries and back-references."""
    return not any(re.fullmatch(r"\(\?.+|\\[bBk1-9]", part) for part in PATTERN_PART.findall(pattern))


def check_pattern_size(pattern: str, owner: str) -> None:
    if pattern.count("?") + pattern.count("*") - pattern.count("(?") > MAX_OPTIONAL_PARTS:
        raise TokenseamError(f"{owner} has a pattern with more than {MAX_OPTIONAL_PARTS:,} of ? and *: make it smaller")
