"""Structured output: compiles a grammar with llguidance, and says which ids it allows next."""

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from tokenseam.errors import TokenseamError
from tokenseam.text.deep_stack import with_stack
from tokenseam.text.formats.vocabulary import single_ids, spelled_out
from tokenseam.text.schemas.compiler import COMPILER_STACK
from tokenseam.text.table import TokenTable
from tokenseam.text.watch.grammar_source import holds_json, limits_strings
from tokenseam.text.watch.json_escapes import ends_in_escape, rewritten, rewritten_tokens
from tokenseam.text.watch.unicode_escapes import decoded, tokens_that_fit

Encode = Callable[[str], list[int]]

_SPECIAL = b"\xff"  # llguidance's mark for a token that only its name or id can match. No UTF-8 holds this byte.
_MAX_QUOTED_ERROR = 300
_DEAD_END = "NoExtensionBias"
# These bound a token's work at about 0.15 s. The defaults fail at 500 optional properties, or at 40 words of a pattern
# such as `(\w+\s?){1,200}`.
_LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=1_000_000, step_lexer_fuel=2_000_000, verbose_errors=False
)


class _Vocabulary:
    """A table in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, table: TokenTable, encode: Encode) -> None:
        self._table, self._encode = table, encode
        self.tokens = [
            _SPECIAL + (data or b"<>") if token in table.control_ids else b"" if _SPECIAL in data else data
            for token, data in enumerate(table.token_bytes)
        ]
        self._byte_ids = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}
        # An id past the table stands for "may end here", so that one tokenizer serves every request's stop ids.
        self.eos_token_id = len(self.tokens)
        self.tokens.append(_SPECIAL + b"<end of grammar>")

    def __call__(self, data: bytes) -> list[int]:
        """Encode text that the grammar forces. If a normalizer changes it, single bytes are used instead."""
        ids = self._encode(data.decode())
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return [self._byte_ids[byte] for byte in data if byte in self._byte_ids]


@lru_cache(maxsize=4)
def _tokenizer(table: TokenTable, encode: Encode) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(table, encode)))


@lru_cache(maxsize=4)
def _single_ids(table: TokenTable) -> dict[bytes, int]:
    return single_ids(table.token_bytes, table.control_ids)


@lru_cache(maxsize=4)
def _starts_with_space(table: TokenTable) -> NDArray[np.bool_]:
    return np.array([data.startswith(b" ") for data in table.token_bytes])


@dataclass(frozen=True, eq=False)
class Grammar:
    """A compiled grammar's matchers in their initial state. Threads share them, so they are only ever copied."""

    table: TokenTable
    plain: LLMatcher
    after_space: LLMatcher | None
    """A matcher that first takes a dummy space, where the vocabulary has one."""
    holds_json: bool
    limits_strings: bool


@lru_cache(maxsize=16)
def compile_grammar(table: TokenTable, encode: Encode, source: str) -> Grammar:
    return with_stack(COMPILER_STACK, lambda: _compile(table, encode, source))


def _compile(table: TokenTable, encode: Encode, source: str) -> Grammar:
    tokenizer, entry = _tokenizer(table, encode), json.loads(source)
    plain = _matcher(tokenizer, [entry])
    spaced = [{"lark_grammar": 'start: " " @output'}, {**entry, "name": "output"}]
    after_space = _matcher(tokenizer, spaced) if table.dummy_space else None
    return Grammar(table, plain, after_space, holds_json(source), limits_strings(source, entry.get("lark_grammar")))


def _matcher(tokenizer: LLTokenizer, grammars: list[dict[str, object]]) -> LLMatcher:
    matcher = LLMatcher(tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS)
    # A warning says that some part of the grammar would be ignored.
    problem = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
    if not problem:
        copied = matcher.deep_copy()
        copied.compute_bitmask()
        problem = copied.get_error().replace(_DEAD_END, "no text matches it")
    if problem:
        raise TokenseamError(f"structured_outputs cannot be enforced ({_quoted(problem)}): correct or remove that part")
    return matcher


