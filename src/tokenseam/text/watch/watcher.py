"""Follows one output: turns its ids into text, ends it, rewinds it, and says how much of it is final.

The state after each token is one immutable step. So a rewind drops steps, and a copy shares them.
"""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections.abc import Sequence
from functools import reduce
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from tokenseam.text.reply import CONTINUATION, Reply
from tokenseam.text.watch.bans import BanScan, TextSpan
from tokenseam.text.watch.detokenizer import decode_token, hidden_ids, prompt_ending
from tokenseam.text.watch.healing import Healing
from tokenseam.text.watch.reasoning import (
    BlockState,
    Phase,
    first_state,
    follow,
    ids_in_gap,
    ids_that_close,
    ids_that_open,
    ids_that_overrun,
)
from tokenseam.text.watch.rules import OutputRules
from tokenseam.watcher import Verdict

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tokenseam.text.watch.grammar import GrammarCursor

FREE_REWINDS = 64
REWINDS_PER_TOKEN = 4
TOKENS_PER_REWIND = 16
"""A rewind counts once more against the limit for each so many tokens undone, as whitespace can stretch a phrase."""

_END = attrgetter("end")


class _Step(NamedTuple):
    """The state after some number of tokens."""

    text: str
    """The characters that the last token completed."""
    offset: int
    """Where the last token starts in the whole text."""
    end: int
    """The length of the whole text."""
    unfinished: bytes
    whole_tokens: int
    """How many tokens come before the one that began the unfinished character; all of them if there is none."""
    dummy_space: bool
    """Whether the next text loses a leading space."""
    place: BlockState
    partial_stop: str
    scan: BanScan
    final_tokens: int
    """How many tokens no later cut or rewind can reach."""
    forbidden: tuple[int, ...] = ()
    """Ids that were tried next and began a banned phrase, so they are masked."""


