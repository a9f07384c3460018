"""What the syntaxes share that write each argument as a key and a value, with fixed text around them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tokenseam.text.chat.probe import VALUES, leading_space, shared_end, shared_start, units
from tokenseam.text.replies.arguments.interface import OpenCall, Sample
from tokenseam.text.replies.arguments.literal_rules import checked_options, entries_rule, other_keys
from tokenseam.text.replies.arguments.literals import KEY_CHARACTER, in_string
from tokenseam.text.replies.arguments.schemas import Schema, UnenforceableError, properties_of
from tokenseam.text.replies.lark import GrammarWriter, literal, one_of
from tokenseam.text.replies.reader import Reading
from tokenseam.text.replies.slots import KEY, Slot


class Wrapper(NamedTuple):
    """The text between a key and its value, and the text that closes the value. The latter may repeat the `KEY`."""

    middle: str
    closer: str


@dataclass(frozen=True)
class Frame:
    """Arguments read `empty`, or `first pair (next pair)* end`."""

    empty: str
    first: str
    next: str
    end: str
    followers: tuple[str, ...]
    """How the text after a pair may start, past any whitespace."""


class PairSamples(NamedTuple):
    before: str
    frame: Frame
    number: Wrapper
    after: str
    sample: Sample

    def written(self, kind: str, value: Any) -> str:
        """What stands between the key and the frame, for a value of this type."""
        text = self.sample({f"probe_{kind}": value}).replace(f"probe_{kind}", KEY)
        return text.partition(KEY)[2].removesuffix(self.frame.end + self.after)

    def wrapper(self, kind: str, spellings: Iterable[str]) -> Wrapper | None:
        text = self.written(kind, VALUES[kind])
        for middle, found, closer in map(text.rpartition, spellings):
            if found:
                return Wrapper(middle, closer)
        return None


def sample_pairs(sample: Sample) -> PairSamples | None:
    """The frame, from a call with two numbers, which need no quotes, and from a call with no arguments."""
    text = sample({f"probe_{kind}": VALUES[kind] for kind in ("integer", "number")})
    text = re.sub("probe_(integer|number)", KEY, text)
    values = re.escape(str(VALUES["integer"])), re.escape(str(VALUES["number"]))
    slots = "".join(slot.value for slot in Slot)
    pattern = f"([^{KEY}]*[{slots}])([^{KEY}]*){KEY}(.*?){values[0]}(.*){KEY}.*?{values[1]}(.*)"
    if not (found := re.fullmatch(pattern, text, re.DOTALL)) or not (nothing := sample({})).startswith(found[1]):
        return None
    before, first, middle, between, last = found.groups()
    closer, nothing = shared_start(between, last).rstrip(), nothing.removeprefix(before)
    between, last = between.removeprefix(closer), last.removeprefix(closer)
    after = shared_end(last, nothing).lstrip()
    followers = tuple(filter(None, (between.strip(), *units(last.strip())[:1])))
    frame = Frame(nothing.removesuffix(after), first, between, last.removesuffix(after), followers)
    return PairSamples(before, frame, Wrapper(middle, closer), after, sample) if middle.strip() else None


@dataclass(frozen=True)
class PairSyntax(ABC):
    frame: Frame

    @abstractmethod
    def _wrappers(self) -> Iterable[Wrapper]: ...

    @abstractmethod
    def _read_value(self, call: OpenCall, key: str) -> Reading[bool]:
        """Read from the end of the key to the end of the value's closer."""

    @abstractmethod
    def _value_rule(self, grammar: GrammarWriter, key: str, schema: Schema) -> str:
        """The rule for the same text and one of `_spaces`."""

    def begins(self, call: OpenCall) -> Reading[bool]:
        return (yield from self._accept_last(call, self.frame.empty)) or bool(
            (yield from self._accept_key(call, self.frame.first))
        )

    def read(self, call: OpenCall) -> Reading[bool]:
        if (yield from self._accept_last(call, self.frame.empty)):
            call.write("{}")
            return True
        before, separator = self.frame.first, "{"
        while key := (yield from self._accept_key(call, before)):
            call.write(f'{separator}"{in_string(key)}": ')
            if not (yield from self._read_value(call, key)):
                return False
            if (yield from self._accept_last(call, self.frame.end)):
                call.write("}")
                return True
            before, separator = self.frame.next, ", "
        return False

    def rule(self, grammar: GrammarWriter, schema: Schema) -> str:
        frame, bodies = self.frame, []
        for option in checked_options(schema):
            if "enum" in option:
                raise UnenforceableError("a constant for all its parameters")
            if properties_of(option) and any(KEY in each.closer for each in self._wrappers()):
                # No grammar can make a closer repeat a key that it does not know.
                option = option | {"additionalProperties": False}
            entry = partial(self._pair_rule, grammar, option)
            if pairs := entries_rule(grammar, schema, option, entry, grammar.fixed(frame.next.lstrip())):
                bodies.append(f"{grammar.fixed(frame.first)} {pairs} {grammar.fixed(frame.end.lstrip())}")
            if not option.get("required"):
                bodies.append(grammar.fixed(frame.empty))
        return grammar.rule(one_of(bodies))

    @property
    def _spaces(self) -> list[str]:
        """The whitespace that may follow a pair."""
        return [leading_space(self.frame.next), leading_space(self.frame.end)]

    def _pair_rule(self, grammar: GrammarWriter, option: Mapping[str, Any], key: str | None, value: Schema) -> str:
        name = other_keys(grammar, option) if key is None else literal(key)
        return f"{name} {grammar.rule(self._value_rule(grammar, key or KEY, value))}"

    def _is_pair_over(self, call: OpenCall, known_keys_only: bool = False) -> Reading[bool]:
        """Whether another pair or the call's end comes next. A value's closer counts only where one does."""
        if (yield from call.reader.look_ahead(self._accept_last(call, self.frame.end))):
            return True
        key = yield from call.reader.look_ahead(self._accept_key(call, self.frame.next))
        known = call.schema.properties
        return bool(key) and not (known_keys_only and known and key not in known)

    def _accept_last(self, call: OpenCall, text: str) -> Reading[bool]:
        """Read `text` if the call's end follows it."""
        start = call.reader.position
        if (yield from call.reader.accept_loosely(text)) and (yield from call.is_at_end()):
            return True
        call.reader.position = start
        return False

    def _accept_key(self, call: OpenCall, before: str) -> Reading[str]:
        """Read `before` and a key, if a value follows them."""
        reader, start = call.reader, call.reader.position
        if (yield from reader.accept_loosely(before)):
            yield from reader.skip_space()
            here = reader.position
            odd_keys = [key for key in call.schema.properties if not re.fullmatch(f"{KEY_CHARACTER}*", key)]
            for key in (*odd_keys, None):
                reader.position = here
                yield from reader.word(KEY_CHARACTER) if key is None else reader.accept(key)
                for wrapper in self._wrappers() if reader.position > here else ():
                    if (yield from reader.look_ahead(reader.accept_loosely(wrapper.middle))):
                        return reader.since(here)
        reader.position = start
        return ""
