"""Gives a chat's outputs their content, reasoning and tool calls, with the parser that the server uses."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenseam.results import Output, Result
from tokenseam.text.replies.parser import ReplyParser
from tokenseam.text.replies.pieces import CallArguments, CallStart, Content, Thought, new_call_id
from tokenseam.text.replies.plan import ReplyPlan


@dataclass
class _Progress:
    parser: ReplyParser
    characters: int = 0
    calls: list[dict[str, Any]] = field(default_factory=list)


class ReplyFields:
    """Reads the results of one conversation, in the order in which they stream."""

    def __init__(self, plan: ReplyPlan, left_out: Mapping[int, str], reads_calls: bool) -> None:
        """`left_out` holds the markers that the parser looks for and the outputs' text lacks."""
        self._left_out, self._reads_calls = left_out, reads_calls
        self._progress: defaultdict[int, _Progress] = defaultdict(lambda: _Progress(plan.parser()))

    def added_to(self, result: Result) -> Result:
        return replace(result, outputs=list(map(self._read, result.outputs)))

    def _read(self, output: Output) -> Output:
        progress = self._progress[output.index]
        pieces = progress.parser.feed(self._with_markers(output, progress.characters))
        progress.characters += len(output.text)
        if output.finish_reason:
            pieces += progress.parser.finish(output.is_cut)
        content, reasoning = "", ""
        for piece in pieces:
            match piece:
                case Content(text):
                    content += text
                case Thought(text):
                    reasoning += text
                case CallStart(_, name, call_id):
                    function = {"name": name, "arguments": ""}
                    progress.calls.append({"id": call_id or new_call_id(), "type": "function", "function": function})
                case CallArguments(index, text):
                    progress.calls[index]["function"]["arguments"] += text
        calls = progress.calls if output.finish_reason else []
        return replace(output, content=content, reasoning=reasoning, tool_calls=calls if self._reads_calls else None)

    def _with_markers(self, output: Output, start: int) -> str:
        """The output's text, which starts at offset `start`, with the markers put back where their tokens stand."""
        parts, done = [], 0
        for token, offset in zip(output.token_ids, output.text_offsets, strict=True):
            if (marker := self._left_out.get(token)) and marker != output.stop_reason:
                parts += [output.text[done : offset - start], marker]
                done = offset - start
        return "".join(parts) + output.text[done:]