class TextWatcher:
    def __init__(
        self,
        rules: OutputRules,
        prompt_ids: Sequence[int],
        max_tokens: int,
        reply: Reply = CONTINUATION,
        healing: Healing | None = None,
    ) -> None:
        """`prompt_ids` is the whole prompt, with any tokens that `healing` takes off."""
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None if max_tokens else "length"
        self.stop_reason: int | str | None = None
        self._rules, self._max_tokens, self._reasoning = rules, max_tokens, reply.reasoning
        self._reply = reply
        self._hidden = hidden_ids(rules.table, reply, rules.params.skip_special_tokens)
        self._cursors: list[GrammarCursor] = []
        # Cursors at the last final token, so that after a rewind a grammar need not read the whole output again.
        self._anchors: list[GrammarCursor] = []
        self._rewinds = 0
        self._taken = 0
        self._cut: int | None = None
        self._healing = healing
        self._unspelled = healing.data if healing else b""
        """The prompt's bytes that are left for the token after the respelled ones."""
        self._respelled = 0
        """How many tokens only spelled the prompt's end again. No limit counts them, and no rewind undoes them."""

        context = () if reply.fresh else prompt_ids
        ending, unfinished = prompt_ending(rules.table, context, rules.bans.longest if rules.bans else 0)
        dummy_space = rules.table.dummy_space and all(token in self._hidden for token in context)
        scan = rules.bans.after_prompt(ending) if rules.bans else BanScan()
        self._steps = [_Step("", 0, 0, unfinished, 0, dummy_space, first_state(reply), "", scan, 0)]

    def mask(self) -> NDArray[np.bool_] | None:
        rules, forbidden = self._rules, self._steps[-1].forbidden
        if self._is_in_prompt:
            return self._healing_mask()
        if self._must_close:
            return self._closing_mask()
        is_too_short = self._new_tokens < rules.params.min_tokens
        if not (rules.grammars or forbidden or is_too_short):
            return None
        size = len(rules.table.token_bytes)
        stop_ids = [token for token in self._stop_ids if token < size]
        allowed = self._structure_mask(stop_ids) if rules.grammars else np.ones(size, bool)
        if is_too_short:
            allowed[stop_ids] = False
        allowed[list(forbidden)] = False
        return allowed

    def push(self, token: int) -> Verdict:
        rules = self._rules
        data = b"" if token in self._hidden else rules.table.bytes_of(token)
        if self._is_in_prompt:
            if len(data) <= len(self._unspelled):
                self._respell(token, data)
                return Verdict.GO_ON
            data = data[len(self._unspelled) :]
        self.token_ids.append(token)
        if token in self._stop_ids:
            self.finish_reason = "stop"
            self.stop_reason = token if token in rules.params.stop_token_ids else None
            if not rules.params.include_stop_str_in_output:
                data = b""
        elif token in self._hidden and (stop := self._stop_string_that_names(token)):
            self.finish_reason, self.stop_reason = "stop", stop
        elif self._new_tokens == self._max_tokens:
            self.finish_reason = "length"
        match = self._read(data)
        if match is None:
            return Verdict.STOP if self.finish_reason else Verdict.GO_ON
        if self._rewinds >= FREE_REWINDS + REWINDS_PER_TOKEN * len(self.token_ids):
            self._end_before(match)
            return Verdict.STOP
        first = self._token_at(match.start)
        self._rewinds += 1 + (len(self.token_ids) - first) // TOKENS_PER_REWIND
        first_token = self.token_ids[first]
        self._truncate(first)
        step = self._steps[-1]
        # A model that may not write " Paris" often tries "Paris" next, which would join the word before it.
        self._steps[-1] = step._replace(forbidden=(*step.forbidden, first_token), scan=step.scan.at_word_start())
        return Verdict.REWIND

    def finish(self) -> None:
        if self.finish_reason:
            return
        step = self._steps[-1]
        if step.forbidden:
            self._end_before(None)
            return
        self.finish_reason = "stop"
        if self._rules.grammars and (step.place.phase is Phase.REASONING or not self._ask_grammar()[1]):
            # The reason "stop" would tell the caller that the structure is complete.
            self.finish_reason, self.stop_reason = "length", "structured_outputs"
        elif self._must_close:
            self.finish_reason = "length"
        if match := self._read(b""):
            self._end_before(match)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.token_ids, twin._steps = self.token_ids.copy(), self._steps.copy()
        twin._cursors = [cursor.copy() for cursor in self._cursors]
        return twin

    def take(self) -> tuple[str, list[int], list[int]]:
        """The text, ids and text offsets that have become final since the last call; after the end, all the rest."""
        start = self._taken
        self._taken = end = len(self._steps) - 1 if self.finish_reason else self._steps[-1].final_tokens
        steps, ids = self._steps[start + 1 : end + 1], self.token_ids[start:end]
        text = "".join([step.text for step in steps])
        offsets = [step.offset for step in steps[: len(ids)]]
        if self._cut is None:
            return text, ids, offsets
        return text[: self._cut - self._steps[start].end], ids, [min(offset, self._cut) for offset in offsets]

    @property
    def _stop_ids(self) -> frozenset[int]:
        in_reasoning = self._steps[-1].place.phase is Phase.REASONING
        return self._rules.stop_ids if in_reasoning else self._rules.answer_stop_ids

    @property
    def _new_tokens(self) -> int:
        return len(self.token_ids) - self._respelled

    @property
    def _is_in_prompt(self) -> bool:
        """Whether the next token must begin with bytes of the prompt."""
        return bool(self._unspelled) and not self._new_tokens

    @property
    def _must_close(self) -> bool:
        """Whether the reasoning has used up its budget. A character that has begun is finished first."""
        budget, step = self._reply.reasoning_budget, self._steps[-1]
        if budget is None or step.place.phase is not Phase.REASONING:
            return False
        return step.whole_tokens - self._respelled >= budget

    def _closing_mask(self) -> NDArray[np.bool_]:
        assert self._reasoning
        table, step = self._rules.table, self._steps[-1]
        allowed = np.zeros(len(table.token_bytes), bool)
        allowed[ids_that_close(table, self._reasoning, step.place.tail.encode() + step.unfinished)] = True
        allowed[list(step.forbidden)] = False
        return allowed

    def _respell(self, token: int, data: bytes) -> None:
        self.token_ids.append(token)
        self._unspelled, self._respelled = self._unspelled[len(data) :], len(self.token_ids)
        step = self._steps[-1]._replace(whole_tokens=self._respelled, final_tokens=self._respelled, forbidden=())
        self._steps.append(step)

    def _healing_mask(self) -> NDArray[np.bool_]:
        assert self._healing
        table, step = self._rules.table, self._steps[-1]
        spelled = len(self._healing.data) - len(self._unspelled)
        past: Sequence[int] = self._healing.past[spelled]
        if self._rules.grammars and step.place.phase is not Phase.REASONING:
            from tokenseam.text.watch.grammar import ids_that_begin

            given = tuple(past), len(self._unspelled), step.dummy_space
            past = [token for grammar in self._rules.grammars for token in ids_that_begin(grammar, *given)]
        allowed = np.zeros(len(table.token_bytes), bool)
        allowed[[*self._healing.inside[spelled], *past]] = True
        allowed[list(step.forbidden)] = False
        return allowed

    def _read(self, data: bytes) -> TextSpan | None:
        """Add the step for a token's bytes. Returns a banned phrase that is now sure to be in the output."""
        bans, before, count = self._rules.bans, self._steps[-1], len(self._steps)
        dummy_space = before.dummy_space
        if dummy_space and data:
            dummy_space, data = False, data.removeprefix(b" ")
        text, unfinished, start = decode_token(before.unfinished, data, self.finish_reason is not None)
        offset, end = before.end + start, before.end + len(text)
        whole_tokens = count
        if unfinished:
            whole_tokens = before.whole_tokens if len(unfinished) > len(data) else count - 1

        place, answer = before.place, text
        if place.phase is not Phase.ANSWER:
            place, answer = follow(self._reply, place, text, count, self.finish_reason is not None)
        partial_stop = self._find_stop(before.partial_stop, answer, end)
        # A stop string may yet cut the text anywhere from here on.
        safe = end if self._rules.params.include_stop_str_in_output else end - len(partial_stop)
        if self._rules.stops and place.phase is Phase.UNDECIDED:
            safe = 0
        elif self._rules.stops and place.phase is Phase.CLOSED:
            safe = end - len(place.tail.lstrip())

        scan, undecided = before.scan, safe
        if bans:
            scan = bans.feed(scan, text, before.end)
            if scan.match or scan.partials:
                undecided = min(safe, max(0, scan.match.start if scan.match else scan.partials[0][0]))
        final_tokens = self._token_at(undecided) if undecided < end else whole_tokens
        if bans and final_tokens < count:
            # After a rewind to that token, whatever was undecided before it is undecided again.
            final_tokens = self._steps[final_tokens].final_tokens

        self._steps.append(
            _Step(text, offset, end, unfinished, whole_tokens, dummy_space, place, partial_stop, scan, final_tokens)
        )
        if bans and self.finish_reason:
            return self._match_if_ended_at(end if self._cut is None else self._cut)
        return scan.match if scan.match and scan.match.end <= safe else None

    def _stop_string_that_names(self, token: int) -> str | None:
        """The stop string that spells this hidden token, which could not be found in the text."""
        stops, in_reasoning = self._rules.stops, self._steps[-1].place.phase is Phase.REASONING
        if stops is None or in_reasoning or self._new_tokens <= self._rules.params.min_tokens:
            return None
        name = self._rules.table.bytes_of(token).decode(errors="replace")
        return name if name in stops else None

    def _find_stop(self, partial_stop: str, answer: str, end: int) -> str:
        """End the output if `answer`, the text up to `end`, completes a stop string. Returns the new partial one."""
        stops, params = self._rules.stops, self._rules.params
        if stops is None:
            return ""
        start = end - len(answer)
        # No stop string counts that ends within the first min_tokens tokens.
        last_exempt = self._respelled + params.min_tokens
        exempt = self._steps[last_exempt].end if last_exempt < len(self._steps) else end
        partial_stop, found = stops.scan(partial_stop, answer, exempt - start)
        if found:
            stop, length = found
            self.finish_reason, self.stop_reason = "stop", stop
            self._cut = start + length - (0 if params.include_stop_str_in_output else len(stop))
        return partial_stop

    def _step_at(self, position: int) -> int:
        """The index of the last step that ends at or before `position`."""
        return bisect_right(self._steps, position, key=_END) - 1

    def _token_at(self, position: int) -> int:
        """The index of the token that began the output's character at `position`, or its first one."""
        position = max(position, 0)
        index = self._step_at(position)
        before = self._steps[index]
        return before.whole_tokens if before.end == position else index

    def _match_if_ended_at(self, position: int) -> TextSpan | None:
        assert self._rules.bans
        index = self._step_at(position)
        step = self._steps[index]
        scan = step.scan
        if step.end < position:
            scan = self._rules.bans.feed(scan, self._steps[index + 1].text[: position - step.end], step.end)
        return scan.match or scan.at_end

    def _truncate(self, count: int) -> None:
        del self.token_ids[count:], self._steps[count + 1 :]
        self.finish_reason = self.stop_reason = self._cut = None
        self._cursors = []

    def _end_before(self, match: TextSpan | None) -> None:
        """Cut the match off, then any part of a character or other banned word that the cut leaves at the end."""
        count = self._token_at(match.start) if match else len(self.token_ids)
        while True:
            self._truncate(count)
            step = self._steps[-1]
            match = step.scan.match or step.scan.at_end
            count = self._token_at(match.start) if match else step.whole_tokens
            if count == len(self.token_ids):
                break
        self.finish_reason, self.stop_reason = "stop", "bad_words"

    def _structure_mask(self, stop_ids: list[int]) -> NDArray[np.bool_]:
        table, step = self._rules.table, self._steps[-1]
        written = step.place.tail.encode() + step.unfinished
        if self._reasoning and step.place.phase is Phase.REASONING:
            allowed = np.ones(len(table.token_bytes), bool)
            allowed[stop_ids + ids_that_overrun(table, self._reasoning, written)] = False
            return allowed
        if self._reasoning and (gap := ids_in_gap(table, self._reasoning, step.place)):
            allowed = np.zeros(len(table.token_bytes), bool)
            allowed[gap] = True
            return allowed
        allowed, may_end = self._ask_grammar()
        for token in stop_ids:
            # Before the grammar ends, a stop id is allowed only if it allows it too and it is a control or requested
            # id.
            is_meant = token in table.control_ids or token in self._rules.params.stop_token_ids
            allowed[token] = may_end or (allowed[token] and is_meant)
        if self._reasoning and step.place.phase is Phase.UNDECIDED:
            allowed[ids_that_open(table, self._reasoning, written, step.dummy_space)] = True
        return allowed

    def _ask_grammar(self) -> tuple[NDArray[np.bool_], bool]:
        step = self._steps[-1]
        start, lead = max(step.place.answer_start, self._respelled), b""
        if start == self._respelled and self._unspelled and self._new_tokens:
            lead = self._rules.table.bytes_of(self.token_ids[start])[len(self._unspelled) :]
            start, lead = start + 1, lead.removeprefix(b" " * self._steps[0].dummy_space)
        if not self._anchors or (self._anchors[0].start, self._anchors[0].lead) != (start, lead):
            from tokenseam.text.watch.grammar import GrammarCursor

            dummy_space = self._steps[start].dummy_space
            self._anchors = [GrammarCursor(grammar, start, dummy_space, lead) for grammar in self._rules.grammars]
            self._cursors = []
        if not self._cursors:
            self._anchors = [anchor.after(self.token_ids, step.final_tokens) for anchor in self._anchors]
            self._cursors = [anchor.copy() for anchor in self._anchors]
        masks, may_end = zip(*(cursor.allowed_after(self.token_ids) for cursor in self._cursors), strict=True)
        return reduce(np.logical_or, masks), any(may_end)