def _quoted(problem: str) -> str:
    # Drop the indented lines, in which llguidance points to the place in the source.
    lines = [line for line in problem.replace("<non-verbose/>", "").splitlines() if not line.startswith(" ")]
    return "".join(each if each.isprintable() else "?" for each in " ".join(lines)[:_MAX_QUOTED_ERROR]).strip()


def _check(matcher: LLMatcher) -> None:
    """llguidance raises nothing. A matcher that has failed just allows no id, as if the grammar had no way on."""
    if (problem := matcher.get_error()) and _DEAD_END not in problem:
        # Copies share one lexer, so one that ran out of room would fail every later request too.
        compile_grammar.cache_clear()
        raise TokenseamError(
            f"structured_outputs is too complex to follow any further ({_quoted(problem)}): "
            "make it simpler, as with fewer ways to match the same text"
        )


class GrammarCursor:
    """Where one output stands in a grammar.

    It reads ids, and copies a matcher that it shares, only when it is asked something. So a beam candidate that is
    dropped costs the grammar nothing.
    """

    def __init__(self, grammar: Grammar, start: int, dummy_space: bool, lead: bytes = b"") -> None:
        self.start = start
        """The index of the first id that the grammar governs."""
        self.lead = lead
        """Text that it governs before that id: the end of a token that began in the prompt."""
        self._grammar, self._read = grammar, start
        self._after_space = grammar.after_space if dummy_space else None
        self._matcher: LLMatcher | None = grammar.plain
        self._is_shared = True
        self._in_escape = False
        self._begun: tuple[LLMatcher, bytes] | None = None
        """An unfinished escape, and a matcher that stands before it. That one is never changed."""
        if lead:
            self._matcher, self._is_shared = grammar.plain.deep_copy(), False
            self._take_bytes(self._matcher, lead)

    def copy(self) -> Self:
        self._is_shared = True
        return copy.copy(self)

    def after(self, ids: Sequence[int], count: int) -> Self:
        """A cursor that has read the first `count` of the output's `ids`."""
        twin = self.copy()
        if count > self._read:
            twin._catch_up(ids, count)
        return twin

    def allowed_after(self, ids: Sequence[int]) -> tuple[NDArray[np.bool_], bool]:
        """A new mask of the ids that may follow the output `ids`, and whether it may end here."""
        table = self._grammar.table
        self._catch_up(ids, len(ids))
        if self._matcher is None:
            return self._with_escapes(np.zeros(len(table.token_bytes), bool), None), False
        allowed, may_end = self._ask(self._matcher)
        if self._after_space:
            spaced, _ = self._ask(self._after_space.deep_copy())
            allowed = np.where(_starts_with_space(table), spaced, allowed)
        return allowed, may_end

    def accepts(self, data: bytes) -> bool:
        """Whether the text may follow the ids that have been read."""
        self._catch_up((), self._read)
        return self._matcher is not None and self._accepted_ids(self._matcher, data) is not None

    def _accepted_ids(self, matcher: LLMatcher, data: bytes) -> list[int] | None:
        """Ids that stand for the text, if the matcher takes it as it is or with its escapes rewritten."""
        ids = self._spelled_if_valid(matcher, data)
        if ids is None and self._grammar.holds_json and (changed := rewritten(data, self._in_escape)) != data:
            return self._spelled_if_valid(matcher, changed)
        return ids

    def _spelled_if_valid(self, matcher: LLMatcher, data: bytes) -> list[int] | None:
        ids = spelled_out(data, _single_ids(self._grammar.table))
        if not ids or matcher.validate_tokens(ids) == len(ids):
            return ids
        _check(matcher)
        return None

    def _take_bytes(self, matcher: LLMatcher, data: bytes) -> None:
        if (ids := self._accepted_ids(matcher, data)) is None:
            self._matcher = None
        else:
            matcher.consume_tokens(ids)
            _check(matcher)
            self._in_escape = ends_in_escape(data, self._in_escape)

    def _catch_up(self, ids: Sequence[int], count: int) -> None:
        unread, self._read = list(ids[self._read : count]), count
        if unread and self._after_space:
            if self._grammar.table.bytes_of(unread[0]).startswith(b" "):
                self._matcher, self._is_shared = self._after_space, True
            self._after_space = None
        if self._matcher is not None and self._is_shared:
            self._matcher, self._is_shared = self._matcher.deep_copy(), False
        for token in unread:
            data, matcher, before = self._grammar.table.bytes_of(token), self._matcher, self._begun
            if matcher is not None and matcher.is_error():
                return
            if before is None and matcher is not None and self._grammar.limits_strings and b"\\" in data:
                before = matcher.deep_copy(), b""
            self._begun = None
            if matcher is not None:
                self._take_token(matcher, token, data)
            if before is not None and token not in self._grammar.table.control_ids:
                self._take_decoded(before[0], before[1] + data)

    def _take_token(self, matcher: LLMatcher, token: int, data: bytes) -> None:
        is_taken = matcher.try_consume_tokens([token])
        _check(matcher)
        if is_taken:
            self._in_escape = ends_in_escape(data, self._in_escape)
        elif token in rewritten_tokens(self._grammar.table, self._in_escape):
            self._take_bytes(matcher, data)
        elif not matcher.is_error():
            # The id is part of an escape that only `_take_decoded` reads, or the start of a reasoning block's opener.
            self._matcher = None

    def _take_decoded(self, before: LLMatcher, data: bytes) -> None:
        """Follow the same text with its escapes as characters. That reading takes over if the other has failed."""
        text, begun = decoded(data)
        if (begun or self._matcher is None) and (ids := self._spelled_if_valid(before, text)) is not None:
            matcher = before.deep_copy()
            matcher.consume_tokens(ids)
            _check(matcher)
            self._begun = (matcher, begun) if begun else None
            if self._matcher is None:
                self._matcher, self._is_shared, self._in_escape = matcher.deep_copy(), False, False
                self._take_bytes(self._matcher, begun)

    def _with_escapes(self, allowed: NDArray[np.bool_], matcher: LLMatcher | None) -> NDArray[np.bool_]:
        """The mask, with the ids added that fit once their escapes are read as characters."""
        before, begun = self._begun or (matcher, b"")
        if before is not None and self._grammar.limits_strings:
            fitting = tokens_that_fit(
                self._grammar.table, begun, lambda data: self._spelled_if_valid(before, data) is not None, allowed
            )
            allowed[fitting] = True
        return allowed

    def _ask(self, matcher: LLMatcher) -> tuple[NDArray[np.bool_], bool]:
        size = len(self._grammar.table.token_bytes)
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little").view(bool)
        if matcher.is_error():
            _check(matcher)
            return np.zeros(size, bool), False
        if self._grammar.holds_json:
            for token, data in rewritten_tokens(self._grammar.table, self._in_escape).items():
                bits[token] = bits[token] or self._spelled_if_valid(matcher, data) is not None
        return self._with_escapes(bits[:size], matcher), bool(bits[size])


@lru_cache(maxsize=16)
def ids_that_begin(grammar: Grammar, ids: tuple[int, ...], skipped: int, dummy_space: bool) -> list[int]:
    """Those of the ids whose bytes, after the first `skipped` and any dummy space, may begin the grammar's text."""
    accepts = GrammarCursor(grammar, 0, False).accepts
    accepts_byte = cache(accepts)
    texts = (grammar.table.bytes_of(token)[skipped:].removeprefix(b" " * dummy_space) for token in ids)
    # Most texts fail on their first byte. One that is not ASCII may have no token of its own to be tried with.
    return [
        token
        for token, text in zip(ids, texts, strict=True)
        if (not text[:1].isascii() or accepts_byte(text[:1])) and accepts(text)
    ]
