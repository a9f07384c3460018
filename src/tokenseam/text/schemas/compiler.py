"""What llguidance's compiler is given: input of a bounded size, and a stack that is deep enough for it."""

import json
from collections.abc import Mapping
from typing import Any

from tokenseam.errors import TokenseamError
from tokenseam.text.deep_stack import with_stack

MAX_GRAMMAR_BYTES = 1 << 20
MAX_GRAMMAR_PARTS = 20_000
"""The most lines and opening brackets. Each rule or subschema has one, so this bounds the compiler's recursion."""
# The compiler takes a few kilobytes of stack for each rule that it enters.
# Python accepts stacks of under 256 MB on every system.
COMPILER_STACK = MAX_GRAMMAR_PARTS * 12 * 1024


def check_size(text: str, owner: str) -> str:
    if sum(map(check_bytes(text, owner).count, "\n([{")) > MAX_GRAMMAR_PARTS:
        raise TokenseamError(f"{owner} has more than {MAX_GRAMMAR_PARTS:,} lines and opening brackets: make it smaller")
    return text


def check_bytes(text: str, owner: str) -> str:
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise TokenseamError(f"{owner} holds half of a surrogate pair: write the whole character") from error
    if size > MAX_GRAMMAR_BYTES:
        raise TokenseamError(f"{owner} is larger than {MAX_GRAMMAR_BYTES:,} bytes: make it smaller")
    return text


def schema_error(schema: Mapping[str, Any], owner: str) -> str:
    """The compiler's first objection to a schema, or an empty string."""
    from llguidance import LLMatcher

    text = check_size(json.dumps({**schema, "x-guidance": {}}, ensure_ascii=False), owner)
    return with_stack(
        COMPILER_STACK, lambda: LLMatcher.validate_grammar(f'{{"grammars": [{{"json_schema": {text}}}]}}')
    )
