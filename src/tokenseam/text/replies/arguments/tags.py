"""Arguments between tags, such as `<parameter=city>Oslo</parameter>`. Strings stand as they are, with no escapes."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenseam.text.chat.probe import VALUES, trailing_space
from tokenseam.text.replies.arguments.interface import LearnedSyntax, OpenCall, Sample
from tokenseam.text.replies.arguments.literal_rules import checked_options, option_rule
from tokenseam.text.replies.arguments.literals import PYTHON, as_json, in_string
from tokenseam.text.replies.arguments.pairs import PairSyntax, Wrapper, sample_pairs
from tokenseam.text.replies.arguments.schemas import Schema
from tokenseam.text.replies.arguments.string_rules import allowed_text, closed_text
from tokenseam.text.replies.lark import GrammarWriter, literal, one_of
from tokenseam.text.replies.reader import Reading
from tokenseam.text.replies.slots import KEY

_MARKUP = "probe<&\nvalue"


def learn(sample: Sample) -> LearnedSyntax | None:
    pairs = sample_pairs(sample)
    if pairs is None or not pairs.number.closer:
        return None
    wrappers = {}
    for kind, value in VALUES.items():
        spellings = [value] if kind == "string" else [json.dumps(value), str(value), json.dumps(value).replace(" ", "")]
        wrappers[kind] = pairs.wrapper(kind, spellings) or pairs.number
    writes_json = '"probe_inner"' in pairs.written("object", VALUES["object"])
    middle, found, closer = pairs.written("string", _MARKUP).partition(_MARKUP)
    around_markup = Wrapper(middle, closer) if found and (middle, closer) != wrappers["string"] else None
    syntax = TaggedArguments(pairs.frame, wrappers, writes_json, around_markup)
    return LearnedSyntax(pairs.before, syntax, pairs.after)


@dataclass(frozen=True)
class TaggedArguments(PairSyntax):
    wrappers: Mapping[str, Wrapper]
    """By the value's type. Some forms name the type, as with `string="true"`."""
    writes_json: bool
    """Whether lists and objects are written as JSON. If not, they are written as in Python."""
    around_markup: Wrapper | None
    """Another wrapper for a string that holds markup, such as a CDATA section."""

    def _wrappers(self) -> Iterable[Wrapper]:
        return sorted(
            {*self.wrappers.values(), self.around_markup or self.wrappers["string"]},
            key=lambda each: (-len(each.middle), each),
        )

    def _read_value(self, call: OpenCall, key: str) -> Reading[bool]:
        reader = call.reader
        for wrapper in self._wrappers():
            if (yield from reader.accept_loosely(wrapper.middle)):
                break
        yield from reader.accept(trailing_space(wrapper.middle))
        closer = wrapper.closer.replace(KEY, key)

        def accept_closer() -> Reading[bool]:
            is_there = (yield from reader.accept(closer)) or (yield from reader.accept(closer.lstrip()))
            return is_there and (yield from self._is_pair_over(call))

        starts, schema = closer[0] + closer.lstrip()[0], self._narrowed(call.schema.of_key(key), wrapper)
        if schema.types == {"string"}:
            call.write('"')
            is_whole = yield from reader.read_until(starts, accept_closer, lambda text: call.write(in_string(text)))
            call.write('"' * is_whole)
            return is_whole
        characters: list[str] = []
        is_whole = yield from reader.read_until(starts, accept_closer, characters.append)
        text = "".join(characters)
        call.write(as_json(text, schema) if is_whole else f'"{in_string(text)}' if "string" in schema.types else text)
        return is_whole

    def _narrowed(self, schema: Schema, wrapper: Wrapper) -> Schema:
        """What the value can be. A type that the form names outranks the schema."""
        kinds = [kind for kind, each in self.wrappers.items() if each == wrapper] or ["string"]
        options = [option for option in schema.options if option["type"] in kinds]
        return schema.child({"anyOf": options} if options else {"type": kinds})

    def _value_rule(self, grammar: GrammarWriter, key: str, schema: Schema) -> str:
        return one_of(self._option_rule(grammar, key, schema, option) for option in checked_options(schema))

    def _option_rule(self, grammar: GrammarWriter, key: str, schema: Schema, option: Mapping[str, Any]) -> str:
        kind = option["type"]
        if kind == "string":
            wrapper, text = self.wrappers[kind], allowed_text(option)
            if not self.around_markup:
                return self._string_rule(grammar, key, wrapper, text)
            plain = self._string_rule(grammar, key, wrapper, f"({text} & /[^<]*/)")
            return one_of([plain, self._string_rule(grammar, key, self.around_markup, text)])
        middle, closer = self.wrappers[kind].middle, self.wrappers[kind].closer
        if kind in ("array", "object") and self.writes_json:
            value = grammar.json(schema.standalone(option))
        else:
            value = option_rule(grammar, PYTHON, schema, option)
        return f"{grammar.fixed(middle)} {value} {grammar.fixed(closer, key)} {one_of(map(literal, self._spaces))}"

    def _string_rule(self, grammar: GrammarWriter, key: str, wrapper: Wrapper, text: str) -> str:
        # The text runs on through a closer that repeats a key which the grammar does not know.
        closer = wrapper.closer.rpartition(KEY)[2] if key == KEY else wrapper.closer
        closed = closed_text(grammar, text, closer, self.frame.followers, self._spaces, key)
        return f"{grammar.fixed(wrapper.middle)} {closed}"
