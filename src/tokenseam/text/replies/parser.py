"""Sorts one reply into reasoning, content and tool calls while it streams.

Only markup, and whitespace next to it, is dropped. All else comes out in some piece. No text is read more than a few
times, so the time is linear.
"""

import re
from collections.abc import Sequence

from tokenseam.text.chat.probe import trailing_space, units
from tokenseam.text.replies.call_reader import CallReader, ExpectedCalls, whole_calls
from tokenseam.text.replies.forms import AnswerForm, is_marker
from tokenseam.text.replies.pieces import Content, Piece, Thought, joined
from tokenseam.text.replies.reader import Reading, StreamReader
from tokenseam.text.reply import Reasoning

_PLAIN_ANSWER = AnswerForm()
_LAST_WORD = re.compile(r"\w+\s*\Z")
_LONGEST_HEADER = 400
_TRIES_IN_A_THOUGHT = 16


class ReplyParser:
    def __init__(
        self,
        reasoning: Reasoning | None,
        calls: ExpectedCalls | None,
        continues: bool = False,
        answer: AnswerForm = _PLAIN_ANSWER,
        endings: Sequence[str] = (),
    ) -> None:
        """`endings` are the spellings of the stop ids."""
        self._reader = StreamReader(endings=endings)
        self._pieces: list[Piece] = []
        self._reasoning, self._answer, self._expected = reasoning, answer, calls
        self._calls = CallReader(self._reader, self._pieces, calls) if calls else None
        # The openings that start a call inside text. In a reply with channels, a call starts a message.
        self._openings: list[str] = []
        if calls and calls.may_follow_text and calls.form.after_text and not answer.separator:
            form = calls.form
            self._openings = [each.strip() for each in (form.after_text or "", form.opening) if each.strip()]
            del self._openings[1 + is_marker(form.opening) :]
        self._first_openings = [calls.form.opening] if calls else []
        if calls and calls.form.after_text and answer.separator:
            self._first_openings = [
                *dict.fromkeys([calls.form.opening, calls.form.after_text.removeprefix(answer.separator)])
            ]
        self._is_cut = False
        self._reading = self._read_reply(continues)

    def feed(self, text: str) -> list[Piece]:
        self._reader.characters += text
        next(self._reading, None)
        pieces = joined(self._pieces)
        self._pieces.clear()
        return pieces

    def finish(self, is_cut: bool = False) -> list[Piece]:
        """`is_cut` says that the model did not end its turn."""
        self._reader.has_ended, self._is_cut = True, is_cut
        return self.feed("")

    def _read_reply(self, continues: bool) -> Reading[None]:
        if self._reasoning and self._reasoning.opened_by_prompt:
            if not continues:
                yield from self._drop_space()
            yield from self._read_thought(self._reasoning.closer)
        else:
            yield from self._read_block()
        while (yield from self._read_message()):
            yield from self._read_block()

    def _drop_space(self) -> Reading[None]:
        yield from self._reader.skip_space()
        self._reader.take()

    def _read_block(self) -> Reading[None]:
        """Read a reasoning block, if one comes next."""
        reader, start = self._reader, self._reader.position
        if block := self._reasoning:
            yield from reader.skip_space()
            if (yield from reader.accept(block.opener)):
                yield from self._drop_space()
                yield from self._read_thought(block.closer)
            else:
                reader.position = start

    def _read_thought(self, closer: str) -> Reading[None]:
        """From where a call starts, the thought is held back until it is known whether the block closes."""
        reader, is_held = self._reader, False
        opening = next(filter(is_marker, reversed(self._openings)), "")
        end = reader.position
        while character := (yield from reader.skip_space()):
            if character == closer[0] and (yield from reader.look_ahead(reader.accept(closer))):
                reader.position = end
                self._add(Thought(reader.take()))
                yield from reader.accept_loosely(closer)
                yield from self._drop_space()
                return
            if self._calls and not is_held and character == opening[:1]:
                is_held = yield from reader.look_ahead(self._calls.begins(opening))
            end = reader.position = reader.position + 1
            if not is_held:
                self._add(Thought(reader.take()))
        rest = reader.take()
        if self._expected and is_held and not self._is_cut:
            starts = re.finditer(re.escape(units(opening)[0]), rest)
            for start, _ in zip(starts, range(_TRIES_IN_A_THOUGHT), strict=False):
                if calls := whole_calls(rest[start.start() :], self._expected, reader.endings):
                    self._add(Thought(rest[: start.start()].rstrip()))
                    self._pieces += calls
                    return
        self._add(Thought(rest))

    def _read_message(self) -> Reading[bool]:
        """Read calls, an answer or both. Returns whether another message follows."""
        reader, answer, start = self._reader, self._answer, self._reader.position
        header = (yield from self._read_header()) if answer.header_end else ""
        after_header = reader.position
        if header and self._calls and (yield from self._calls.read_addressed(header)):
            return (yield from self._read_text(follows_call=True))
        for opening in self._first_openings:
            reader.position = start
            if (yield from self._read_first_calls(opening)):
                return (yield from self._read_text(follows_call=True))
        # A header like the answer's but for one word, such as that of a remark before a call, opens content too.
        own_header = answer.opening.strip().removesuffix(answer.header_end)
        if header and _LAST_WORD.sub("", header) == _LAST_WORD.sub("", own_header):
            reader.position = after_header
            reader.take()
            return (yield from self._read_text(follows_call=False))
        reader.position = start
        if answer.opening and (yield from reader.accept_loosely(answer.opening)):
            yield from reader.accept(trailing_space(answer.opening))
            reader.take()
        return (yield from self._read_text(follows_call=False))

    def _read_header(self) -> Reading[str]:
        """The text up to the marker that ends a header; nothing if no header comes next."""
        reader, answer = self._reader, self._answer
        openings = [answer.opening, *([self._expected.form.opening] if self._expected else [])]
        if (yield from reader.skip_space()) not in [each.strip()[0] for each in openings if each.strip()]:
            return ""
        start = reader.position
        while reader.position - start < _LONGEST_HEADER and (yield from reader.peek()) not in ("", "\n"):
            if (yield from reader.accept(answer.header_end)):
                return reader.since(start).removesuffix(answer.header_end)
            reader.position += 1
        return ""

    def _read_first_calls(self, opening: str) -> Reading[bool]:
        assert self._calls
        reader = self._reader
        if not is_marker(opening):
            # A model may put a special token of its own first, such as <|python_tag|>, which an option can show.
            start = reader.position
            is_token = (yield from reader.accept_loosely("<|")) and (yield from reader.word(r"\w"))
            if not (is_token and (yield from reader.accept("|>"))):
                reader.position = start
        return (yield from self._calls.read(opening))

    def _read_text(self, follows_call: bool) -> Reading[bool]:
        """Read content and the calls within it. Returns whether a separator ended it."""
        reader, separator, closing = self._reader, self._answer.separator, self._answer.closing
        if not (self._openings or separator or closing or follows_call):
            while (yield from reader.peek()):
                reader.position = len(reader.characters)
                self._add(Content(reader.take()))
            return False
        while character := (yield from reader.skip_space()):
            start = reader.position
            is_closed = character == closing[:1] and (yield from reader.accept(closing))
            if (is_closed or follows_call) and (yield from reader.accept_end()):
                return False
            reader.position = start
            if character == separator[:1] and (yield from reader.accept(separator)):
                reader.take()
                return True
            reader.position, follows_call = start, False
            for opening in self._openings:
                if self._calls and reader.position == start and character == opening[0]:
                    follows_call = yield from self._calls.read(opening)
            if not follows_call:
                reader.position = max(reader.position, start + 1)
                self._add(Content(reader.take()))
        if not follows_call:
            self._add(Content(reader.take()))
        return False

    def _add(self, piece: Content | Thought) -> None:
        if piece.text:
            self._pieces.append(piece)
