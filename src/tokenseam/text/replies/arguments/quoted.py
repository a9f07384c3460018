"""Arguments whose strings stand between quotes. The quote may be a marker, as in Gemma 4's `{city:<|"|>Oslo<|"|>}`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from tokenseam.text.chat.probe import VALUES
from tokenseam.text.replies.arguments.interface import LearnedSyntax, OpenCall, Sample
from tokenseam.text.replies.arguments.literal_rules import checked_options, option_rule
from tokenseam.text.replies.arguments.literals import (
    PYTHON,
    Notation,
    accept_quote,
    as_json,
    in_string,
    read_literal,
    read_string,
)
from tokenseam.text.replies.arguments.pairs import PairSyntax, Wrapper, sample_pairs
from tokenseam.text.replies.arguments.schemas import Schema
from tokenseam.text.replies.lark import GrammarWriter, literal, one_of
from tokenseam.text.replies.reader import Reading
from tokenseam.text.replies.slots import KEY


def learn(sample: Sample) -> LearnedSyntax | None:
    if not (pairs := sample_pairs(sample)) or not (string := pairs.wrapper("string", [VALUES["string"]])):
        return None
    quote = string.middle.removeprefix(pairs.number.middle)
    if not quote or string != (pairs.number.middle + quote, quote + pairs.number.closer):
        return None
    has_escapes = quote in PYTHON.quotes and "a\\\\b" in pairs.written("string", "a\\b")
    strings = PYTHON if has_escapes else Notation((quote,), has_escapes=False)
    inner = pairs.written("object", VALUES["object"])
    nested = PYTHON if quote in PYTHON.quotes else Notation((quote,), False, f"{quote}probe_inner" not in inner)
    return LearnedSyntax(pairs.before, QuotedArguments(pairs.frame, pairs.number, strings, nested), pairs.after)


@dataclass(frozen=True)
class QuotedArguments(PairSyntax):
    wrapper: Wrapper
    strings: Notation
    """That of an argument which is a string."""
    nested: Notation
    """That of all other values."""

    def _wrappers(self) -> Iterable[Wrapper]:
        return [self.wrapper]

    @property
    def _ending_characters(self) -> str:
        """Those with which the text after a value may start."""
        return self.wrapper.closer.strip()[:1] or "".join(each[0] for each in self.frame.followers)

    def _read_value(self, call: OpenCall, key: str) -> Reading[bool]:
        reader = call.reader
        yield from reader.accept_loosely(self.wrapper.middle)
        yield from reader.skip_space()
        reader.has_met_end = False
        if not (quote := (yield from accept_quote(reader, self.strings))):
            if reader.has_met_end:
                reader.position = len(reader.characters)
                return False
            return (yield from self._read_unquoted(call, key))
        is_whole = yield from read_string(reader, self.strings, quote, call.write, partial(self._close, call, key))
        return is_whole and (yield from self._close(call, key))

    def _read_unquoted(self, call: OpenCall, key: str) -> Reading[bool]:
        """Reads a literal, or else takes the text up to the next pair as a string."""
        reader, start, schema = call.reader, call.reader.position, call.schema.of_key(key)
        parts: list[str] = []
        reader.has_met_end = False
        is_literal = yield from read_literal(reader, self.nested, parts.append)
        text, written = reader.since(start), "".join(parts)
        if is_literal and (yield from self._close(call, key)):
            call.write(written if written.startswith('"') else as_json(text, schema, written))
            return True
        if reader.has_met_end and "string" not in schema.types:
            reader.position = len(reader.characters)
            call.write(written)
            return False
        reader.go_back(start)
        call.write(f'"{in_string(reader.since(start))}')
        close = partial(self._close, call, key, known_keys_only=True)
        is_whole = yield from reader.read_until(
            self._ending_characters, close, lambda text: call.write(in_string(text))
        )
        call.write('"' * is_whole)
        return is_whole

    def _close(self, call: OpenCall, key: str, known_keys_only: bool = False) -> Reading[bool]:
        is_closed = yield from call.reader.accept_loosely(self.wrapper.closer.replace(KEY, key))
        return is_closed and (yield from self._is_pair_over(call, known_keys_only))

    def _value_rule(self, grammar: GrammarWriter, key: str, schema: Schema) -> str:
        middle, closer = grammar.fixed(self.wrapper.middle), grammar.fixed(self.wrapper.closer, key)
        return f"{middle} {one_of(self._values(grammar, schema))} {closer} {one_of(map(literal, self._spaces))}"

    def _values(self, grammar: GrammarWriter, schema: Schema) -> list[str]:
        followers = self.wrapper.closer.strip()[:1] or self.frame.followers
        return [
            option_rule(grammar, self.strings if option["type"] == "string" else self.nested, schema, option, followers)
            for option in checked_options(schema)
        ]
