"""Sorts a chat's outputs into content, reasoning and tool calls, for the library and for every protocol alike."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenseam.results import Output, Result
from tokenseam.text.replies.parser import ReplyParser
from tokenseam.text.replies.pieces import CallArguments, CallStart, Content, Piece, Thought, new_call_id
from tokenseam.text.replies.plan import ReplyPlan
from tokenseam.text.watch.reasoning import BlockState, Phase, first_state, follow


@dataclass
class _Progress:
    parser: ReplyParser
    place: BlockState
    characters: int = 0
    tokens: int = 0
    reasoning_tokens: int = 0
    calls: list[dict[str, Any]] = field(default_factory=list)


class ReplyFields:
    """Reads the results of one conversation, in the order in which they stream."""

    def __init__(self, plan: ReplyPlan, left_out: Mapping[int, str], reads_calls: bool) -> None:
        """`left_out` holds the markers that the parser looks for and the outputs' text lacks."""
        self._reply, self._left_out, self._reads_calls = plan.reply, left_out, reads_calls
        self._progress: defaultdict[int, _Progress] = defaultdict(
            lambda: _Progress(plan.parser(), first_state(plan.reply))
        )
        self.reasoning_tokens = 0
        """How many tokens of all outputs so far are in a reasoning block, with its markers."""

    def pieces(self, output: Output) -> list[Piece]:
        """What the output adds to its reply. Every call has an id."""
        progress = self._progress[output.index]
        if self._reply.reasoning:
            self._count_reasoning(progress, output)
        pieces = progress.parser.feed(self._with_markers(output, progress.characters))
        progress.characters += len(output.text)
        if output.finish_reason:
            pieces += progress.parser.finish(output.is_cut)
        return [replace(each, id=each.id or new_call_id()) if isinstance(each, CallStart) else each for each in pieces]

    def added_to(self, result: Result) -> Result:
        return replace(result, outputs=list(map(self._with_fields, result.outputs)))

    def _with_fields(self, output: Output) -> Output:
        pieces, calls = self.pieces(output), self._progress[output.index].calls
        for piece in pieces:
            match piece:
                case CallStart(_, name, call_id):
                    calls.append(tool_call(str(call_id), name, ""))
                case CallArguments(index, text):
                    calls[index]["function"]["arguments"] += text
        return replace(
            output,
            content=text_of(pieces, Content),
            reasoning=text_of(pieces, Thought),
            tool_calls=(calls if output.finish_reason else []) if self._reads_calls else None,
        )

    def _count_reasoning(self, progress: _Progress, output: Output) -> None:
        start = 0
        for index in range(1, len(output.token_ids) + 1):
            if progress.place.phase in (Phase.CLOSED, Phase.ANSWER):
                return
            is_last = index == len(output.token_ids)
            end = len(output.text) if is_last else output.text_offsets[index] - progress.characters
            progress.tokens += 1
            progress.place, _ = follow(self._reply, progress.place, output.text[start:end], progress.tokens, False)
            if progress.place.phase is Phase.REASONING or progress.place.answer_start:
                self.reasoning_tokens += progress.tokens - progress.reasoning_tokens
                progress.reasoning_tokens = progress.tokens
            start = end

    def _with_markers(self, output: Output, start: int) -> str:
        """The output's text, which starts at offset `start`, with the markers put back where their tokens stand."""
        parts, done = [], 0
        for token, offset in zip(output.token_ids, output.text_offsets, strict=True):
            if (marker := self._left_out.get(token)) and marker != output.stop_reason:
                parts += [output.text[done : offset - start], marker]
                done = offset - start
        return "".join(parts) + output.text[done:]


def text_of(pieces: Iterable[Piece], kind: type[Content | Thought]) -> str:
    return "".join(piece.text for piece in pieces if isinstance(piece, kind))


def tool_call(call_id: str, name: str, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
    """A call as an assistant's message holds it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
