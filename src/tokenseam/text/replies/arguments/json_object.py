"""Arguments as one JSON object, which reaches the client as it was written."""

import re
from dataclasses import dataclass

from tokenseam.text.replies.arguments.interface import LearnedSyntax, OpenCall, Sample
from tokenseam.text.replies.arguments.schemas import Schema
from tokenseam.text.replies.lark import GrammarWriter
from tokenseam.text.replies.reader import Reading

_PROBE = re.compile(r'\{\s*"probe_string":\s*"probe_value"\s*\}')


def learn(sample: Sample) -> LearnedSyntax | None:
    text = sample({"probe_string": "probe_value"})
    if found := _PROBE.search(text):
        return LearnedSyntax(text[: found.start()], JsonArguments("\n" in found[0]), text[found.end() :])
    return None


@dataclass(frozen=True)
class JsonArguments:
    is_indented: bool = False

    def begins(self, call: OpenCall) -> Reading[bool]:
        return (yield from call.reader.accept_loosely("{"))

    def read(self, call: OpenCall) -> Reading[bool]:
        """Reads up to the object's end, or as much as there is before the end of the text or a marker."""
        reader = call.reader
        depth, in_string, is_escaped = 0, False, False
        yield from reader.skip_space()
        while character := (yield from reader.peek()):
            for marker in () if in_string else call.markers:
                if character == marker[0] and (yield from reader.look_ahead(reader.accept(marker))):
                    return False
            reader.position += 1
            call.write(character)
            if character == '"' and not is_escaped:
                in_string = not in_string
            elif not in_string:
                depth += (character == "{") - (character == "}")
            is_escaped = in_string and character == "\\" and not is_escaped
            if not depth:
                return True
        return False

    def rule(self, grammar: GrammarWriter, schema: Schema) -> str:
        return grammar.json(schema.body, self.is_indented)
