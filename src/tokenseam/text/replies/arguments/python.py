"""Python's own ways to write arguments. Calls that quote their strings, as in `f(city="Oslo")`, are in quoted.py."""

from dataclasses import dataclass

from tokenseam.text.chat.probe import VALUES
from tokenseam.text.replies.arguments.interface import LearnedSyntax, OpenCall, Sample
from tokenseam.text.replies.arguments.literal_rules import literal_rule
from tokenseam.text.replies.arguments.literals import PYTHON, read_literal
from tokenseam.text.replies.arguments.pairs import sample_pairs
from tokenseam.text.replies.arguments.quoted import QuotedArguments
from tokenseam.text.replies.arguments.schemas import Schema
from tokenseam.text.replies.arguments.string_rules import allowed_text
from tokenseam.text.replies.lark import GrammarWriter, escaped
from tokenseam.text.replies.reader import Reading


def learn(sample: Sample) -> LearnedSyntax | None:
    arguments = {"probe_string": VALUES["string"]}
    before, found, after = sample(arguments).partition(repr(arguments))
    if found:
        return LearnedSyntax(before, DictArguments(), after)
    pairs = sample_pairs(sample)
    if pairs and not pairs.number.closer and pairs.wrapper("string", [VALUES["string"]]) == pairs.number:
        return LearnedSyntax(pairs.before, KeywordArguments(pairs.frame, pairs.number, PYTHON, PYTHON), pairs.after)
    return None


@dataclass(frozen=True)
class KeywordArguments(QuotedArguments):
    """`f(city=Oslo)`. The template leaves the quotes out, and its model may well write them."""

    def _read_value(self, call: OpenCall, key: str) -> Reading[bool]:
        yield from call.reader.accept_loosely(self.wrapper.middle)
        return (yield from self._read_unquoted(call, key))

    def _values(self, grammar: GrammarWriter, schema: Schema) -> list[str]:
        # A bare string may not start as a literal does that could run on into the next argument.
        rest = f"[^{escaped(self._ending_characters)}]"
        bare = rf"""/{rest}*/ & ~/\s*([\[\x7b](?s:.*))?["'](?s:.*)/"""
        strings = [allowed_text(option) for option in schema.options if option["type"] == "string"]
        return [*super()._values(grammar, schema), *(grammar.terminal(f"{each} & {bare}") for each in strings)]


@dataclass(frozen=True)
class DictArguments:
    """`{'city': 'Oslo'}`, from a template that prints the arguments as they are. Its model may well write JSON."""

    def begins(self, call: OpenCall) -> Reading[bool]:
        return (yield from call.reader.accept_loosely("{"))

    def read(self, call: OpenCall) -> Reading[bool]:
        return (yield from read_literal(call.reader, PYTHON, call.write))

    def rule(self, grammar: GrammarWriter, schema: Schema) -> str:
        return literal_rule(grammar, PYTHON, schema)
